# FORWARD
from graphrl.agents.schema import feature_name as feature_name
from graphrl.agents.schema import field_keys as field_keys
from graphrl.agents.schema import hide as hide
