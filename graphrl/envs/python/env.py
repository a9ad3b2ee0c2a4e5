# FORWARD
from graphrl.envs.episode import name_of as name_of
from graphrl.envs.graph_env import GraphEnv as GraphEnv
