"""Neighbourhood sums that never build an ``[edges, width]`` tensor."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from graphrl.policy.gnn import loops
from graphrl.policy.gnn.fused import array, fits_loops, is_transformed, run_loop
from graphrl.ragged.kernels import count_each, stable_argsort
from graphrl.ragged.segments import add_rows


class _Sorted(NamedTuple):
    """The edges grouped by one end: ``others[starts[i]:starts[i + 1]]`` neighbour node ``i``."""

    others: Tensor
    starts: Tensor


class Adjacency:
    """The edges of one type, sorted at most once in each direction for all layers."""

    def __init__(self, edge_index: Tensor, sources: int, targets: int) -> None:
        # The backward pass reads them again, and the caller may have reused their memory by then.
        self.edge_index = edge_index.clone() if torch.is_grad_enabled() else edge_index
        self.size = (sources, targets)
        self._shares: Tensor | None = None

    @cached_property
    def checked(self) -> np.ndarray:
        """The edges for the compiled loops, which would follow a wrong index into any memory."""
        edges = array(self.edge_index.long())
        highest = edges.view(np.uint64).max(1).tolist() if edges.size else (-1, -1)
        if highest[0] >= self.size[0] or highest[1] >= self.size[1]:
            raise IndexError(f"edge_index points outside its {self.size} sources and targets.")
        return edges

    @cached_property
    def in_degree(self) -> Tensor:
        return count_each(self.edge_index[1], self.size[1])

    @cached_property
    def by_target(self) -> _Sorted:
        return _sort(self.edge_index[1], self.edge_index[0], self.in_degree)

    @cached_property
    def by_source(self) -> _Sorted:
        out_degree = count_each(self.edge_index[0], self.size[0])
        return _sort(self.edge_index[0], self.edge_index[1], out_degree)

    def sum(self, x: Tensor) -> Tensor:
        """For each target, the sum of ``x`` over the sources of its edges."""
        if is_transformed():
            return self.collect(self.send(x))
        return _NeighbourSum.apply(x, self, False)

    def send(self, x: Tensor) -> Tensor:
        """For each edge, the row of its source."""
        return x.index_select(0, self.edge_index[0])

    def collect(self, messages: Tensor) -> Tensor:
        """For each target, the sum of the messages on its edges."""
        return add_rows(messages, self.edge_index[1], self.size[1])

    def to_mean(self, sums: Tensor) -> Tensor:
        """Divide each target's sum by its in-degree, in place."""
        if self._shares is None or self._shares.dtype != sums.dtype:
            self._shares = self.in_degree.clamp(min=1).to(sums.dtype).reciprocal_().unsqueeze(-1)
        return sums.mul_(self._shares)


def _sort(ends: Tensor, others: Tensor, degree: Tensor) -> _Sorted:
    return _Sorted(others.take(stable_argsort(ends, len(degree))), degree.cumsum(0) - degree)


def _bag(x: Tensor, edges: _Sorted) -> Tensor:
    if not edges.others.numel():
        return x.new_zeros(edges.starts.shape[0], x.shape[1])
    return embedding_bag(edges.others, x.contiguous(), edges.starts, mode="sum")


class _NeighbourSum(torch.autograd.Function):
    """The gradient of a neighbourhood sum is the same sum along reversed edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, adjacency: Adjacency, reverse: bool) -> Tensor:
        ctx.adjacency, ctx.reverse = adjacency, reverse
        if not fits_loops(x):
            return _bag(x, adjacency.by_source if reverse else adjacency.by_target)
        sources, targets = adjacency.checked[::-1] if reverse else adjacency.checked
        out = x.new_zeros(adjacency.size[0 if reverse else 1], x.shape[1])
        work = len(sources) * x.shape[1]
        run_loop(loops.sum_neighbours, len(out), work, sources, targets, array(x), array(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _NeighbourSum.apply(grad, ctx.adjacency, not ctx.reverse), None, None
