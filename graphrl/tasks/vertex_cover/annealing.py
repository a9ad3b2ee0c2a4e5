"""A slow teacher for small graphs."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDictBase

from graphrl.batching.batcher import GraphBatcher
from graphrl.ragged.compiled import Array, compiled
from graphrl.ragged.tensor import Ragged
from graphrl.specs.graph import GraphSpec

_SWEEPS, _WARM_UP = 600, 150
_LEAST_LEAVING = 0.01


def cover_expert(tensordict: TensorDictBase) -> TensorDictBase:
    """For ``Imitation`` on a scored :class:`VertexCover`.

    A node's score is how often small covers leave it out, in a run of simulated annealing.

    Returns:
        The same steps, with a ``Ragged`` of ``[nodes, 1]`` scores from 0 to 1 as the ``"action"``.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> VertexCover(scored=True).rollout(2, cover_expert)["action"].lengths().shape
        torch.Size([1, 2])
    """
    graphs = GraphBatcher(GraphSpec(nodes={"x": 1}))(tensordict.reshape(-1).cpu()).data
    source, target = graphs.edge_index.numpy()
    starts = np.bincount(target + 1, minlength=graphs.num_nodes + 1).cumsum()
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    neighbours = source[target.argsort(kind="stable")]
    shares = _time_outside(graphs.ptr.numpy(), starts, neighbours, rng)
    scores = torch.from_numpy(shares).unsqueeze(1).split(graphs.ptr.diff().tolist())
    action = Ragged.from_list(scores).reshape(tensordict.shape)
    return tensordict.set("action", action.to(tensordict["done"].device))


@compiled
def _time_outside(ptr: Array, starts: Array, neighbours: Array, rng: np.random.Generator) -> Array:
    """A walk over independent sets. A node enters if free, and may swap with a lone blocker."""
    outside = np.zeros(ptr[-1], np.bool_)
    blockers, total = np.zeros(ptr[-1], np.int64), np.zeros(ptr[-1], np.float32)
    blocker_sum = np.zeros(ptr[-1], np.int64)  # the blocker itself, where there is one

    def flip(node: int) -> None:
        outside[node] = not outside[node]
        sign = 1 if outside[node] else -1
        for other in neighbours[starts[node] : starts[node + 1]]:
            blockers[other] += sign
            blocker_sum[other] += sign * node

    for graph in range(len(ptr) - 1):
        for sweep in range(_SWEEPS):
            leaving = _LEAST_LEAVING ** min(0.3 + 0.7 * sweep / _WARM_UP, 1.0)
            for _ in range(ptr[graph + 1] - ptr[graph]):
                # At random, as a fixed order would favour the later nodes.
                node = ptr[graph] + int(rng.random() * (ptr[graph + 1] - ptr[graph]))
                if outside[node]:
                    if rng.random() < leaving:
                        flip(node)
                elif blockers[node] == 0:
                    flip(node)
                elif blockers[node] == 1 and rng.random() < 0.5:
                    flip(blocker_sum[node])
                    flip(node)
            if sweep >= _WARM_UP:
                total[ptr[graph] : ptr[graph + 1]] += outside[ptr[graph] : ptr[graph + 1]]
    return total / np.float32(_SWEEPS - _WARM_UP)
