"""Max cut with many moves for each call of the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Categorical

from graphrl.envs.protocol import Observation, Outcome
from graphrl.ragged.segments import Segments, add_rows
from graphrl.specs.actions import PerNode
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.graph_files import Graph
from graphrl.tasks.max_cut import reference
from graphrl.tasks.max_cut.env import MaxCut
from graphrl.tasks.sizes import Size


class Reheated(NamedTuple):
    """A graph with the cut to start from, and the share of an episode's steps that are left."""

    graph: Graph
    side: set[Any]
    time_left: float


class ParallelMaxCut(MaxCut):
    """:class:`MaxCut`, where each step shows some random nodes and moves any number of them.

    The graph holds those nodes and the edges between them. A node is shown with the probability
    ``1 / sqrt(mean degree)``, and at most 1/2. If more moved at once, they would undo each other.

    ``x`` has a node's gain in three forms and its age in two. ``outlook`` has the time left in two
    forms, and how far the cut is below the best.

    A step earns what it adds to the current cut, with a weight that grows elevenfold over the
    episode. Against an entropy bonus, a policy so learns to anneal: to explore early and to settle
    late. It explores by sampling, so solve with ``samples`` or ``seconds``. The solution is the
    best cut seen.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> import networkx as nx
        >>> ParallelMaxCut.solve(ParallelMaxCut.baseline, nx.cycle_graph(6), samples=8).objective
        6
    """

    random_starts = False
    baseline = staticmethod(reference.all_that_gain)

    def __init__(
        self, nodes: Size = (30, 50), *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        super().__init__(nodes, num_envs=num_envs, device=device)

    @staticmethod
    def _declare(static: bool) -> tuple[GraphSpec, Any]:
        spec = GraphSpec(nodes={"x": 5}, edges={"pull": 1}, context={"outlook": 3})
        return spec, PerNode(Categorical(2))

    def new_episodes(self, which: Tensor, instances: Sequence[Any] | None = None) -> None:
        graphs = None
        if instances is not None:
            graphs = [own.graph if isinstance(own, Reheated) else own for own in instances]
        super().new_episodes(which, graphs)
        for number, own in zip(which.nonzero()[:, 0].tolist(), instances or (), strict=False):
            if isinstance(own, Reheated):
                self._go_on_from(number, own)
        self._links = Segments.from_segment_ids(self._edges[1], self._side.numel())
        degree = self._links.lengths.view_as(self._side).sum(1) / self._size
        self._share = degree.clamp(min=4).rsqrt()
        self._own_unit = self._sum(self._weights**2).sqrt().clamp(min=1e-30)
        offered = self._draw_nodes()
        if not which.all():  # the others keep the nodes that they show
            kept = self._offered.new_zeros(offered.shape)
            kept[:, : self._offered.shape[1]] = self._offered
            offered = offered.where(which[:, None], kept)
        self._offered: Tensor = offered

    def _go_on_from(self, number: int, given: Reheated) -> None:
        signs = [1.0 if label in given.side else -1.0 for label in self._labels[number]]
        self._side[number, : len(signs)] = torch.tensor(signs)
        self._best_side[number] = self._side[number]
        is_cut = self._side.take(self._edges).prod(0) < 0
        self._best[number] = self._sum(self._weights * is_cut)[number].sum() / 2
        self._left[number] = math.ceil(given.time_left * 2 * len(signs))

    def partial_instance(
        self, instance: Graph, solution: Any, rng: np.random.Generator
    ) -> Reheated:
        """The later part of an episode, from this cut."""
        return Reheated(instance, set(solution), rng.uniform(0.4, 0.7))

    def _draw_nodes(self) -> Tensor:
        luck = torch.from_numpy(self.rng.random(self._side.shape, "float32"))
        return self._real & (luck.to(self._side.device) < self._share[:, None])

    def observe(self) -> Observation:
        node = self._nodes = self._offered.view(-1).nonzero()[:, 0]
        batch, links = node // self._width, Segments(self._links.lengths[node])
        edge = links.rows(self._links.ptr[node])
        other, row = self._edges[0].take(edge), links.segment_ids
        pull = self._weights.take(edge) * self._side.take(other) * self._side.take(node).take(row)
        self._gain = links.sum(pull)
        inner = self._offered.take(other).nonzero()[:, 0]
        source = (self._offered.view(-1).cumsum(0) - 1).take(other[inner])
        self._inner, self._pull = torch.stack([source, row[inner]]), pull[inner]

        gain, age = self._gain / self._unit[batch], self._age.take(node) * self._share[batch]
        x = [gain.asinh(), (4 * gain).tanh(), (self._gain / self._own_unit.take(node)).asinh()]
        x += [(-age / span).exp() for span in (2, 10)]
        left = self._left / self._size / 2
        behind = self._behind / self._unit / self._size
        graph = {
            "x": torch.stack(x, 1),
            "edge_index": self._inner,
            "pull": self._pull / self._unit[batch[row[inner]]],
            "outlook": torch.stack([left, (-10 * left).exp(), (10 * behind).tanh()], 1),
            "batch": batch,
        }
        return Observation(graph, extras={"cut": (self._best * self._scale).nan_to_num()})

    def act(self, action: Tensor) -> Outcome:
        moves, (source, target) = action.view(-1) == 1, self._inner
        # An edge whose ends both move stays as it is, though each end counts it in its gain.
        counted_in_vain = add_rows(self._pull * moves[source], target, len(moves))
        change = add_rows(
            (self._gain - counted_in_vain) * moves, self._nodes // self._width, self.num_envs
        )
        weight = 1 / (self._left / self._size / 2 + 0.1)
        outcome = self._flip(self._nodes[moves], change)
        self._offered = self._draw_nodes()
        return replace(outcome, reward=weight * change / self._unit)
