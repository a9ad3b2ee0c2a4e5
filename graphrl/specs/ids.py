# FORWARD
from graphrl.specs.leaves import EMPTY as EMPTY
from graphrl.specs.leaves import AgentId as AgentId
from graphrl.specs.leaves import encode_id as encode_id
