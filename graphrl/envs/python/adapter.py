# FORWARD
from graphrl.envs.adapter import Adapter as Adapter
from graphrl.envs.adapter import BareStep as BareStep
from graphrl.envs.adapter import Situation as Situation
from graphrl.envs.adapter import SituationReader as SituationReader
from graphrl.envs.adapter import schema_of_bare_env as schema_of_bare_env
