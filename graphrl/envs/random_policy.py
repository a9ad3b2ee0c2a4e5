# FORWARD
from graphrl.envs.base import RandomPolicy as RandomPolicy
