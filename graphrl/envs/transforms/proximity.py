# FORWARD
from graphrl.envs.transforms import ProximityGraph as ProximityGraph
