# FORWARD
from graphrl.runs.names import algorithm_class as algorithm_class
from graphrl.runs.names import load_algorithm as load_algorithm
from graphrl.runs.names import names_code as names_code
from graphrl.runs.names import require_same_class as require_same_class
