"""Random weighted graphs, and a user's graph as arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.instances import Graph, as_networkx


class Instance(NamedTuple):
    edges: np.ndarray
    """``[2, E]`` places in ``labels``, each edge once."""
    weights: np.ndarray
    labels: Sequence[Hashable]
    scale: float = 1.0
    """What the weights were divided by."""


class Reheated(NamedTuple):
    """A graph with the cut to start from, and the share of an episode's steps that are left."""

    graph: Graph
    side: set[Hashable]
    time_left: float


def from_graph(instance: Graph) -> Instance:
    """Without loops, and with weights from -1 to 1, so that float32 holds their squares."""
    graph = as_networkx(instance, weighted=True)
    if graph.is_directed() or graph.is_multigraph():
        raise InputError("Max cut needs a plain nx.Graph. Add up parallel edges first.")
    row = {label: place for place, label in enumerate(graph)}
    edges = [(row[u], row[v], w) for u, v, w in graph.edges(data="weight", default=1) if u != v]
    table = np.array(edges, float).reshape(-1, 3)
    weights = table[:, 2]
    if not np.isfinite(weights).all():
        raise InputError("Edge weights must be finite numbers.")
    scale = float(abs(weights).max()) if weights.any() else 1.0
    return Instance(table[:, :2].T.astype(np.int64), weights / scale, list(graph), scale)


def generate(rng: np.random.Generator, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The ``[2, E]`` edges and the weights of a regular, Barabasi-Albert or Erdos-Renyi graph.

    The weights are 1 in one graph of four, and else 1 or -1.
    """
    links, seed = min(int(rng.integers(2, 6)), (nodes - 1) // 2), int(rng.integers(2**31))
    kind = rng.integers(3)
    if kind == 0:
        graph = nx.random_regular_graph(2 * links, nodes, seed)
    elif kind == 1:
        graph = nx.barabasi_albert_graph(nodes, links, seed)
    else:
        graph = nx.gnm_random_graph(nodes, links * nodes, seed)
    edges = np.array(graph.edges).T
    return edges, rng.choice([1.0] if rng.random() < 0.25 else [1.0, -1.0], edges.shape[1])


def on_positive_side(labels: Iterable[Hashable], signs: Iterable[float]) -> list[Hashable]:
    """The labels whose sign is 1. ``signs`` may be padded."""
    return [label for label, sign in zip(labels, signs, strict=False) if sign > 0]
