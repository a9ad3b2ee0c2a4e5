# FORWARD
from graphrl.batching.graphs import shift_references as shift_references
