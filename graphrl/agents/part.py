# FORWARD
from graphrl.agents.core import ActionPart as ActionPart
from graphrl.agents.core import DiscretePart as DiscretePart
from graphrl.agents.core import choose_parts as choose_parts
