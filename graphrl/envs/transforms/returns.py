# FORWARD
from graphrl.envs.transforms import AgentRewardSum as AgentRewardSum
