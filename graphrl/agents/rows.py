# FORWARD
from graphrl.agents.core import AgentRows as AgentRows
from graphrl.agents.core import Seats as Seats
from graphrl.agents.core import entry as entry
from graphrl.agents.core import first_true as first_true
