"""The dynamics of max cut."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.protocol import Observation, Outcome
from graphrl.inference.play import Policy
from graphrl.inference.solving import finished
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import as_graph
from graphrl.tasks.max_cut import instances, reference
from graphrl.tasks.sizes import Size, size_range
from graphrl.tasks.solution import Solution

Instance = tuple[np.ndarray, np.ndarray, np.ndarray]


class MaxCut(BatchedGraphEnv):
    """From a random cut, move one node a step to the other side, for two steps per node.

    A step earns what it adds to the best cut seen, in units of a typical node's gain.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        num_envs: the number of instances.
        device: where the env's tensors are.
    """

    def __init__(
        self, nodes: Size = (30, 50), *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        spec = GraphSpec(nodes={"x": 7}, edges={"pull": 1}, context={"outlook": 3})
        super().__init__(
            spec, action=SelectNode(), num_envs=num_envs, extras={"cut": 1}, device=device
        )
        self._sizes = size_range(nodes, "nodes", 3)
        self._given: Iterator[Instance] | None = None
        # Node i of instance b is number b * width + i. A side is 1 or -1, and 0 past the end.
        self._width = self._sizes[1]
        self._side, self._best_side, self._age = torch.zeros(
            3, num_envs, self._width, device=device
        )
        # The way back to the best cut is small, so float32 holds it more exactly than a whole cut.
        self._behind, self._best = torch.zeros(2, num_envs, device=device)
        self._left = torch.zeros(num_envs, device=device)
        self._edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
        self._weights = torch.zeros(0, device=device)

    def _draw(self) -> Instance:
        nodes = int(self.rng.integers(*self._sizes, endpoint=True))
        return *instances.generate(self.rng, nodes), self.rng.choice([-1, 1], nodes)

    def new_episodes(self, which: Tensor) -> None:
        kept = ~which[self._edges[0] // self._width]
        edges, weights = [self._edges[:, kept]], [self._weights[kept]]
        self._side[which] = 0
        for number in which.nonzero()[:, 0].tolist():
            drawn = next(self._given) if self._given else self._draw()
            ends, weight, side = (torch.from_numpy(array) for array in drawn)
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
        ends = self._side.take(self._edges)
        pull = self._weights * ends[0] * ends[1]
        self._gain = self._sum(pull)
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
            "pull": pull / self._edge_unit,
            "outlook": torch.stack(outlook, 1),
            "batch": self._shown // self._width,
        }
        return Observation(graph, extras={"cut": self._best})

    def act(self, action: Tensor) -> Outcome:
        node = self._shown[action]
        self._behind -= self._gain.take(node)
        self._side.view(-1)[node] *= -1
        self._age += 1
        self._age.view(-1)[node] = 0
        self._left -= 1
        gained = (-self._behind).clamp(min=0)
        self._behind += gained
        self._best += gained
        self._best_side = self._side.where(gained[:, None] > 0, self._best_side)
        return Outcome(reward=gained / self._unit, terminated=self._left <= 0)

    @classmethod
    def solve(
        cls,
        policy: Policy,
        instance: nx.Graph | StrPath,
        *,
        samples: int | None = None,
        seed: int = 0,
        columns: tuple[str | int, ...] | None = None,
    ) -> Solution:
        """The nodes of one side, beside the cut of greedy local search from the same starts.

        Args:
            policy: a policy for this env.
            instance: a NetworkX graph, where an edge without ``weight`` weighs 1, or a graph file.
            samples: keep the best of this many random starts. None is one start.
            seed: seeds the starts.
            columns: a table's two end columns and perhaps its weight column, by their titles or
                by their numbers from 1. None takes them from the header.
        """
        graph = as_graph(instance, columns, instances.read)
        if graph.is_directed() or graph.is_multigraph():
            raise ValueError("Max cut needs a plain nx.Graph. Add up parallel edges first.")
        labels, started = list(graph), time.perf_counter()
        row = {label: place for place, label in enumerate(labels)}
        table = np.array(
            [(row[u], row[v], w) for u, v, w in graph.edges(data="weight", default=1) if u != v],
            float,
        )
        if not np.isfinite(table).all():
            raise ValueError("Edge weights must be finite numbers.")
        starts = np.random.default_rng(seed).choice([-1, 1], (max(samples or 1, 1), len(labels)))

        def make_env(count: int) -> MaxCut:
            env = cls(max(len(labels), 3), num_envs=count)
            edges, weights = table[:, :2].T.astype(np.int64), table[:, 2] / abs(table[:, 2]).max()
            env._given = ((edges, weights, start) for start in itertools.cycle(starts))
            return env

        def named(signs: list[float]) -> list[object]:
            return [label for label, sign in zip(labels, signs, strict=False) if sign > 0]

        side: list[object] = []
        if len(table) and table[:, 2].any():
            ends = finished(make_env, policy, samples, seed, 2 * len(table), greedy=True)
            side = named(max((float(e._best[i]), e._best_side[i].tolist()) for e, i in ends)[1])
        seconds = time.perf_counter() - started
        searched = (reference.local_search(graph, named(start)) for start in starts)
        baseline = max(reference.check(graph, found) for found in searched)
        return Solution(reference.check(graph, side), side, seconds, baseline)
