# FORWARD
from graphrl.ragged.kernels import Array as Array
from graphrl.ragged.kernels import compiled as compiled
from graphrl.ragged.kernels import inlined as inlined
