# FORWARD
from graphrl.agents.as_json import require_fit as require_fit
