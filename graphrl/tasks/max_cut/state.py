"""The current and the best cut of each graph in a batch."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from graphrl.tasks.max_cut.instances import Instance, on_positive_side
from graphrl.tasks.padded_edges import PaddedEdges

STEPS_PER_NODE = 2


class Cuts:
    """Weights and cuts are in units of each graph's heaviest edge.

    Attributes:
        side: ``[graphs, width]``: 1 or -1 for a node, and 0 for padding. So is ``best_side``.
        age: the same shape: the steps since a node moved.
        behind: how far a cut is below the best. This is small, so float32 holds it more exactly
            than it would hold the cut.
        unit: the size of a typical node's gain in each graph.
    """

    def __init__(self, count: int, width: int, device: torch.device | str | None) -> None:
        self.edges, self.weights = PaddedEdges(width, device), torch.zeros(0, device=device)
        self.side, self.best_side, self.age = torch.zeros(3, count, width, device=device)
        self.behind, self.best, self.steps_left = torch.zeros(3, count, device=device)
        self.node_count, self.unit, self._scale = torch.zeros(3, count, device=device)
        self.is_node = self.side != 0
        self._labels: dict[int, Sequence[Hashable]] = {}

    def load(self, which: Tensor, starts: Sequence[tuple[Instance, np.ndarray]]) -> None:
        """Put in a graph, with the side of each node, for each true entry of ``which``."""
        if more := self.edges.make_room(max((len(side) for _, side in starts), default=0)):
            self.side, self.best_side, self.age = (
                pad(table, (0, more)) for table in (self.side, self.best_side, self.age)
            )
        self.side[which] = 0
        weights = [self.weights]
        for number, (instance, start) in zip(which.nonzero()[:, 0].tolist(), starts, strict=True):
            arrays = instance.weights.astype(np.float32), start, start[instance.edges].prod(0) < 0
            weight, side, is_cut = (torch.from_numpy(a).to(self.side.device) for a in arrays)
            self._labels[number] = instance.labels
            self._scale[number] = min(instance.scale, torch.finfo(torch.float32).max)
            self.side[number, : len(side)], self.best[number] = side, weight[is_cut].sum()
            self.steps_left[number] = STEPS_PER_NODE * len(side)
            weights += [weight, weight]
        places = self.edges.replace(which, [instance.edges for instance, _ in starts])
        self.weights = torch.cat(weights)[places]
        self.behind[which] = 0
        self.best_side[which], self.age[which] = self.side[which], torch.inf
        self.is_node = self.side != 0
        self.node_count = self.is_node.sum(1)
        squares = self.sum_at_nodes(self.weights**2).sum(1)
        self.unit = (squares / self.node_count).sqrt().clamp(min=1e-30)

    def go_on_from(self, number: int, side: Collection[Hashable], time_left: float) -> None:
        """Give a graph that was just loaded another cut, and only a share of its steps."""
        signs = [1.0 if label in side else -1.0 for label in self._labels[number]]
        self.side[number, : len(signs)] = torch.tensor(signs)
        self.best_side[number] = self.side[number]
        is_cut = self.side.take(self.edges.index).prod(0) < 0
        self.best[number] = self.sum_at_nodes(self.weights * is_cut)[number].sum() / 2
        self.steps_left[number] = math.ceil(time_left * STEPS_PER_NODE * len(signs))

    def move(self, nodes: Tensor, change: Tensor) -> Tensor:
        """Move nodes, which adds ``change`` to each cut. Returns what each best cut gains."""
        self.behind -= change
        self.side.view(-1)[nodes] *= -1
        self.age += 1
        self.age.view(-1)[nodes] = 0
        self.steps_left -= 1
        gained = (-self.behind).clamp(min=0)
        self.behind += gained
        self.best += gained
        self.best_side = self.side.where(gained[:, None] > 0, self.best_side)
        return gained

    def sum_at_nodes(self, per_edge: Tensor) -> Tensor:
        total = per_edge.new_zeros(self.side.numel()).index_add_(0, self.edges.index[1], per_edge)
        return total.view_as(self.side)

    def time_left(self) -> Tensor:
        """The share of each episode's steps that is left."""
        return self.steps_left / self.node_count / STEPS_PER_NODE

    def best_weight(self) -> Tensor:
        """The best cuts in the instances' own units."""
        return (self.best * self._scale).nan_to_num()

    def best_nodes(self, number: int) -> list[Hashable]:
        """The labels on one side of a graph's best cut."""
        return on_positive_side(self._labels[number], self.best_side[number].tolist())
