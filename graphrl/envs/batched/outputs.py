# FORWARD
from graphrl.envs.batched_env import differ as differ
