# FORWARD
from graphrl.tasks.shops import FlexibleJobs as Jobs  # noqa: F401
from graphrl.tasks.shops import generate_flexible as generate  # noqa: F401
