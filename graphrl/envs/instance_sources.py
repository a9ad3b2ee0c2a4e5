# FORWARD
from graphrl.envs.instances import InstanceFunction as InstanceFunction
from graphrl.envs.instances import InstanceList as InstanceList
from graphrl.envs.instances import InstanceSource as InstanceSource
from graphrl.envs.instances import is_function as is_function
from graphrl.envs.instances import list_files as list_files
from graphrl.envs.instances import noting_instance as noting_instance
from graphrl.envs.instances import open_instances as open_instances
from graphrl.envs.instances import read_file_instance as read_file_instance
from graphrl.envs.instances import try_out as try_out
