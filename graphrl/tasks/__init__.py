"""Built-in problems. Each has an env, its instances, and an independent reference."""

from graphrl.inference.solving import Solution
from graphrl.tasks.job_shop.env import JobShop
from graphrl.tasks.max_cut.env import MaxCut
from graphrl.tasks.routing.env import Routing
from graphrl.tasks.swarm.env import Swarm
from graphrl.tasks.vertex_cover.env import VertexCover

__all__ = ["JobShop", "MaxCut", "Routing", "Solution", "Swarm", "VertexCover"]
