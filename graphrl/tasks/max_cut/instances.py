"""Random weighted graphs, and graph files."""

from __future__ import annotations

from pathlib import Path

import networkx as nx
import numpy as np

from graphrl.tasks.graph_files import Columns, read_graph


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
