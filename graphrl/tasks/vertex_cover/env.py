"""Vertex cover: its dynamics, and its graphs as arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, get_args

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torchrl.data import Unbounded

from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import HasBaseline, HasPositions, Observation, Outcome
from graphrl.errors import InputError
from graphrl.specs.actions import PerNode, SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.graph_files import GraphProblem
from graphrl.tasks.graphs import Graph, PaddedEdges, Size, Sizes, all_equal, as_networkx, rows_among
from graphrl.tasks.vertex_cover import reference

_SHARE_AT_ONCE = 0.01
GraphFamily = Literal["ba", "er", "both", "all", "wide"]


class VertexCover(BatchedGraphEnv, GraphProblem, HasBaseline, HasPositions):
    """Pick nodes until they touch every edge. The graph shows only what is still uncovered.

    A step earns the number of nodes that it frees from ever being picked, so an episode's
    return is its number of nodes less the size of its cover. An instance is a NetworkX graph or a
    PyG ``Data``.

    The graph has each uncovered edge in both directions, and a node's ``x`` is one over its degree.
    The extra ``cover`` is the size of the cover.

    ``baseline`` first takes the neighbour of a leaf, which is always safe. Otherwise it takes a
    node of the highest degree. With ``scored``, it instead leaves out a node of the lowest degree,
    and takes all its neighbours.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        family: ``"ba"`` for Barabasi-Albert graphs, ``"er"`` for Erdos-Renyi graphs, or ``"both"``.
            ``"all"`` adds regular graphs, and ``"wide"`` adds dense graphs to those.
        scored: decide many nodes a step, so that time grows about linearly with the graph. The
            action is then a score for each node. Of the hundredth with the highest scores, those
            that beat all their neighbours stay out, and their neighbours join the cover.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> gr.solve(VertexCover.baseline, VertexCover, nx.star_graph(4)).solution
        [0]
    """

    minimize = independent_instances = True
    baseline = staticmethod(reference.greedy_step)
    _weighted = False

    def __init__(
        self,
        nodes: Size = (30, 50),
        family: GraphFamily = "both",
        *,
        scored: bool = False,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec = GraphSpec(nodes={"x": 1})
        action = PerNode(Unbounded(1)) if scored else SelectNode()
        super().__init__(spec, action=action, num_envs=num_envs, extras={"cover": 1}, device=device)
        self._scored = scored
        if scored and self.baseline is reference.greedy_step:  # a subclass keeps its baseline
            self.baseline = reference.lowest_degree_step
        self._sizes = Sizes(nodes, "nodes", 2)
        if family not in get_args(GraphFamily):
            raise InputError(f"family must be one of {get_args(GraphFamily)}, got {family!r}.")
        self._family = family
        self._edges = PaddedEdges(self._sizes.high, device)  # those that are not covered yet
        self._cover = torch.zeros(num_envs, self._sizes.high, dtype=torch.bool, device=device)
        self._instances_in_play: dict[int, Instance] = {}
        self._filmed: Instance | None = None

    def _draw(self) -> Instance:
        edges = generate(self.rng, self._sizes.draw(self.rng), self._family)
        return Instance(edges, range(self._edges.width), [])

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        numbers = which.nonzero()[:, 0].tolist()
        if instances is None:
            new = [self._draw() for _ in numbers]
        else:
            new = list(map(from_graph, instances))
        self._edges.replace(which, [(instance.edges, len(instance.labels)) for instance in new])
        self._cover = self._edges.widened(self._cover)
        self._cover[which] = False
        for number, instance in zip(numbers, new, strict=True):
            self._instances_in_play[number] = instance
            if instance.looped:
                self._cover[number, instance.looped] = True
        self._count_edges()

    def _count_edges(self) -> None:
        self._degree = self._edges.index[0].bincount(minlength=self._cover.numel())
        self._open = (self._degree > 0).view_as(self._cover)
        self._shown = self._open.view(-1).nonzero()[:, 0]

    def observe(self) -> Observation:
        graph = {
            "x": 1 / self._degree[self._shown],
            "edge_index": rows_among(self._open, self._edges.index),
            "batch": self._edges.graph_of(self._shown),
        }
        return Observation(graph, extras={"cover": self._cover.sum(1)})

    def node_positions(self) -> np.ndarray:
        edges = self._edges
        if self._filmed is not self._instances_in_play[0]:  # nodes keep their first places
            self._filmed = self._instances_in_play[0]
            of_first = edges.index[:, edges.graph_of(edges.index[0]) == 0]
            self._places = nx.spring_layout(nx.Graph(of_first.T.tolist()), seed=0)
        shown = self._shown[edges.graph_of(self._shown) == 0].tolist()
        return np.array([self._places[node] for node in shown])

    def act(self, action: Tensor) -> Outcome:
        before = self._open.sum(1) + self._cover.sum(1)
        picks = self._beside_the_best(action) if self._scored else self._shown[action]
        self._cover.view(-1)[picks] = True
        covered = self._cover.take(self._edges.index)
        self._edges.index = self._edges.index[:, ~(covered[0] | covered[1])]
        self._count_edges()
        left = self._open.sum(1)
        return Outcome(reward=before - left - self._cover.sum(1), terminated=left == 0)

    def _beside_the_best(self, scores: Tensor) -> Tensor:
        """The neighbours of the nodes that stay out. A tie goes to the earlier node."""
        table = scores.new_full(self._cover.shape, -torch.inf)
        table.view(-1)[self._shown] = scores[:, 0]
        rank = table.argsort(dim=1, descending=True, stable=True).argsort(1)
        stays_out = (rank < _SHARE_AT_ONCE * self._open.sum(1, keepdim=True)).view(-1)
        source, target = self._edges.index
        stays_out[target[rank.take(source) < rank.take(target)]] = False
        return target[stays_out[source]]

    def instance_size(self, instance: Graph) -> int:
        graph = from_graph(instance)
        return max(graph.edges.shape[1], len(graph.labels)) if graph.edges.size else 0

    def current_solution(self, index: int) -> list[Hashable]:
        labels = self._instances_in_play[index].labels
        return [labels[row] for row in self._cover[index].nonzero()[:, 0].tolist()]

    def check_solution(self, instance: Graph, solution: list[Hashable]) -> int:
        return reference.check(as_networkx(instance, weighted=False), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Hashable]:
        graph = as_networkx(instance, weighted=False)
        return min(reference.greedy(graph), reference.lowest_degree(graph), key=len)


class Instance(NamedTuple):
    edges: np.ndarray  # [2, E] places in labels, each edge once
    labels: Sequence[Hashable]
    looped: list[int]  # Every cover has the nodes with a loop, so edges leaves theirs out.


def from_graph(instance: Graph) -> Instance:
    graph = as_networkx(instance, weighted=False)
    if not all_equal(weight for _, weight in graph.nodes(data="weight", default=1)):
        raise InputError(
            "The nodes of this graph have unequal weights, and vertex cover counts each as 1. To "
            "find the fewest nodes, remove the weights, which in DIMACS are the lines with n."
        )
    row = {label: place for place, label in enumerate(graph)}
    looped = [row.pop(label) for label in nx.nodes_with_selfloops(graph)]
    edges = [(row[u], row[v]) for u, v in graph.edges if u in row and v in row]
    return Instance(np.array(edges, np.int64).reshape(-1, 2).T, list(graph), looped)


def generate(rng: np.random.Generator, nodes: int, family: GraphFamily) -> np.ndarray:
    """The ``[2, E]`` edges of a random graph of mean degree 2 to 12, or of a dense one."""
    if family == "wide" and rng.random() < 1 / 3:
        edges = math.ceil(rng.uniform(0.08, 0.25) * nodes * (nodes - 1) / 2)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    elif family in ("all", "wide") and nodes > 4 and rng.random() < 1 / 3:
        degree, even = int(rng.integers(3, min(nodes - 1, 9))), nodes - nodes % 2
        graph = nx.random_regular_graph(degree, even, seed=int(rng.integers(2**31)))
    elif family == "ba" or (family != "er" and rng.random() < 0.5):
        links = min(int(rng.integers(2, 7)), nodes - 1)
        graph = nx.barabasi_albert_graph(nodes, links, seed=int(rng.integers(2**31)))
    else:
        edges = round(rng.uniform(1, 6) * nodes)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    return np.array(graph.edges).T
