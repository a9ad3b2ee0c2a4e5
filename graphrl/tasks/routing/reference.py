"""The baseline."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.batching.packing import pack_without_spec


def shortest_path(tensordict: TensorDictBase) -> TensorDictBase:
    """Take a link on a shortest path, spreading packets at random over equally short ones."""
    step = pack_without_spec(tensordict).reshape(-1)
    hops = step["graph", "packet__hop__router"]
    action = torch.zeros_like(step["agents", "node"])
    graphs = zip(hops["edge_index"].to_list(), hops["edge_attr"].to_list(), strict=True)
    for number, (edges, features) in enumerate(graphs):
        if edges.numel():
            score = features[:, 0] + 0.5 * torch.rand_like(features[:, 0])
            own = edges[0] == step["agents", "node"][number, :, None]
            action[number] = score.where(own, -torch.inf).argmax(1)
    return tensordict.set(("agents", "action"), action.view_as(tensordict["agents", "node"]))
