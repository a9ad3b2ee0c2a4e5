"""The graphs of tasks: the sizes of random ones, those that users pass, and batches of them."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.data import Batch, Data

from graphrl.errors import InputError
from graphrl.ragged.stacks import FlatStack

Size = int | tuple[int, int]
Graph: TypeAlias = nx.Graph | Data


class Sizes:
    """A size of random instances, or an inclusive range of sizes."""

    def __init__(self, size: Size, name: str, least: int) -> None:
        pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(pair) != 2 or not all(isinstance(end, int) for end in pair):
            raise InputError(f"{name} must be an int or a pair of ints, got {size!r}.")
        self.low, self.high = pair
        if not least <= self.low <= self.high:
            raise InputError(f"{name} must be at least {least}, with the low end first: {size!r}.")

    def draw(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.low, self.high, endpoint=True))


class Edges:
    """Edges in flat arrays, which take far less memory than the graph that they become."""

    def __init__(self, origin: str, weighted: bool) -> None:
        self._origin, self._weighted = origin, weighted
        self.sources, self.targets = array("i"), array("i")
        self._weights, self._lines = array("d"), array("i")

    def add(self, source: int, target: int, weight: float, line: int = 0) -> None:
        """An end is a place among the labels that :meth:`graph` gets."""
        self.sources.append(source)
        self.targets.append(target)
        if self._weighted:
            self._weights.append(weight)
            self._lines.append(line)

    def graph(self, labels: Collection[Hashable], directed: bool = False) -> nx.Graph:
        """An edge may be listed once each way. With weights, any other repeat is refused.

        Only a graph with weights keeps its direction.
        """
        graph = nx.empty_graph(labels, nx.DiGraph if directed and self._weighted else nx.Graph)
        label = list(labels).__getitem__
        ends = zip(map(label, self.sources), map(label, self.targets), strict=True)
        if not self._weighted:
            graph.add_edges_from(ends)
            return graph
        listed = defaultdict[Hashable, set[Hashable]](set)
        for (u, v), weight, line in zip(ends, self._weights, self._lines, strict=True):
            if graph.has_edge(u, v) and (v in listed[u] or graph[u][v]["weight"] != weight):
                where = f"{self._origin}, line {line}" if line else self._origin
                raise InputError(
                    f"{where}: the edge {u} {v} is listed twice. Give it once with its whole "
                    "weight, or once each way with one weight."
                )
            listed[u].add(v)
            graph.add_edge(u, v, weight=weight)
        return graph


def as_networkx(instance: object, *, weighted: bool) -> nx.Graph:
    """A PyG ``Data`` becomes a graph on its rows, which is directed as ``edge_index`` is.

    Unless ``weighted``, the result has neither direction nor parallel edges.
    """
    if isinstance(instance, nx.Graph):
        is_plain = not (instance.is_directed() or instance.is_multigraph())
        return instance if weighted or is_plain else nx.Graph(instance)
    if not isinstance(instance, Data) or isinstance(instance, Batch):
        raise TypeError(
            "An instance must be a NetworkX graph or one PyG Data, got a "
            f"{type(instance).__name__}."
        )
    edge_index = instance.edge_index
    if edge_index is None or edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError("A Data needs an edge_index of shape [2, E].")
    nodes, edges = range(instance.num_nodes), Edges("edge_index", weighted)
    if outside := [node for node in edge_index.flatten().tolist() if node not in nodes]:
        raise InputError(f"edge_index has the node {outside[0]}, and there are {len(nodes)} nodes.")
    weights = _weights(instance) if weighted else [1] * edge_index.shape[1]
    for u, v, weight in zip(*edge_index.long().tolist(), weights, strict=True):
        edges.add(u, v, weight)
    return edges.graph(nodes, directed=True)


def all_equal(weights: Iterable[object]) -> bool:
    return all(first == second for first, second in pairwise(weights))


def _weights(data: Data) -> list[float]:
    name = next((name for name in ("edge_weight", "weight") if name in data), None)
    if name is None:
        return [1] * data.num_edges
    weights = torch.as_tensor(data[name]).flatten()
    if len(weights) != data.num_edges or not weights.isfinite().all():
        raise InputError(f"{name} must have one finite number for each edge.")
    return weights.tolist()


class PaddedEdges:
    """Node ``i`` of graph ``b`` has the number ``b * width + i``.

    That is its place in a ``[graphs, width]`` tensor, so ``tensor.take(index)`` has the values at
    the ends of all edges.

    Attributes:
        index: ``[2, E]`` numbers of nodes. Each edge is there both ways, in order of the targets.
    """

    def __init__(self, width: int, device: torch.device | str | None) -> None:
        self.width = width
        self.index = torch.zeros(2, 0, dtype=torch.int64, device=device)

    def graph_of(self, nodes: Tensor) -> Tensor:
        return nodes // self.width

    def widened(self, table: Tensor) -> Tensor:
        """A ``[graphs, width]`` tensor from before :meth:`replace`, with zeros for new columns."""
        return pad(table, (0, more)) if (more := self.width - table.shape[1]) else table

    def replace(self, which: Tensor, graphs: Sequence[tuple[np.ndarray, int]]) -> Tensor:
        """Put in a new graph for each true entry of ``which``, and widen if one is larger.

        A graph is its ``[2, E]`` edges, each once, and its number of nodes.

        Returns:
            Each edge's place in this sequence: the old edges, then each new graph's edges twice.
        """
        if (more := max((nodes for _, nodes in graphs), default=0) - self.width) > 0:
            self.index = self.index + self.graph_of(self.index) * more
            self.width += more
        parts = [self.index]
        for number, (edges, _) in zip(which.nonzero()[:, 0].tolist(), graphs, strict=True):
            both_ways = np.hstack([edges, edges[::-1]]) + number * self.width
            parts.append(torch.from_numpy(both_ways).to(self.index.device))
        edges_so_far = torch.cat(parts, 1)
        stays = which.new_ones(edges_so_far.shape[1])
        stays[: self.index.shape[1]] = ~which[self.graph_of(self.index[0])]
        places = stays.nonzero()[:, 0]
        places = places[edges_so_far[1, places].argsort(stable=True)]
        self.index = edges_so_far[:, places]
        return places


def rows_among(shown: Tensor, nodes: Tensor) -> Tensor:
    """The rows of these nodes in a mega-graph that holds the nodes of the mask ``shown``."""
    return (shown.view(-1).cumsum(0) - 1).take(nodes)


def each_graph(steps: TensorDictBase, *fields: tuple[str, ...]) -> Iterator[tuple[Tensor, ...]]:
    """The values of these fields, for each step in turn."""
    graphs = FlatStack.of(steps).child(["graph"])
    columns = [graphs.read(key, dim=1 if key[-1] == "edge_index" else 0) for key in fields]
    return zip(*(column.to_list() for column in columns), strict=True)


def pick_nodes(
    steps: TensorDictBase, choose: Callable[..., Tensor], *fields: tuple[str, ...]
) -> TensorDictBase:
    """Write the node that ``choose`` picks from these fields of each graph, as the action."""
    action = steps["done"].new_zeros(steps.batch_size, dtype=int).reshape(-1)
    for number, values in enumerate(each_graph(steps, *fields)):
        if len(values[0]):  # a final graph may be empty
            action[number] = choose(*values)
    return steps.set("action", action.reshape(steps.batch_size))


def pick_edges(steps: TensorDictBase, graphs: Iterable[tuple[Tensor, Tensor]]) -> TensorDictBase:
    """Write each agent's best edge as its action, from each graph's ``edge_index`` and scores."""
    nodes = steps["agents", "node"].reshape(steps.numel(), -1)
    action = torch.zeros_like(nodes)
    for number, (edge_index, scores) in enumerate(graphs):
        if len(scores):
            leaves_agent = edge_index[0] == nodes[number, :, None]
            action[number] = scores.where(leaves_agent, -torch.inf).argmax(1)
    return steps.set(("agents", "action"), action.view_as(steps["agents", "node"]))
