# FORWARD
from graphrl.agents.kinds import PerRowPart as PerRowPart
