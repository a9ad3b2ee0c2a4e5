"""Neighbourhood sums that never build an ``[edges, width]`` tensor."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class _Sorted(NamedTuple):
    """The edges grouped by one end: ``others[starts[i]:starts[i + 1]]`` neighbour node ``i``."""

    others: Tensor
    starts: Tensor


class Adjacency:
    """The edges of one type, sorted at most once in each direction for all layers."""

    def __init__(self, edge_index: Tensor, sources: int, targets: int) -> None:
        self.edge_index = edge_index
        self.size = (sources, targets)

    @cached_property
    def in_degree(self) -> Tensor:
        return torch.bincount(self.edge_index[1], minlength=self.size[1])

    @cached_property
    def out_degree(self) -> Tensor:
        return torch.bincount(self.edge_index[0], minlength=self.size[0])

    @cached_property
    def by_target(self) -> _Sorted:
        return _sort(self.edge_index[1], self.edge_index[0], self.in_degree)

    @cached_property
    def by_source(self) -> _Sorted:
        return _sort(self.edge_index[0], self.edge_index[1], self.out_degree)

    @cached_property
    def mean_weight(self) -> Tensor:
        return self.in_degree.clamp(min=1).reciprocal().unsqueeze(-1)

    def sum(self, x: Tensor) -> Tensor:
        """For each target, the sum of ``x`` over the sources of its edges."""
        return _NeighbourSum.apply(x, self)

    def sum_messages(self, x: Tensor, edges: Tensor | None) -> Tensor:
        """As :meth:`sum`, but with edge embeddings each message is ``relu(x + edge)``."""
        if edges is None:
            return self.sum(x)
        messages = x.index_select(0, self.edge_index[0]).add_(edges).relu_()
        return x.new_zeros(self.size[1], x.shape[1]).index_add_(0, self.edge_index[1], messages)


def _sort(ends: Tensor, others: Tensor, degree: Tensor) -> _Sorted:
    if (ends.diff() < 0).any():
        if ends.is_cpu and len(degree) <= 2**16:  # narrow keys sort in fewer passes
            order = torch.from_numpy(ends.numpy().astype("uint16").argsort(kind="stable"))
        else:
            order = ends.int().argsort(stable=True)
        others = others.take(order)
    return _Sorted(others, degree.cumsum(0) - degree)


def _bag(x: Tensor, edges: _Sorted) -> Tensor:
    if not edges.others.numel():
        return x.new_zeros(edges.starts.shape[0], x.shape[1])
    return embedding_bag(edges.others, x.detach().contiguous(), edges.starts, mode="sum")


class _NeighbourSum(torch.autograd.Function):
    """The gradient of a neighbourhood sum is the same sum along reversed edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, adjacency: Adjacency) -> Tensor:
        ctx.adjacency = adjacency
        return _bag(x, adjacency.by_target)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _bag(grad, ctx.adjacency.by_source), None
