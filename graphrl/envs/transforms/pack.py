# FORWARD
from graphrl.envs.transforms import PackGraphs as PackGraphs
