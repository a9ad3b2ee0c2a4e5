"""The dynamics of max cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.inference.play import Policy
from graphrl.ragged.segments import Segments
from graphrl.settings import require_known
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, Graph, as_graph, as_networkx, convert_each_once
from graphrl.tasks.max_cut import reference
from graphrl.tasks.max_cut.instances import Instance, from_graph, generate, read
from graphrl.tasks.sizes import Size, size_range
from graphrl.tasks.solution import Solution, solve_with_task, trained_on

_EDGE_FIELDS = {"pulls": "pull", "static": "weight", "best": "near_pull"}
_BEST, _HEAT_COST = 32, 0.25
_HEAT_SPAN = 100
"""A node's heat counts its moves in about so many steps."""


class MaxCut(BatchedGraphEnv, Problem, HasBaseline):
    """From a random cut, move one node a step to the other side, for two steps per node.

    A step earns what it adds to the best cut seen, in units of a typical node's gain. An
    instance is a NetworkX graph, or a PyG ``Data`` with an ``edge_weight`` or none.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        view: what the graph holds. With ``"pulls"``, each edge says whether it is cut, so all are
            encoded on each step. With ``"static"`` it has only its ``weight``, and an encoder with
            ``static=["weight"]`` encodes the graph once. ``"best"`` shows the 32 nodes that gain
            most and have moved least, with their pulls, so the network's time does not grow with the graph.
        num_envs: the number of instances.
        device: where the env's tensors are.
    """

    random_starts = True
    baseline = staticmethod(reference.largest_gain)

    def __init__(
        self,
        nodes: Size = (30, 50),
        *,
        view: Literal["pulls", "static", "best"] = "pulls",
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        require_known(view, _EDGE_FIELDS, "view")
        fields = {"x": 7, "past": 3} if view == "best" else {"x": 7}
        spec = GraphSpec(nodes=fields, edges={_EDGE_FIELDS[view]: 1}, context={"outlook": 3})
        super().__init__(
            spec, action=SelectNode(), num_envs=num_envs, extras={"cut": 1}, device=device
        )
        self._sizes, self._view = size_range(nodes, "nodes", 3), view
        # Node i of instance b is number b * width + i. A side is 1 or -1, and 0 past the end.
        self._width = self._sizes[1]
        self._side, self._best_side, self._age, self._heat = torch.zeros(
            4, num_envs, self._width, device=device
        )
        # The way back to the best cut is small, so float32 holds it more exactly than a whole cut.
        self._behind, self._best = torch.zeros(2, num_envs, device=device)
        self._left, self._scale = torch.zeros(2, num_envs, device=device)
        self._edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
        self._weights = torch.zeros(0, device=device)
        self._labels: dict[int, Sequence[Any]] = {}

    def _draw(self) -> Instance:
        nodes = int(self.rng.integers(*self._sizes, endpoint=True))
        return Instance(*generate(self.rng, nodes), range(nodes))

    def _widen(self, width: int) -> None:
        self._edges = self._edges // self._width * width + self._edges % self._width
        for name in ("_side", "_best_side", "_age", "_heat"):
            setattr(self, name, pad(getattr(self, name), (0, width - self._width)))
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
        self._behind[which], self._heat[which] = 0, 0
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
        self._degree = self._edges[1].bincount(minlength=self._side.numel())
        self._first_edge = self._degree.cumsum(0) - self._degree
        self._gain = self._sum(self._pulls())

    def _pulls(self, edges: Tensor | slice = slice(None)) -> Tensor:
        """What cutting or uncutting each edge would add."""
        ends = self._side.take(self._edges[:, edges])
        return self._weights[edges] * ends[0] * ends[1]

    def _edges_into(self, nodes: Tensor) -> Tensor:
        return Segments(self._degree[nodes]).rows(self._first_edge[nodes])

    def _sum(self, per_edge: Tensor) -> Tensor:
        total = per_edge.new_zeros(self._side.numel()).index_add_(0, self._edges[1], per_edge)
        return total.view_as(self._side)

    def observe(self) -> Observation:
        if self._view == "best":
            graph = self._show_the_best()
        elif self._view == "static":
            graph = {"edge_index": self._rows, "weight": self._weights / self._edge_unit}
        else:
            pulls = self._pulls()
            self._gain = self._sum(pulls)  # afresh, as stored policies expect its rounding
            graph = {"edge_index": self._rows, "pull": pulls / self._edge_unit}
        gains, behind = self._gain / self._unit[:, None], self._behind / self._unit
        most = gains.masked_fill(~self._real, -torch.inf).amax(1)
        gain, age, batch = (
            gains.take(self._shown),
            self._age.take(self._shown),
            self._shown // self._width,
        )
        x = [
            gain.asinh(),
            gain.sign(),
            (gain - behind[batch]).tanh(),
            (gain - most[batch]).tanh(),
            *((-age / span).exp() for span in (3, 15)),
            (self._side.take(self._shown) != self._best_side.take(self._shown)).float(),
        ]
        outlook = [
            (behind / 3).tanh(),
            (gains > 0).sum(1) / self._size,
            self._left / self._size / 2,
        ]
        graph |= {"x": torch.stack(x, -1), "outlook": torch.stack(outlook, 1), "batch": batch}
        return Observation(graph, extras={"cut": (self._best * self._scale).nan_to_num()})

    def _show_the_best(self) -> dict[str, Tensor]:
        """A node that has moved often gives way, so that a greedy policy cannot go in circles."""
        key = self._gain / self._unit[:, None] - _HEAT_COST * self._heat
        best = key.masked_fill(~self._real, -torch.inf).topk(min(_BEST, self._width)).indices
        numbers = best + self._width * torch.arange(self.num_envs, device=best.device)[:, None]
        self._shown = numbers[self._real.gather(1, best)]
        row = torch.full_like(self._degree, -1)
        row[self._shown] = torch.arange(len(self._shown), device=row.device)
        edges = self._edges_into(self._shown)
        edges = edges.masked_select(row.take(self._edges[0].take(edges)) >= 0)
        pulls = self._pulls(edges) / self._edge_unit[edges]
        age, heat = self._age.take(self._shown), self._heat.take(self._shown)
        past = torch.stack([(-age / 60).exp(), heat.log1p(), age.isinf().float()], 1)
        return {"edge_index": row.take(self._edges[:, edges]), "near_pull": pulls, "past": past}

    def act(self, action: Tensor) -> Outcome:
        node = self._shown[action]
        self._behind -= self._gain.take(node)
        self._side.view(-1)[node] *= -1
        edges = self._edges_into(node)
        self._gain.view(-1)[node] *= -1
        self._gain.view(-1).index_add_(0, self._edges[0, edges], 2 * self._pulls(edges))
        self._age += 1
        self._age.view(-1)[node] = 0
        self._heat *= 1 - 1 / _HEAT_SPAN
        self._heat.view(-1)[node] += 1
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
        if not weights.any():
            return 0
        return len(weights) // 12 + _BEST if self._view == "best" else 2 * len(weights)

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
            seconds: in place of ``samples``, search for this long.
            seed: seeds the starts.
            columns: a table's two end columns and perhaps its weight column, by their titles or
                by their numbers from 1. None takes them from the header.
        """
        graph = as_networkx(as_graph(instance, columns, read), weighted=True)
        fields = {field.name for own in trained_on(policy) for field in own.graph.fields}
        views = [view for view in ("static", "best") if _EDGE_FIELDS[view] in fields]
        form = {"view": views[0]} if views else {}
        return solve_with_task(
            cls, [max(len(graph), 3)], policy, graph, samples, seed, seconds, **form
        )


def _positive(labels: Iterable[Any], signs: Iterable[float]) -> list[Any]:
    """The labels whose sign is 1. ``signs`` may be padded."""
    return [label for label, sign in zip(labels, signs, strict=False) if sign > 0]
