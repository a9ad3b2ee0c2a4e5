"""Random weighted graphs, and graph files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.graph_files import Columns, Graph, as_networkx, read_graph


class Instance(NamedTuple):
    edges: np.ndarray
    """``[2, E]`` places in ``labels``, each edge once."""
    weights: np.ndarray
    labels: Sequence[Any]
    scale: float = 1.0
    """What the weights were divided by."""


def from_graph(given: Graph) -> Instance:
    """Without loops, and with weights from -1 to 1, so that float32 holds their squares."""
    graph = as_networkx(given, weighted=True)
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


def read(path: Path, columns: Columns | None = None) -> nx.Graph:
    """A graph file of any known format, with a ``weight`` on each edge."""
    return read_graph(path, columns, weighted=True)
