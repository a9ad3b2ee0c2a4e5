# FORWARD
from graphrl.tasks.routing.env import Network as Network
