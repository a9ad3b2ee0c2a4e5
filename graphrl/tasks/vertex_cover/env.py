"""The dynamics of vertex cover."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import get_args

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Unbounded

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, HasPositions, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.errors import InputError
from graphrl.specs.actions import PerNode, SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, read_graph
from graphrl.tasks.instances import (
    Graph,
    Size,
    as_networkx,
    convert_each_once,
    draw_size,
    size_range,
)
from graphrl.tasks.padded_edges import PaddedEdges, rows_among
from graphrl.tasks.vertex_cover import reference
from graphrl.tasks.vertex_cover.instances import GraphFamily, Instance, from_graph, generate

_SHARE_AT_ONCE = 0.01


class _BaselineForAction:
    """Gives the rule that writes an env's kind of action. On the class, it picks nodes."""

    def __get__(
        self, env: VertexCover | None, kind: type
    ) -> Callable[[TensorDictBase], TensorDictBase]:
        scored = env is not None and env._scored
        return reference.lowest_degree_step if scored else reference.greedy_step


class VertexCover(BatchedGraphEnv, Problem, HasBaseline, HasPositions):
    """Pick nodes until they touch every edge. The graph shows only what is still uncovered.

    A step earns the number of nodes that it frees from ever being picked, so an episode's
    return is its number of nodes less the size of its cover. An instance is a NetworkX graph or a
    PyG ``Data``.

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

    independent_instances = True
    baseline = _BaselineForAction()  # type: ignore[assignment]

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
        self._sizes = size_range(nodes, "nodes", 2)
        if family not in get_args(GraphFamily):
            raise InputError(f"family must be one of {get_args(GraphFamily)}, got {family!r}.")
        self._family = family
        self._edges = PaddedEdges(self._sizes[1], device)  # those that are not covered yet
        self._cover = torch.zeros(num_envs, self._sizes[1], dtype=torch.bool, device=device)
        self._instances_in_play: dict[int, Instance] = {}
        self._filmed: Instance | None = None

    def _draw(self) -> Instance:
        edges = generate(self.rng, draw_size(self.rng, self._sizes), self._family)
        return Instance(edges, range(self._edges.width), [])

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        numbers = which.nonzero()[:, 0].tolist()
        if instances is None:
            new = [self._draw() for _ in numbers]
        else:
            new = convert_each_once(from_graph, instances)
        if more := self._edges.make_room(max((len(graph.labels) for graph in new), default=0)):
            self._cover = pad(self._cover, (0, more))
        self._cover[which] = False
        for number, instance in zip(numbers, new, strict=True):
            self._instances_in_play[number] = instance
            if instance.looped:
                self._cover[number, instance.looped] = True
        self._edges.replace(which, [instance.edges for instance in new])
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

    def read_instance(
        self, path: StrPath, columns: Columns | None = None, format: str | None = None
    ) -> nx.Graph:
        """The graph in a file. Directions, weights and repeats do not change a cover.

        Args:
            path: the file, which may be gzipped.
            columns: a table's two end columns, by title or by number from 1.
            format: the name of the format, where the suffix does not give it.
        """
        return read_graph(path, columns, format, weighted=False)

    def instance_size(self, instance: Graph) -> int:
        return from_graph(instance).edges.shape[1]

    def current_solution(self, index: int) -> list[Hashable]:
        instance = self._instances_in_play[index]
        picks = self._cover[index].nonzero()[:, 0].tolist()
        looped = set(instance.looped)
        rows = instance.looped + [pick for pick in picks if pick not in looped]
        return [instance.labels[row] for row in rows]

    def check_solution(self, instance: Graph, solution: list[Hashable]) -> int:
        return reference.check(as_networkx(instance, weighted=False), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Hashable]:
        graph = nx.Graph(as_networkx(instance, weighted=False))
        return min(reference.greedy(graph), reference.lowest_degree(graph), key=len)
