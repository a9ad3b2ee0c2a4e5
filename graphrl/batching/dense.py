# FORWARD
from graphrl.batching.packer import stack_densely as stack_densely
from graphrl.batching.packer import unpack as unpack
