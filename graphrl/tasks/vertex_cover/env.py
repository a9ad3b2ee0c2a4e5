"""The dynamics of vertex cover."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Unbounded

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, HasPositions, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.errors import InputError
from graphrl.inference.play import Policy
from graphrl.specs.actions import PerNode, SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, Graph, as_graph, as_networkx, convert_each_once
from graphrl.tasks.sizes import Size, draw_size, size_range
from graphrl.tasks.solution import Solution, solve_with_task, trained_on
from graphrl.tasks.vertex_cover import reference
from graphrl.tasks.vertex_cover.instances import Instance, from_graph, generate, read

Family = Literal["ba", "er", "both", "all", "wide"]
_SHARE_AT_ONCE = 0.01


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
        >>> VertexCover.solve(VertexCover.baseline, nx.star_graph(4)).solution
        [0]
    """

    baseline = staticmethod(reference.greedy_step)

    def __init__(
        self,
        nodes: Size = (30, 50),
        family: Family = "both",
        *,
        scored: bool = False,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec = GraphSpec(nodes={"x": 1})
        action = PerNode(Unbounded(1)) if scored else SelectNode()
        super().__init__(spec, action=action, num_envs=num_envs, extras={"cover": 1}, device=device)
        self._scored = scored
        if scored and self.baseline is reference.greedy_step:  # and no subclass's own
            self.__dict__["baseline"] = reference.lowest_degree_step
        self._sizes = size_range(nodes, "nodes", 2)
        if family not in get_args(Family):
            raise InputError(f"family must be one of {get_args(Family)}, got {family!r}.")
        self._family = family
        # Node i of instance b is number b * width + i. Edges run both ways.
        self._width = self._sizes[1]
        self._edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
        self._cover = torch.zeros(num_envs, self._width, dtype=torch.bool, device=device)
        self._instances_in_play: dict[int, Instance] = {}
        self._filmed: Instance | None = None

    def _draw(self, number: int) -> np.ndarray:
        nodes = draw_size(self.rng, self._sizes)
        return generate(self.rng, nodes, self._family)

    def _widen(self, width: int) -> None:
        self._edges = self._edges // self._width * width + self._edges % self._width
        self._cover = pad(self._cover, (0, width - self._width))
        self._width = width

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        numbers = which.nonzero()[:, 0].tolist()
        if instances is None:
            drawn = [Instance(self._draw(number), range(self._width), []) for number in numbers]
        else:
            drawn = convert_each_once(from_graph, instances)
        width = max((len(instance.labels) for instance in drawn), default=0)
        if width > self._width:
            self._widen(width)
        self._cover[which] = False
        new = []
        for number, instance in zip(numbers, drawn, strict=True):
            self._instances_in_play[number] = instance
            if instance.looped:
                self._cover[number, instance.looped] = True
            edges = instance.edges + number * self._width
            new += [edges, edges[::-1].copy()]
        kept = self._edges[:, ~which[self._edges[0] // self._width]]
        every = torch.cat([kept, *(torch.from_numpy(part).to(kept.device) for part in new)], 1)
        self._edges = every[:, every[1].argsort(stable=True)]
        self._count_edges()

    def _count_edges(self) -> None:
        self._degree = self._edges[0].bincount(minlength=self._cover.numel())
        self._open = (self._degree > 0).view_as(self._cover)
        self._shown = self._open.view(-1).nonzero()[:, 0]

    def observe(self) -> Observation:
        row = self._open.view(-1).cumsum(0) - 1
        graph = {
            "x": 1 / self._degree[self._shown],
            "edge_index": row.take(self._edges),
            "batch": self._shown // self._width,
        }
        return Observation(graph, extras={"cover": self._cover.sum(1)})

    def node_positions(self) -> np.ndarray:
        if self._filmed is not self._instances_in_play[0]:  # nodes keep their first places
            self._filmed = self._instances_in_play[0]
            edges = self._edges[:, self._edges[0] < self._width].T.tolist()
            self._places = nx.spring_layout(nx.Graph(edges), seed=0)
        shown = self._shown[self._shown < self._width].tolist()
        return np.array([self._places[node] for node in shown])

    def act(self, action: Tensor) -> Outcome:
        before = self._open.sum(1) + self._cover.sum(1)
        picks = self._beside_the_best(action) if self._scored else self._shown[action]
        self._cover.view(-1)[picks] = True
        covered = self._cover.take(self._edges)
        self._edges = self._edges[:, ~(covered[0] | covered[1])]
        self._count_edges()
        left = self._open.sum(1)
        return Outcome(reward=before - left - self._cover.sum(1), terminated=left == 0)

    def _beside_the_best(self, scores: Tensor) -> Tensor:
        """The neighbours of the nodes that stay out. A tie goes to the earlier node."""
        table = scores.new_full(self._cover.shape, -torch.inf)
        table.view(-1)[self._shown] = scores[:, 0]
        rank = table.argsort(dim=1, descending=True, stable=True).argsort(1)
        stays_out = (rank < _SHARE_AT_ONCE * self._open.sum(1, keepdim=True)).view(-1)
        source, target = self._edges
        stays_out[target[rank.take(source) < rank.take(target)]] = False
        return target[stays_out[source]]

    def read_instance(self, path: Path, columns: Columns | None = None) -> nx.Graph:
        return read(path, columns)

    def instance_size(self, instance: Graph) -> int:
        return from_graph(instance).edges.shape[1]

    def current_solution(self, index: int) -> list[Any]:
        instance = self._instances_in_play[index]
        picks = self._cover[index].nonzero()[:, 0].tolist()
        looped = set(instance.looped)
        rows = instance.looped + [pick for pick in picks if pick not in looped]
        return [instance.labels[row] for row in rows]

    def check_solution(self, instance: Graph, solution: list[Any]) -> int:
        return reference.check(as_networkx(instance, weighted=False), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Any]:
        graph = nx.Graph(as_networkx(instance, weighted=False))
        return min(reference.greedy(graph), reference.lowest_degree(graph), key=len)

    @classmethod
    def solve(
        cls,
        policy: Policy,
        instance: Graph | StrPath,
        *,
        samples: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        columns: Columns | None = None,
    ) -> Solution:
        """The nodes of a cover, beside the smaller cover of the min-degree and max-degree rules.

        Args:
            policy: a policy for this env.
            instance: a NetworkX graph, a PyG ``Data``, or a graph file.
            samples: keep the best of this many sampled covers. None builds one, greedily.
            seconds: in place of ``samples``, search for this long.
            seed: seeds the sampling.
            columns: a table's two end columns, by their titles or by their numbers from 1. None
                takes them from the header.
        """
        graph = as_networkx(as_graph(instance, columns, read), weighted=False)
        scored = any(own.groups[0].parts[0].kind == "per_row" for own in trained_on(policy))
        sizes = [max(len(graph), 2)]
        return solve_with_task(cls, sizes, policy, graph, samples, seed, seconds, scored=scored)
