# FORWARD
from graphrl.algorithms.off_policy import RewardScale as RewardScale
