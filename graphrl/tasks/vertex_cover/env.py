"""The dynamics of vertex cover."""

from __future__ import annotations

import time
from typing import Literal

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
from graphrl.tasks.sizes import Size, size_range
from graphrl.tasks.solution import Solution
from graphrl.tasks.vertex_cover import instances, reference


class VertexCover(BatchedGraphEnv):
    """Pick nodes until they touch every edge. The graph shows only what is still uncovered.

    A step earns the number of nodes that it frees from ever being picked, so an episode's
    return is its number of nodes less the size of its cover.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        family: Barabasi-Albert graphs, Erdos-Renyi graphs, or both.
        num_envs: the number of instances.
        device: where the env's tensors are.
    """

    def __init__(
        self,
        nodes: Size = (30, 50),
        family: Literal["ba", "er", "both"] = "both",
        *,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec = GraphSpec(nodes={"x": 1})
        super().__init__(
            spec, action=SelectNode(), num_envs=num_envs, extras={"cover": 1}, device=device
        )
        self._sizes = size_range(nodes, "nodes", 2)
        if family not in ("ba", "er", "both"):
            raise ValueError(f"family must be 'ba', 'er' or 'both', got {family!r}.")
        self._family = family
        self._given: np.ndarray | None = None
        # Node i of instance b is number b * width + i. Edges run both ways.
        self._width = self._sizes[1]
        self._edges = torch.zeros(2, 0, dtype=torch.int64, device=device)
        self._cover = torch.zeros(num_envs, self._width, dtype=torch.bool, device=device)

    def _draw(self, number: int) -> np.ndarray:
        nodes = int(self.rng.integers(*self._sizes, endpoint=True))
        return instances.generate(self.rng, nodes, self._family)

    def new_episodes(self, which: Tensor) -> None:
        new = []
        for number in which.nonzero()[:, 0].tolist():
            edges = self._draw(number) if self._given is None else self._given
            new += [edges + number * self._width, edges[::-1] + number * self._width]
        kept = self._edges[:, ~which[self._edges[0] // self._width]]
        every = torch.cat([kept, *(torch.from_numpy(part).to(kept.device) for part in new)], 1)
        self._edges = every[:, every[1].argsort(stable=True)]
        self._cover[which] = False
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

    def _node_positions(self) -> dict[str, np.ndarray]:
        if not self._cover[0].any():
            edges = self._edges[:, self._edges[0] < self._width].T.tolist()
            self._places = nx.spring_layout(nx.Graph(edges), seed=0)
        shown = self._shown[self._shown < self._width].tolist()
        return {"node": np.array([self._places[node] for node in shown])}

    def act(self, action: Tensor) -> Outcome:
        before = self._open.sum(1)
        self._cover.view(-1)[self._shown[action]] = True
        covered = self._cover.take(self._edges)
        self._edges = self._edges[:, ~(covered[0] | covered[1])]
        self._count_edges()
        after = self._open.sum(1)
        return Outcome(reward=before - after - 1, terminated=after == 0)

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
        """The nodes of a cover, beside the size that greedy with the leaf rule reaches.

        Args:
            policy: a policy for this env.
            instance: a NetworkX graph, or a graph file.
            samples: keep the best of this many sampled covers. None builds one, greedily.
            seed: seeds the sampling.
            columns: a table's two end columns, by their titles or by their numbers from 1. None
                takes them from the header.
        """
        graph = as_graph(instance, columns, instances.read)
        graph, started = nx.Graph(graph), time.perf_counter()
        cover = list(nx.nodes_with_selfloops(graph))  # only its own node covers a loop
        labels = list(graph)
        row = {label: place for place, label in enumerate(labels)}
        edges = [(row[u], row[v]) for u, v in nx.restricted_view(graph, cover, []).edges]

        def make_env(count: int) -> VertexCover:
            env = cls(len(labels), num_envs=count)
            env._given = np.array(edges).T
            return env

        if edges:
            ends = finished(make_env, policy, samples, seed, len(edges))
            picks = min((env._cover[i].nonzero()[:, 0].tolist() for env, i in ends), key=len)
            cover += [labels[pick] for pick in picks]
        seconds = time.perf_counter() - started
        baseline = reference.check(graph, reference.greedy(graph))
        return Solution(reference.check(graph, cover), cover, seconds, baseline)
