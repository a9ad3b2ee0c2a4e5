"""The baseline."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.ragged.stacks import FlatStack


def shortest_path(tensordict: TensorDictBase) -> TensorDictBase:
    """Take a link on a shortest path, spreading packets at random over equally short ones."""
    hops = FlatStack.of(tensordict).child(("graph", "packet__hop__router"))
    nodes = tensordict["agents", "node"].reshape(tensordict.batch_size.numel(), -1)
    action = torch.zeros_like(nodes)
    columns = hops.read(["edge_index"], dim=1), hops.read(["edge_attr"])
    graphs = zip(*(column.to_list() for column in columns), strict=True)
    for number, (edges, features) in enumerate(graphs):
        if edges.numel():
            score = features[:, 0] + 0.5 * torch.rand_like(features[:, 0])
            own = edges[0] == nodes[number, :, None]
            action[number] = score.where(own, -torch.inf).argmax(1)
    return tensordict.set(("agents", "action"), action.view_as(tensordict["agents", "node"]))
