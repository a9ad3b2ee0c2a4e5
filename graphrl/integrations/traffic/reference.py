"""The baseline."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.ragged.stacks import FlatStack


def max_pressure(tensordict: TensorDictBase) -> TensorDictBase:
    """Give green to the legal phase with the most vehicles coming, less those halted beyond.

    A pedestrian at a crossing counts as a vehicle. The current phase wins a tie.
    """
    graph = FlatStack.of(tensordict).child(["graph"])
    nodes = tensordict["agents", "node"].reshape(tensordict.batch_size.numel(), -1)
    action, offers = torch.zeros_like(nodes), graph.child(["junction__offers__phase"])
    columns = graph.read(["phase", "x"]), offers.read(["edge_index"], 1), offers.read(["legal"])
    for number, (x, edges, legal) in enumerate(zip(*(c.to_list() for c in columns), strict=True)):
        score = x[:, 0] + 1e-3 * x[:, 1]
        own = (edges[0] == nodes[number, :, None]) & legal[:, 0]
        action[number] = score[edges[1]].where(own, -torch.inf).argmax(1)
    return tensordict.set(("agents", "action"), action.view_as(tensordict["agents", "node"]))
