# FORWARD
from graphrl.policy.distributions import Squash as Squash
from graphrl.policy.distributions import SquashedNormal as SquashedNormal
from graphrl.policy.distributions import open_side as open_side
