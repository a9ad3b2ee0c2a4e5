"""The checker and the greedy baseline."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection
from typing import Any

import networkx as nx
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.tasks.best_node import pick_nodes


def check(graph: nx.Graph, cover: Collection[Any]) -> int:
    """The size of ``cover``. Raises unless it touches every edge."""
    chosen = set(cover)
    if len(chosen) != len(cover) or not chosen <= set(graph):
        raise ValueError("A cover must list nodes of the graph, each once.")
    for u, v in graph.edges():
        if u not in chosen and v not in chosen:
            raise ValueError(f"The edge between {u!r} and {v!r} is not covered.")
    return len(chosen)


def greedy(graph: nx.Graph) -> list[Any]:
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

    def take(node: Any) -> None:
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


def lowest_degree(graph: nx.Graph) -> list[Any]:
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
