"""The baseline."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from graphrl.ragged.stacks import FlatStack
from graphrl.tasks.graphs import pick_edges

_HOPS = ("graph", "packet__hop__router")

# One for each column of edge_attr, and then of link_state. benchmarks/tune.py finds them.
WEIGHTS = (1.0, -1.25, -0.25, -0.75, 0.5)
LINK_STATE_WEIGHTS = (0.0, 0.0, 0.0, -0.5, 0.25, -1.0, -1.75, 0.0)


def queue_aware(tensordict: TensorDictBase) -> TensorDictBase:
    """Take the link with the best balance of progress and waiting, by tuned weights."""
    has_link_state = (*_HOPS, "link_state") in tensordict.keys(include_nested=True)
    return best_links(tensordict, LINK_STATE_WEIGHTS if has_link_state else WEIGHTS)


def best_links(tensordict: TensorDictBase, weights: Sequence[float]) -> TensorDictBase:
    """Give each packet the link whose features have the highest weighted sum."""
    hops = FlatStack.of(tensordict).child(_HOPS)
    features = hops.read(["edge_attr"])
    columns = features.concat()
    if len(weights) > len(WEIGHTS):
        columns = torch.cat([columns, hops.read(["link_state"]).concat()], 1)
    scores = (columns @ columns.new_tensor(weights)).split(features.lengths().view(-1).tolist())
    return pick_edges(tensordict, zip(hops.read(["edge_index"], 1).to_list(), scores, strict=True))
