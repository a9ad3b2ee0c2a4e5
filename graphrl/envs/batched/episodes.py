# FORWARD
from graphrl.envs.batched.outputs import differ as differ
