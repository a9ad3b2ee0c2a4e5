# FORWARD
from graphrl.policy.fields import output_layer as output_layer
