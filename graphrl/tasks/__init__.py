"""Built-in problems. Each has an env, its instances, and a reference that shares no code with it."""

from graphrl.tasks.job_shop.env import JobShop
from graphrl.tasks.routing.env import Routing
from graphrl.tasks.solving import Solution
from graphrl.tasks.swarm.env import Swarm
from graphrl.tasks.vertex_cover.env import VertexCover

__all__ = ["JobShop", "Routing", "Solution", "Swarm", "VertexCover"]
