# FORWARD
from graphrl.envs.declaration import agent_label as agent_label
from graphrl.envs.stepper import Action as Action
from graphrl.envs.stepper import Entry as Entry
from graphrl.envs.stepper import Observed as Observed
from graphrl.envs.stepper import python_values as python_values
