from .job_shop.env import JobShop as JobShop
from .max_cut.env import MaxCut as MaxCut
from .routing.env import Routing as Routing
from .solution import Solution as Solution
from .swarm.env import Swarm as Swarm
from .vertex_cover.env import VertexCover as VertexCover
