"""Random networks and their traffic."""

from __future__ import annotations

from typing import NamedTuple

import networkx as nx
import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.instances import Graph, as_networkx


class Network(NamedTuple):
    linked: np.ndarray
    """``[routers, routers]`` booleans."""
    hops: np.ndarray
    """The length of the shortest path between each two routers."""
    packets: np.ndarray
    """The tick, source and destination of each packet, oldest first."""


def generate(rng: np.random.Generator, routers: int, load: float, ticks: int) -> Network:
    """A small-world network of mean degree 4, and its traffic."""
    graph = nx.connected_watts_strogatz_graph(routers, 4, 0.3, seed=int(rng.integers(2**31)))
    return with_traffic(rng, graph, load, ticks)


def checked(network: Graph, most_routers: int) -> nx.Graph:
    """A user's network. Links go both ways, and have no weight."""
    graph = nx.Graph(as_networkx(network, weighted=False))
    if len(graph) < 3 or not nx.is_connected(graph):
        raise InputError("A network needs at least 3 routers, and a path between each two.")
    if len(graph) // 3 > most_routers // 3:
        raise InputError(
            f"This network has {len(graph)} routers, and the env has slots for the packets of "
            f"{most_routers}. Make it with routers={len(graph)} (env_args.routers in a config)."
        )
    return graph


def with_traffic(rng: np.random.Generator, graph: nx.Graph, load: float, ticks: int) -> Network:
    """A steady flow for every three routers."""
    routers = len(graph)
    flows = np.array([rng.choice(routers, 2, replace=False) for _ in range(routers // 3)])
    sent = rng.random((ticks, len(flows))) < load
    sent[0] = True
    tick, flow = sent.nonzero()
    hops = nx.floyd_warshall_numpy(graph, weight=None).astype(int)
    return Network(hops == 1, hops, np.column_stack([tick, flows[flow]]))
