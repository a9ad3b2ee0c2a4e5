# FORWARD
from graphrl.specs.fields import leaves as leaves
from graphrl.specs.fields import nest as nest
