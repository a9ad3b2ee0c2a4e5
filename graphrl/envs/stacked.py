# FORWARD
from graphrl.envs.vectorize import EnvList as EnvList
from graphrl.envs.vectorize import StackedEnv as StackedEnv
from graphrl.envs.vectorize import VectorEnv as VectorEnv
from graphrl.envs.vectorize import require_observed_masks as require_observed_masks
