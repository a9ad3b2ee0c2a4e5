"""The baseline."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.batching.packing import pack_without_spec


def max_pressure(tensordict: TensorDictBase) -> TensorDictBase:
    """Give green to the legal phase with the most vehicles coming, less those halted beyond.

    A pedestrian at a crossing counts as a vehicle. The current phase wins a tie.
    """
    step = pack_without_spec(tensordict).reshape(-1)
    graph, action = step["graph"], torch.zeros_like(step["agents", "node"])
    choices = graph["junction__offers__phase"]
    columns = graph["phase", "x"], choices["edge_index"], choices["legal"]
    for number, (x, edges, legal) in enumerate(zip(*(c.to_list() for c in columns), strict=True)):
        score = x[:, 0] + 1e-3 * x[:, 1]
        own = (edges[0] == step["agents", "node"][number, :, None]) & legal[:, 0]
        action[number] = score[edges[1]].where(own, -torch.inf).argmax(1)
    return tensordict.set(("agents", "action"), action.view_as(tensordict["agents", "node"]))
