# FORWARD
from graphrl.tasks.shops import generate as generate
