# FORWARD
from graphrl.algorithms.reinforce import REAL as REAL
