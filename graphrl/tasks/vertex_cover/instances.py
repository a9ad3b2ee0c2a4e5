"""Random graphs, and a user's graph as arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np

from graphrl.tasks.instances import Graph, as_networkx

GraphFamily = Literal["ba", "er", "both", "all", "wide"]


class Instance(NamedTuple):
    edges: np.ndarray
    """``[2, E]`` places in ``labels``, each edge once."""
    labels: Sequence[Hashable]
    looped: list[int]
    """The places of nodes with a loop. Every cover has them, so ``edges`` leaves theirs out."""


def from_graph(instance: Graph) -> Instance:
    graph = as_networkx(instance, weighted=False)
    if graph.is_directed() or graph.is_multigraph():
        graph = nx.Graph(graph)
    row = {label: place for place, label in enumerate(graph)}
    looped = [row.pop(label) for label in nx.nodes_with_selfloops(graph)]
    edges = [(row[u], row[v]) for u, v in graph.edges if u in row and v in row]
    return Instance(np.array(edges, np.int64).reshape(-1, 2).T, list(graph), looped)


def generate(rng: np.random.Generator, nodes: int, family: GraphFamily = "both") -> np.ndarray:
    """The ``[2, E]`` edges of a random graph of mean degree 2 to 12, or of a dense one."""
    if family == "wide" and rng.random() < 1 / 3:
        edges = math.ceil(rng.uniform(0.08, 0.25) * nodes * (nodes - 1) / 2)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    elif family in ("all", "wide") and nodes > 4 and rng.random() < 1 / 3:
        degree, even = int(rng.integers(3, min(nodes - 1, 9))), nodes - nodes % 2
        graph = nx.random_regular_graph(degree, even, seed=int(rng.integers(2**31)))
    elif family == "ba" or (family != "er" and rng.random() < 0.5):
        links = min(int(rng.integers(2, 7)), nodes - 1)
        graph = nx.barabasi_albert_graph(nodes, links, seed=int(rng.integers(2**31)))
    else:
        edges = round(rng.uniform(1, 6) * nodes)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    return np.array(graph.edges).T
