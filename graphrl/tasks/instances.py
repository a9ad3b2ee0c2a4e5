"""What the tasks' instances share: the sizes of random ones, and the graphs that users pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import networkx as nx
import numpy as np
import torch
from torch_geometric.data import Batch, Data

from graphrl.errors import InputError

Size = int | tuple[int, int]
Graph: TypeAlias = nx.Graph | Data
T = TypeVar("T")


def size_range(size: Size, name: str, least: int) -> tuple[int, int]:
    """A size or an inclusive range of sizes, as a checked range."""
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2 or not all(isinstance(end, int) for end in pair):
        raise InputError(f"{name} must be an int or a pair of ints, got {size!r}.")
    if not least <= pair[0] <= pair[1]:
        raise InputError(f"{name} must be at least {least}, with the low end first; got {size!r}.")
    return pair[0], pair[1]


def draw_size(rng: np.random.Generator, sizes: tuple[int, int]) -> int:
    return int(rng.integers(*sizes, endpoint=True))


def convert_each_once(convert: Callable[[Graph], T], graphs: Sequence[Graph]) -> list[T]:
    """``convert`` of each graph, where the samples of one instance share the work."""
    distinct = {id(graph): graph for graph in graphs}
    converted = {key: convert(graph) for key, graph in distinct.items()}
    return [converted[id(graph)] for graph in graphs]


def as_networkx(instance: object, *, weighted: bool) -> nx.Graph:
    """A NetworkX graph as it is, and a PyG ``Data`` as an undirected graph on its rows."""
    if isinstance(instance, nx.Graph):
        return instance
    if not isinstance(instance, Data) or isinstance(instance, Batch):
        raise TypeError(
            "An instance must be a NetworkX graph or one PyG Data, got a "
            f"{type(instance).__name__}."
        )
    edge_index = instance.edge_index
    if edge_index is None or edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError("A Data needs an edge_index of shape [2, E].")
    graph = nx.empty_graph(instance.num_nodes)
    pairs = list(zip(*edge_index.tolist(), strict=True))
    if outside := [node for pair in pairs for node in pair if node not in graph]:
        raise InputError(f"edge_index has the node {outside[0]}, and there are {len(graph)} nodes.")
    if not weighted:
        graph.add_edges_from(pairs)
        return graph
    listed = set()
    for pair, weight in zip(pairs, _weights(instance), strict=True):
        if pair in listed or graph.edges.get(pair, {"weight": weight})["weight"] != weight:
            raise InputError(
                f"The edge {pair} is listed twice. Give it once, or once each way with one weight."
            )
        listed.add(pair)
        graph.add_edge(*pair, weight=weight)
    return graph


def _weights(data: Data) -> list[float]:
    name = next((name for name in ("edge_weight", "weight") if name in data), None)
    if name is None:
        if "edge_attr" in data:
            raise InputError(
                "This Data has edge_attr, but no edge_weight. Set that to the column that holds "
                "the weights, or to ones."
            )
        return [1] * data.num_edges
    weights = torch.as_tensor(data[name]).flatten()
    if len(weights) != data.num_edges or not weights.isfinite().all():
        raise InputError(f"{name} must have one finite number for each edge.")
    return weights.tolist()
