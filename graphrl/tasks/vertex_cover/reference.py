"""The checker and the greedy baseline."""

from __future__ import annotations

import heapq
from collections.abc import Collection
from typing import Any

import networkx as nx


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
    """Take the node with the most uncovered edges, the earliest on a tie, until none is left."""
    cover = list(nx.nodes_with_selfloops(graph))
    left = nx.Graph(graph)
    left.remove_nodes_from(cover)
    queue = [(-degree, place, node) for place, (node, degree) in enumerate(left.degree)]
    heapq.heapify(queue)
    while queue:
        noted, place, node = heapq.heappop(queue)
        if left.degree[node] != -noted:
            heapq.heappush(queue, (-left.degree[node], place, node))
        elif noted:
            cover.append(node)
            left.remove_node(node)
    return cover
