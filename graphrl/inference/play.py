# FORWARD
from graphrl.inference.evaluation import DEFAULT_MAX_STEPS as DEFAULT_MAX_STEPS
from graphrl.inference.evaluation import MakeEnv as MakeEnv
from graphrl.inference.evaluation import play as play
from graphrl.inference.evaluation import require_playable as require_playable
from graphrl.inference.evaluation import require_policy_fits as require_policy_fits
from graphrl.inference.evaluation import with_init as with_init
from graphrl.policy.steps import device_of as device_of
from graphrl.policy.steps import in_keys_of as in_keys_of
