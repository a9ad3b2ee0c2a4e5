# FORWARD
from graphrl.envs.batched_env import BatchedGraphEnv as BatchedGraphEnv
