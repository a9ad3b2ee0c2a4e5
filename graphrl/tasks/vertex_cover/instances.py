# FORWARD
from graphrl.tasks.vertex_cover.env import Instance as Instance
