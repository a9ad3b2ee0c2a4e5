"""The checker, two greedy rules, and simulated annealing as an expert for small graphs."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Hashable

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.batching.batcher import GraphBatcher
from graphrl.ragged.kernels import Array, compiled
from graphrl.ragged.tensor import Ragged
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.graphs import pick_nodes

_SWEEPS, _WARM_UP = 600, 150
_LEAST_LEAVING = 0.01  # the chance that a node leaves the set, once the walk has cooled


def check(graph: nx.Graph, cover: Collection[Hashable]) -> int:
    """The size of ``cover``. Raises unless it touches every edge."""
    chosen = set(cover)
    if len(chosen) != len(cover) or not chosen <= set(graph):
        raise ValueError("A cover must list nodes of the graph, each once.")
    for u, v in graph.edges():
        if u not in chosen and v not in chosen:
            raise ValueError(f"The edge between {u!r} and {v!r} is not covered.")
    return len(chosen)


def greedy(graph: nx.Graph) -> list[Hashable]:
    """While a node has degree 1, take its neighbour; else take a node of the highest degree.

    Some minimum cover holds a leaf's neighbour, so only the second rule can lose anything.
    A tie in degree goes to the earliest node.
    """
    cover = list(nx.nodes_with_selfloops(graph))
    left = nx.Graph(graph)
    left.remove_nodes_from(cover)
    leaves = deque(node for node, degree in left.degree if degree == 1)
    queue = [(-degree, place, node) for place, (node, degree) in enumerate(left.degree)]
    heapq.heapify(queue)

    def take(node: Hashable) -> None:
        neighbours = list(left[node])
        cover.append(node)
        left.remove_node(node)
        leaves.extend(other for other in neighbours if left.degree[other] == 1)

    while leaves or queue:
        if leaves:
            leaf = leaves.popleft()
            if leaf in left and left.degree[leaf] == 1:
                take(next(iter(left[leaf])))
            continue
        noted, place, node = heapq.heappop(queue)
        if node not in left or left.degree[node] == 0:
            continue
        if left.degree[node] == -noted:
            take(node)
        else:  # it has lost edges since it was queued
            heapq.heappush(queue, (-left.degree[node], place, node))
    return cover


def greedy_step(tensordict: TensorDictBase) -> TensorDictBase:
    """The rule of :func:`greedy`, as a policy."""
    return pick_nodes(tensordict, _next_pick, ("x",), ("edge_index",))


def _next_pick(x: Tensor, edge_index: Tensor) -> Tensor:
    degree = edge_index[0].bincount(minlength=len(x))
    beside_leaves = edge_index[1, degree[edge_index[0]] == 1]
    return beside_leaves[0] if len(beside_leaves) else degree.argmax()


def lowest_degree(graph: nx.Graph) -> list[Hashable]:
    """The min-degree rule: leave out a node of the lowest degree, and take its neighbours."""
    cover = list(nx.nodes_with_selfloops(graph))
    left, labels = nx.Graph(graph), list(graph)
    left.remove_nodes_from(cover)
    place = {label: number for number, label in enumerate(labels)}
    queue = sorted((degree, place[node]) for node, degree in left.degree)
    while queue:
        if (node := labels[heapq.heappop(queue)[1]]) in left:
            neighbours = list(left[node])
            touched = {other for neighbour in neighbours for other in left[neighbour]}
            cover += neighbours
            left.remove_nodes_from([node, *neighbours])
            for other, degree in left.degree(touched):
                heapq.heappush(queue, (degree, place[other]))
    return cover


def lowest_degree_step(tensordict: TensorDictBase) -> TensorDictBase:
    """The rule of :func:`lowest_degree`, as scores: a node's feature is one over its degree."""
    return tensordict.set("action", tensordict["graph", "x"].clone())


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
