"""The dynamics of max cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.inference.play import Policy
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, Graph, as_graph, as_networkx, convert_each_once
from graphrl.tasks.max_cut import reference
from graphrl.tasks.max_cut.instances import Instance, from_graph, generate, read
from graphrl.tasks.sizes import Size, draw_size, size_range
from graphrl.tasks.solution import Solution, solve_with_task, trained_on


class MaxCut(BatchedGraphEnv, Problem, HasBaseline):
    """From a random cut, move one node a step to the other side, for two steps per node.

    A step earns what it adds to the best cut seen, in units of a typical node's gain. An
    instance is a NetworkX graph, or a PyG ``Data`` with an ``edge_weight`` or none.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        static: give each edge its ``weight``, and not its ``pull``, which says whether it is cut.
            An encoder with ``static=["weight"]`` then encodes a graph once for all steps.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> MaxCut.solve(MaxCut.baseline, nx.cycle_graph(6), samples=8).objective
        6
    """

    random_starts = True
    baseline = staticmethod(reference.largest_gain)

    def __init__(
        self,
        nodes: Size = (30, 50),
        *,
        static: bool = False,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec, action = self._declare(static)
        super().__init__(spec, action=action, num_envs=num_envs, extras={"cut": 1}, device=device)
        self._sizes, self._static = size_range(nodes, "nodes", 3), static
        # Node i of instance b is number b * width + i. A side is 1 or -1, and 0 past the end.
        self._width = self._sizes[1]
        self._side, self._best_side, self._age = torch.zeros(
            3, num_envs, self._width, device=device
        )
        # The way back to the best cut is small, so float32 holds it more exactly than a whole cut.
        self._behind, self._best = torch.zeros(2, num_envs, device=device)
        self._left, self._scale = torch.zeros(2, num_envs, device=device)
        self._edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
        self._weights = torch.zeros(0, device=device)
        self._labels: dict[int, Sequence[Any]] = {}

    @staticmethod
    def _declare(static: bool) -> tuple[GraphSpec, Any]:
        edges = {"weight" if static else "pull": 1}
        return GraphSpec(nodes={"x": 7}, edges=edges, context={"outlook": 3}), SelectNode()

    def _draw(self) -> Instance:
        nodes = draw_size(self.rng, self._sizes)
        return Instance(*generate(self.rng, nodes), range(nodes))

    def _widen(self, width: int) -> None:
        self._edges = self._edges // self._width * width + self._edges % self._width
        self._side, self._best_side, self._age = (
            pad(own, (0, width - self._width)) for own in (self._side, self._best_side, self._age)
        )
        self._width = width

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        given = None if instances is None else convert_each_once(from_graph, instances)
        width = max((len(instance.labels) for instance in given or ()), default=0)
        if width > self._width:
            self._widen(width)
        kept = ~which[self._edges[0] // self._width]
        edges, weights = [self._edges[:, kept]], [self._weights[kept]]
        self._side[which] = 0
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            instance = self._draw() if given is None else given[place]
            self._labels[number] = instance.labels
            self._scale[number] = min(instance.scale, torch.finfo(torch.float32).max)
            start = self.rng.choice([-1, 1], len(instance.labels))
            ends, weight, side = map(torch.from_numpy, (instance.edges, instance.weights, start))
            ends, weight, side = (own.to(kept.device) for own in (ends, weight.float(), side))
            edges += [ends + number * self._width, ends.flip(0) + number * self._width]
            weights += [weight] * 2
            self._side[number, : len(side)], self._left[number] = side, 2 * len(side)
            self._best[number] = weight[side[ends[0]] != side[ends[1]]].sum()
        self._behind[which] = 0
        self._best_side[which], self._age[which] = self._side[which], torch.inf
        every = torch.cat(edges, 1)
        order = every[1].argsort(stable=True)
        self._edges, self._weights = every[:, order], torch.cat(weights)[order]

        self._real = self._side != 0
        self._size = self._real.sum(1)
        self._shown = self._real.view(-1).nonzero()[:, 0]
        self._rows = (self._real.view(-1).cumsum(0) - 1).take(self._edges)
        squares = self._sum(self._weights**2).sum(1)
        self._unit = (squares / self._size).sqrt().clamp(min=1e-30)
        typical = (squares / self._sum(torch.ones_like(self._weights)).sum(1)).sqrt()
        self._edge_unit = typical.clamp(min=1e-30)[self._edges[0] // self._width]

    def _sum(self, per_edge: Tensor) -> Tensor:
        total = per_edge.new_zeros(self._side.numel()).index_add_(0, self._edges[1], per_edge)
        return total.view_as(self._side)

    def observe(self) -> Observation:
        if self._static:
            self._gain = self._side * self._sum(self._weights * self._side.take(self._edges[0]))
            of_edges = {"weight": self._weights / self._edge_unit}
        else:
            ends = self._side.take(self._edges)
            pull = self._weights * ends[0] * ends[1]
            self._gain, of_edges = self._sum(pull), {"pull": pull / self._edge_unit}
        gain = self._gain / self._unit[:, None]
        behind = self._behind / self._unit
        x = [
            gain.asinh(),
            gain.sign(),
            (gain - behind[:, None]).tanh(),
            (gain - gain.masked_fill(~self._real, -torch.inf).amax(1, keepdim=True)).tanh(),
            *((-self._age / span).exp() for span in (3, 15)),
            (self._side != self._best_side).float(),
        ]
        outlook = [(behind / 3).tanh(), (gain > 0).sum(1) / self._size, self._left / self._size / 2]
        graph = {
            "x": torch.stack(x, -1)[self._real],
            "edge_index": self._rows,
            **of_edges,
            "outlook": torch.stack(outlook, 1),
            "batch": self._shown // self._width,
        }
        return Observation(graph, extras={"cut": (self._best * self._scale).nan_to_num()})

    def act(self, action: Tensor) -> Outcome:
        node = self._shown[action]
        return self._flip(node, self._gain.take(node))

    def _flip(self, node: Tensor, change: Tensor) -> Outcome:
        """Move some nodes, which adds ``change`` to the cut of each instance."""
        self._behind -= change
        self._side.view(-1)[node] *= -1
        self._age += 1
        self._age.view(-1)[node] = 0
        self._left -= 1
        gained = (-self._behind).clamp(min=0)
        self._behind += gained
        self._best += gained
        self._best_side = self._side.where(gained[:, None] > 0, self._best_side)
        return Outcome(reward=gained / self._unit, terminated=self._left <= 0)

    def read_instance(self, path: Path, columns: Columns | None = None) -> nx.Graph:
        return read(path, columns)

    def instance_size(self, instance: Graph) -> int:
        weights = from_graph(instance).weights
        return 2 * len(weights) if weights.any() else 0

    def episode_cost(self, index: int, episode_return: float) -> tuple[float, list[float]]:
        # The return is only what was gained since the start.
        return -float(self._best[index]), (-self._best_side[index]).tolist()

    def current_solution(self, index: int) -> list[Any]:
        return _positive(self._labels[index], self._best_side[index].tolist())

    def check_solution(self, instance: Graph, solution: list[Any]) -> float:
        return reference.check(as_networkx(instance, weighted=True), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Any]:
        instance = as_networkx(instance, weighted=True)
        if not self.instance_size(instance):
            return []
        # The same starts as the env draws with this seed.
        starts = np.random.default_rng(seed).choice([-1, 1], (samples or 1, len(instance)))
        sides = (reference.local_search(instance, _positive(instance, start)) for start in starts)
        return max(sides, key=lambda side: reference.check(instance, side))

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
        """The nodes of one side, beside the cut of greedy local search from the same starts.

        Args:
            policy: a policy for this env.
            instance: a graph, where an edge without a weight weighs 1, or a graph file.
            samples: keep the best of this many random starts. None is one start.
            seconds: in place of ``samples``, search for this long. The baseline gets one start.
            seed: seeds the starts.
            columns: a table's two end columns and perhaps its weight column, by their titles or
                by their numbers from 1. None takes them from the header.
        """
        graph = as_networkx(as_graph(instance, columns, read), weighted=True)
        fields = [field.name for own in trained_on(policy) for field in own.graph.fields]
        sizes, static = [max(len(graph), 3)], "weight" in fields
        return solve_with_task(cls, sizes, policy, graph, samples, seed, seconds, static=static)


def _positive(labels: Iterable[Any], signs: Iterable[float]) -> list[Any]:
    """The labels whose sign is 1. ``signs`` may be padded."""
    return [label for label, sign in zip(labels, signs, strict=False) if sign > 0]
