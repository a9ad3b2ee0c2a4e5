# FORWARD
from graphrl.specs.convert import Labels as Labels
from graphrl.specs.convert import read_networkx as read_networkx
