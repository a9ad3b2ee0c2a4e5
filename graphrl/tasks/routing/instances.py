"""Random networks and their traffic."""

from __future__ import annotations

from typing import NamedTuple

import networkx as nx
import numpy as np


class Network(NamedTuple):
    linked: np.ndarray
    """``[routers, routers]`` booleans."""
    hops: np.ndarray
    """The length of the shortest path between each two routers."""
    packets: np.ndarray
    """The tick, source and destination of each packet, oldest first."""


def generate(rng: np.random.Generator, routers: int, load: float, ticks: int) -> Network:
    """A small-world network of mean degree 4, with a steady flow for every three routers."""
    graph = nx.connected_watts_strogatz_graph(routers, 4, 0.3, seed=int(rng.integers(2**31)))
    flows = np.array([rng.choice(routers, 2, replace=False) for _ in range(routers // 3)])
    sent = rng.random((ticks, len(flows))) < load
    sent[0] = True
    tick, flow = sent.nonzero()
    hops = nx.floyd_warshall_numpy(graph).astype(int)
    return Network(hops == 1, hops, np.column_stack([tick, flows[flow]]))
