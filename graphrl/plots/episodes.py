# FORWARD
from graphrl.plots.graphs import film as film
