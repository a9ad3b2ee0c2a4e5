"""The checker and greedy local search."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import networkx as nx
from tensordict import TensorDictBase

from graphrl.ragged.tensor import Ragged
from graphrl.tasks.graphs import each_graph, pick_nodes


def check(graph: nx.Graph, side: Collection[Hashable]) -> float:
    """The weight of the edges between ``side`` and the other nodes."""
    if len(set(side)) != len(side) or not set(side) <= set(graph):
        raise ValueError("A side must list nodes of the graph, each once.")
    value = nx.cut_size(graph, side, weight="weight")
    return int(value) if value % 1 == 0 else float(value)


def local_search(graph: nx.Graph, start: Collection[Hashable]) -> list[Hashable]:
    """Move the node that gains most to the other side, until none gains."""
    side = set(start)

    def pulls(node: Hashable) -> list[tuple[Hashable, float]]:
        return [
            (other, edge.get("weight", 1) * (1 if (node in side) == (other in side) else -1))
            for other, edge in graph.adj[node].items()
            if other != node
        ]

    gain = {node: sum(pull for _, pull in pulls(node)) for node in graph}
    heaviest = max((abs(weight) for *_, weight in graph.edges(data="weight", default=1)), default=0)
    while gain and gain[best := max(gain, key=gain.__getitem__)] > 1e-9 * heaviest:
        side ^= {best}
        gain[best] = -gain[best]
        for other, pull in pulls(best):
            gain[other] += 2 * pull
    return [node for node in graph if node in side]


def largest_gain(tensordict: TensorDictBase) -> TensorDictBase:
    """:func:`local_search` as a policy. It cannot stop, but the env keeps the best cut."""
    return pick_nodes(tensordict, lambda x: x[:, 0].argmax(), ("x",))


def all_that_gain(tensordict: TensorDictBase) -> TensorDictBase:
    """Local search as a policy for ``ParallelMaxCut``."""
    moves = Ragged.from_list([(x[:, 0] > 0).long() for (x,) in each_graph(tensordict, ("x",))])
    return tensordict.set("action", moves.reshape(tensordict.batch_size))
