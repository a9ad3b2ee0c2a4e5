"""Random weighted graphs, and Gset files."""

from __future__ import annotations

from pathlib import Path

import networkx as nx
import numpy as np

from graphrl.tasks.text import numbered_graph, read_words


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


def read(path: Path) -> nx.Graph:
    """``NODES EDGES``, then a line ``U V WEIGHT`` for each edge."""
    lines = read_words(path)
    while lines and lines[0].titles:
        lines = lines[1:]
    if not lines:
        raise ValueError(f"{path} has no line with the numbers of nodes and edges.")
    header, *body = lines
    header.expect("'NODES EDGES'", 2)
    nodes = header.integer(0, "the number of nodes", 1)
    claimed = header.integer(1, "the number of edges", high=10**9)
    body = body[1:] if body and body[0].titles else body
    weights: dict[tuple[int, ...], float] = {}
    for line in body:
        line.expect("'U V WEIGHT'", len(body[0].fields) if len(body[0].fields) == 2 else 3)
        u, v = (line.integer(column, "a node", 0, nodes) for column in (0, 1))
        weight = line.real(2, "a weight") if len(line.fields) == 3 else 1.0
        if (u, v) in weights or weights.get((v, u), weight) != weight:
            raise line.error(f"the edge {u} {v} was listed before. Give it once, with its weight.")
        weights[u, v] = weight
    edges = [(*ends, {"weight": weight}) for ends, weight in weights.items()]
    return numbered_graph(header, nodes, claimed, edges)
