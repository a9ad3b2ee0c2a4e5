# FORWARD
from graphrl.agents.kinds import ContinuousPart as ContinuousPart
