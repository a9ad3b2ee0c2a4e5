"""What the baselines share that work on one graph at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensordict import TensorDictBase
from torch import Tensor

from graphrl.ragged.stacks import FlatStack


def each_graph(steps: TensorDictBase, *fields: tuple[str, ...]) -> Iterator[tuple[Tensor, ...]]:
    """The values of these fields, for each step in turn."""
    graphs = FlatStack.of(steps).child(["graph"])
    columns = [graphs.read(key, dim=1 if key[-1] == "edge_index" else 0) for key in fields]
    return zip(*(column.to_list() for column in columns), strict=True)


def pick_nodes(
    steps: TensorDictBase, choose: Callable[..., Tensor], *fields: tuple[str, ...]
) -> TensorDictBase:
    """Write the node that ``choose`` picks from these fields of each graph, as the action."""
    action = steps["done"].new_zeros(steps.batch_size, dtype=int).reshape(-1)
    for number, values in enumerate(each_graph(steps, *fields)):
        if len(values[0]):  # a final graph may be empty
            action[number] = choose(*values)
    return steps.set("action", action.reshape(steps.batch_size))
