# FORWARD
from graphrl.agents.kinds import CategoricalPart as CategoricalPart
