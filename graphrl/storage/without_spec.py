"""What a ``GraphStorage`` that has no spec takes for a graph."""

from __future__ import annotations

from tensordict import TensorDictBase

from graphrl.batching.dense import pack_distinct, stack_densely
from graphrl.ragged.stacks import FlatStack
from graphrl.specs.fields import as_key


def pack_by_names(steps: TensorDictBase) -> TensorDictBase:
    """Pack steps, taking as a graph whatever holds an ``edge_index``. It may alias them."""
    stack = FlatStack.of(steps)
    keys = [as_key(key) for key in stack.tds[0].keys(True, True)]
    graphs = set()
    for key in keys:
        if key[-1] == "edge_index" and not stack.is_packed(key):
            # A heterogeneous graph has its edges one level down, in "source__relation__target".
            heterogeneous = len(key) > 1 and key[-2].count("__") == 2
            graphs.add(key[:-2] if heterogeneous else key[:-1])
    if not graphs and stack.position is None and any(map(stack.is_packed, keys)):
        return steps
    given = {}
    for key in keys:
        if any(key[: len(graph)] == graph for graph in graphs):
            if stack.first(key).ndim > stack.child(key[:-1]).ndims[0]:
                given[key] = pack_distinct(stack, key, 1 if key[-1] == "edge_index" else 0)
    return stack_densely(stack, given)
