# FORWARD
from graphrl.agents.schema import SIGNALS as SIGNALS
from graphrl.agents.schema import SingleAgent as SingleAgent
from graphrl.agents.schema import SlotGroup as SlotGroup
