# FORWARD
from graphrl.specs.graph import find_graph_spec as find_graph_spec
