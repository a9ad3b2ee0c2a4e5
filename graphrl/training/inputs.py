# FORWARD
from graphrl.runs.train_config import with_instances as with_instances
from graphrl.runs.warm_start import with_warm_start as with_warm_start
