"""Random graphs, and graph files."""

from __future__ import annotations

from pathlib import Path

import networkx as nx
import numpy as np

from graphrl.tasks.graph_files import Columns, read_graph


def generate(rng: np.random.Generator, nodes: int, family: str = "both") -> np.ndarray:
    """The ``[2, E]`` edges of a Barabasi-Albert or Erdos-Renyi graph of mean degree 2 to 12."""
    if family == "ba" or (family == "both" and rng.random() < 0.5):
        links = min(int(rng.integers(2, 7)), nodes - 1)
        graph = nx.barabasi_albert_graph(nodes, links, seed=int(rng.integers(2**31)))
    else:
        edges = round(rng.uniform(1, 6) * nodes)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    return np.array(graph.edges).T


def read(path: Path, columns: Columns | None = None) -> nx.Graph:
    """A graph file of any known format. Directions, weights and repeats do not change a cover."""
    return read_graph(path, columns, weighted=False)
