# FORWARD
from graphrl.training.tracker import RunTracker as Keeper  # noqa: F401
