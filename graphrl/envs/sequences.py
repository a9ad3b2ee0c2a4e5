# FORWARD
from graphrl.envs.declaration import as_dicts as as_dicts
