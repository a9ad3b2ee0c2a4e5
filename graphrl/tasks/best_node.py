"""What the baselines that pick a node share."""

from __future__ import annotations

from collections.abc import Callable

from tensordict import TensorDictBase
from torch import Tensor

from graphrl.ragged.stacks import FlatStack


def pick_nodes(
    steps: TensorDictBase, choose: Callable[..., Tensor], *fields: tuple[str, ...]
) -> TensorDictBase:
    """Write the node that ``choose`` picks from these fields of each graph, as the action."""
    graphs = FlatStack.of(steps).child(["graph"])
    columns = [graphs.read(key, int(key[-1] == "edge_index")).to_list() for key in fields]
    action = steps["done"].new_zeros(steps.batch_size, dtype=int).reshape(-1)
    for number, own in enumerate(zip(*columns, strict=True)):
        if len(own[0]):  # a final graph may be empty
            action[number] = choose(*own)
    return steps.set("action", action.reshape(steps.batch_size))
