"""Sums and attention over the edges, without an ``[edges, width]`` tensor.

Float32 on the CPU goes through the compiled ``loops``, and everything else through plain torch.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.utils import softmax

from graphrl.policy.fields import Columns, Lookup, as_tensor
from graphrl.policy.gnn import loops
from graphrl.policy.gnn.loops import to_array
from graphrl.policy.probing import is_transformed
from graphrl.ragged.kernels import count_each, stable_argsort
from graphrl.ragged.segments import Segments, add_rows

_WORK_PER_THREAD = 2**20  # edges times width; less does not pay for starting a thread
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as under is_grads_batched


def _fits_loops(*tensors: Tensor) -> bool:
    if is_transformed() or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in tensors:
        if tensor.dtype != torch.float32 or not tensor.is_cpu or _is_batched(tensor):
            return False
    return True


class Adjacency:
    """The edges of one type, for all layers of a pass.

    Attributes:
        by_graph: how the targets split into graphs, for a user's layer that asks.
    """

    def __init__(
        self, edge_index: Tensor, sources: int, targets: int, by_graph: Segments | None = None
    ) -> None:
        # The backward pass reads them again, and the caller may have reused their memory by then.
        self.edge_index = edge_index.clone() if torch.is_grad_enabled() else edge_index
        self.size, self.by_graph = (sources, targets), by_graph
        self._shares: Tensor | None = None
        self._bags: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def checked(self) -> np.ndarray:
        """The edges for the compiled loops, which would follow a wrong index into any memory."""
        edges = to_array(self.edge_index.long())
        highest = edges.view(np.uint64).max(1).tolist() if edges.size else (-1, -1)
        if highest[0] >= self.size[0] or highest[1] >= self.size[1]:
            raise IndexError(f"edge_index points outside its {self.size} sources and targets.")
        return edges

    @cached_property
    def in_degree(self) -> Tensor:
        return count_each(self.edge_index[1], self.size[1])

    def sum(self, x: Tensor) -> Tensor:
        """For each target, the sum of ``x`` over the sources of its edges."""
        if is_transformed():
            return self.collect(self.send(x))
        return _NeighbourSum.apply(x, self, 1) if torch.is_grad_enabled() else self.sum_into(1, x)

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

    def sum_into(self, end: int, x: Tensor) -> Tensor:
        """:meth:`sum` without gradients: into the targets for ``end`` 1, and the sources for 0."""
        if _fits_loops(x):
            edges, out = self.checked, x.new_zeros(self.size[end], x.shape[1])
            arrays = edges[1 - end], edges[end], to_array(x), to_array(out)
            self.run(loops.sum_neighbours, out, *arrays)
            return out
        if not self.edge_index.numel():
            return x.new_zeros(self.size[end], x.shape[1])
        if end not in self._bags:
            others, ends = self.edge_index[1 - end], self.edge_index[end]
            degree = self.in_degree if end else count_each(ends, self.size[0])
            order = stable_argsort(ends, self.size[end])
            self._bags[end] = others.take(order), degree.cumsum(0) - degree
        others, starts = self._bags[end]
        return functional.embedding_bag(others, x.contiguous(), starts, mode="sum")

    def run(
        self, loop: Callable[..., None], out: Tensor, *arrays: object, sums: Sequence[Tensor] = ()
    ) -> None:
        """Call ``loop(first, last, *arrays, *sums)``, with a share of ``out`` for each thread."""
        nodes, work = out.shape[0], self.edge_index.shape[1] * out.shape[1]
        threads = min(torch.get_num_threads(), work // _WORK_PER_THREAD)
        if threads < 2:
            loop(0, nodes, *arrays, *map(to_array, sums))
            return
        by_thread = [sums, *(list(map(torch.zeros_like, sums)) for _ in range(threads - 1))]
        errors: list[Exception] = []

        def run_share(share: int) -> None:
            first, last = nodes * share // threads, nodes * (share + 1) // threads
            try:
                loop(first, last, *arrays, *map(to_array, by_thread[share]))
            except Exception as error:
                errors.append(error)

        # Numba's own threads would end a forked process, and do not follow torch's setting. An
        # executor takes no work once the main thread has returned.
        others = [Thread(target=run_share, args=(share,)) for share in range(1, threads)]
        for thread in others:
            thread.start()
        run_share(0)
        for thread in others:
            thread.join()
        if errors:
            raise errors[0]
        for total, *more in zip(*by_thread, strict=True):
            for partial_sum in more:
                total += partial_sum


class _NeighbourSum(torch.autograd.Function):
    """The gradient of a neighbourhood sum is the same sum along reversed edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, adjacency: Adjacency, end: int) -> Tensor:
        ctx.adjacency, ctx.end = adjacency, end
        return adjacency.sum_into(end, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _NeighbourSum.apply(grad, ctx.adjacency, 1 - ctx.end), None, None


class EdgeTerms(NamedTuple):
    """For each edge, a weighted sum of the rows of a table.

    Attributes:
        values: ``[edges, k]`` weights of the first ``k`` rows.
        codes: ``[edges, any]`` numbers of further rows to add.
        table: ``[rows, width]``.
    """

    values: Tensor
    codes: Tensor
    table: Tensor

    def per_edge(self) -> Tensor:
        """The ``[edges, width]`` sums."""
        total = self.values @ self.table[: self.values.shape[1]]
        for codes in self.codes.unbind(1):
            total = total + self.table.index_select(0, codes)
        return total

    def plus_rows(self, table: Tensor, rows: Tensor) -> EdgeTerms:
        """Also add one row of ``table`` for each edge, or nothing for -1."""
        joined = torch.cat([self.table, table.new_zeros(1, table.shape[1]), table])
        codes = torch.cat([self.codes, rows.unsqueeze(1) + self.table.shape[0] + 1], 1)
        return EdgeTerms(self.values, codes, joined)


class EdgeColumns:
    """The fields of one edge type side by side, as the inputs of linear layers."""

    def __init__(self, parts: Sequence[Columns], count: int, like: Tensor) -> None:
        values, codes = [like.new_zeros(count, 0)], [like.new_zeros(count, 0, dtype=torch.int64)]
        self._spans: list[slice] = []  # the columns of the values
        self._parts, self.width = parts, 0
        for part in parts:
            if isinstance(part, Lookup):
                assert part.codes is not None
                codes.append(part.codes + self.width)
                self.width += part.width
            else:
                values.append(part)
                self._spans.append(slice(self.width, self.width + part.shape[1]))
                self.width += part.shape[1]
        self.values = values[-1] if len(values) <= 2 else torch.cat(values, 1)
        self.codes = codes[0] if len(codes) == 1 else torch.cat(codes, 1) + self.values.shape[1]

    @cached_property
    def in_full(self) -> Tensor:
        """``[edges, width]``, for a user's layer."""
        return torch.cat([as_tensor(part, self.values) for part in self._parts], 1)

    def terms(self, weight: Tensor) -> EdgeTerms:
        """Their product with a ``[width, columns]`` weight."""
        if weight.shape[1] != self.width:
            raise ValueError(
                f"Expected {weight.shape[1]} columns of edge fields, got {self.width}."
            )
        table = weight.T
        if self.codes.shape[1]:
            table = torch.cat([*(table[span] for span in self._spans), table])
        return EdgeTerms(self.values, self.codes, table)


@dataclass(eq=False)
class _Fused(abc.ABC):
    """One call of a function over the edges, with loops for its value and first derivatives.

    Its inputs are ``x``, the values and the table of ``terms``, and any that a subclass adds.
    """

    adjacency: Adjacency
    terms: EdgeTerms
    mask: Tensor | None

    @abc.abstractmethod
    def plain(self, *inputs: Tensor) -> Tensor:
        """The same function in torch's own operations."""

    @abc.abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor:
        pass

    @abc.abstractmethod
    def backward(self, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
        pass

    def __call__(self, x: Tensor, *others: Tensor) -> Tensor:
        inputs = x, self.terms.values, self.terms.table, *others
        if self.mask is not None or not _fits_loops(*inputs):
            return self.plain(*inputs)
        if not torch.is_grad_enabled():
            return self.forward(*inputs)
        return _Differentiable.apply(self, *inputs)

    def _collect(self, messages: Tensor) -> Tensor:
        return self.adjacency.collect(messages if self.mask is None else messages * self.mask)

    def _checked_terms(self) -> tuple[np.ndarray, ...]:
        values, codes, table = arrays = tuple(map(to_array, self.terms))
        edges = self.adjacency.edge_index.shape[1]
        fits = len(values) == len(codes) == edges and values.shape[1] <= len(table)
        if not fits or (codes.size and codes.view(np.uint64).max() >= len(table)):
            raise ValueError("The graph's edge fields do not fit the spec of the encoder.")
        return arrays


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: _Fused, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        return operation.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        goes_higher = torch.is_grad_enabled()
        if _fits_loops(grad) and not goes_higher:
            return None, *ctx.operation.backward(grad, *ctx.saved_tensors)
        with torch.enable_grad():
            # Through views, or the gradient of one input would count its part in another.
            inputs = [saved.view_as(saved) for saved in ctx.saved_tensors]
            out = ctx.operation.plain(*inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=goes_higher))
        return None, *(next(grads) if tensor.requires_grad else None for tensor in inputs)


def _room_for_gradients(x: Tensor, values: Tensor, *others: Tensor) -> list[Tensor]:
    """That of ``values`` has no rows if it is not needed."""
    d_values = values.new_zeros(len(values) if values.requires_grad else 0, values.shape[1])
    return [x.new_zeros(x.shape), d_values, *(x.new_zeros(other.shape) for other in others)]


@dataclass(eq=False)
class MessageSum(_Fused):
    """For each target, the sum over its edges of ``mask * relu(x[source] + terms)``."""

    gelu: bool = False

    def plain(self, *inputs: Tensor) -> Tensor:
        x, values, table = inputs
        messages = self.adjacency.send(x) + EdgeTerms(values, self.terms.codes, table).per_edge()
        return self._collect(functional.gelu(messages) if self.gelu else messages.relu_())

    def _arrays(self, x: Tensor) -> tuple[object, ...]:
        return self.adjacency.checked, to_array(x), self._checked_terms(), self.gelu

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        out = x.new_zeros(self.adjacency.size[1], x.shape[1])
        self.adjacency.run(loops.sum_messages, out, *self._arrays(x), to_array(out))
        return out

    def backward(self, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
        d_x, d_values, d_table = _room_for_gradients(*inputs)
        arrays = *self._arrays(inputs[0]), *map(to_array, (grad, d_x, d_values))
        self.adjacency.run(loops.sum_messages_backward, d_x, *arrays, sums=[d_table])
        return [d_x, d_values, d_table]


@dataclass(eq=False)
class Attention(_Fused):
    """From ``(x, queries, scorer)`` to GATv2's weighted mean of ``mask * x[source]``.

    The weights are the softmax of ``scorer . leaky_relu(x[source] + queries[target] + terms)``,
    where ``scorer`` is ``[heads, width / heads]``.
    """

    _shares_and_out: tuple[np.ndarray, ...] = ()

    def plain(self, *inputs: Tensor) -> Tensor:
        x, values, table, queries, scorer = inputs
        sent, targets = self.adjacency.send(x), self.adjacency.edge_index[1]
        keys = sent + queries.index_select(0, targets)
        keys = keys + EdgeTerms(values, self.terms.codes, table).per_edge()
        by_head = functional.leaky_relu(keys, loops.LEAK).unflatten(1, scorer.shape)
        shares = softmax((by_head * scorer).sum(-1), targets, num_nodes=queries.shape[0])
        return self._collect((sent.unflatten(1, scorer.shape) * shares.unsqueeze(-1)).flatten(1))

    def _arrays(self, x: Tensor, queries: Tensor, scorer: Tensor) -> tuple[object, ...]:
        terms, edges = self._checked_terms(), self.adjacency.checked
        inputs = edges, to_array(x), to_array(queries), terms, to_array(scorer).ravel()
        return *inputs, *self._shares_and_out

    def forward(self, *inputs: Tensor) -> Tensor:
        x, values, _, queries, scorer = inputs
        shares, out = x.new_empty(len(values), len(scorer)), x.new_zeros(queries.shape)
        self._shares_and_out = to_array(shares), to_array(out)
        self.adjacency.run(loops.attend, out, *self._arrays(x, queries, scorer))
        return out

    def backward(self, grad: Tensor, *inputs: Tensor) -> list[Tensor]:
        x, _, _, queries, scorer = inputs
        d_x, d_values, d_table, d_queries, d_scorer = grads = _room_for_gradients(*inputs)
        arrays = *self._arrays(x, queries, scorer), *map(to_array, (grad, d_x, d_values))
        sums = [d_table, d_queries, d_scorer.view(-1)]
        self.adjacency.run(loops.attend_backward, d_x, *arrays, sums=sums)
        return grads
