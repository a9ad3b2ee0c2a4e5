# FORWARD
from graphrl.tasks.tsp.instances import read as read
