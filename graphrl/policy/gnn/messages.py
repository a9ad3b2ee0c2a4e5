"""Messages with edge features, and attention, without an ``[edges, width]`` tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.utils import softmax

from graphrl.policy.columns import Columns, Lookup
from graphrl.policy.gnn import loops
from graphrl.policy.gnn.adjacency import Adjacency
from graphrl.policy.gnn.fused import Fused, array, run_loop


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
        self.width = 0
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


def sum_messages(
    adjacency: Adjacency, x: Tensor, terms: EdgeTerms, mask: Tensor | None, gelu: bool = False
) -> Tensor:
    """For each target, the sum over its edges of ``mask * relu(x[source] + terms)``."""
    operation, inputs = _MessageSum(adjacency, terms, mask, gelu), (x, terms.values, terms.table)
    return operation(*inputs) if mask is None else operation.plain(*inputs)


def attend(
    adjacency: Adjacency,
    x: Tensor,
    queries: Tensor,
    terms: EdgeTerms,
    scorer: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """For each target and head, GATv2's weighted mean of ``mask * x[source]``.

    The weights are the softmax of ``scorer . leaky_relu(x[source] + queries[target] + terms)``,
    where ``scorer`` is ``[heads, width / heads]``.
    """
    operation = _Attention(adjacency, terms, mask)
    inputs = x, terms.values, terms.table, queries, scorer
    return operation(*inputs) if mask is None else operation.plain(*inputs)


class _OverEdges(Fused):
    def __init__(self, adjacency: Adjacency, terms: EdgeTerms, mask: Tensor | None) -> None:
        self.adjacency, self.codes, self.mask = adjacency, terms.codes, mask

    def _collect(self, messages: Tensor) -> Tensor:
        return self.adjacency.collect(messages if self.mask is None else messages * self.mask)

    def _terms(self, values: Tensor, table: Tensor) -> tuple[np.ndarray, ...]:
        codes, edges = array(self.codes), self.adjacency.edge_index.shape[1]
        fits = values.shape[0] == len(codes) == edges and values.shape[1] <= table.shape[0]
        if not fits or (codes.size and codes.view(np.uint64).max() >= table.shape[0]):
            raise ValueError("The graph's edge fields do not fit the spec of the encoder.")
        return array(values), codes, array(table)


def _room_for_gradients(x: Tensor, values: Tensor, table: Tensor) -> list[Tensor]:
    rows = len(values) if values.requires_grad else 0
    return [x.new_zeros(shape) for shape in (x.shape, (rows, values.shape[1]), table.shape)]


class _MessageSum(_OverEdges):
    def __init__(
        self, adjacency: Adjacency, terms: EdgeTerms, mask: Tensor | None, gelu: bool
    ) -> None:
        super().__init__(adjacency, terms, mask)
        self.gelu = gelu

    def plain(self, x: Tensor, values: Tensor, table: Tensor) -> Tensor:
        inputs = self.adjacency.send(x) + EdgeTerms(values, self.codes, table).per_edge()
        return self._collect(functional.gelu(inputs) if self.gelu else inputs.relu_())

    def forward(self, x: Tensor, values: Tensor, table: Tensor) -> Tensor:
        edges, out = self.adjacency.checked, x.new_zeros(self.adjacency.size[1], x.shape[1])
        inputs = edges, array(x), self._terms(values, table), self.gelu
        run_loop(
            loops.sum_messages, out.shape[0], values.shape[0] * x.shape[1], *inputs, array(out)
        )
        return out

    def backward(
        self, grad: Tensor, x: Tensor, values: Tensor, table: Tensor
    ) -> list[Tensor | None]:
        d_x, d_values, d_table = _room_for_gradients(x, values, table)
        inputs = self.adjacency.checked, array(x), self._terms(values, table), self.gelu
        arrays = *inputs, array(grad), array(d_x), array(d_values)
        work = values.shape[0] * x.shape[1]
        run_loop(loops.sum_messages_backward, len(x), work, *arrays, sums=[d_table])
        return [d_x, d_values if values.requires_grad else None, d_table]


class _Attention(_OverEdges):
    def plain(
        self, x: Tensor, values: Tensor, table: Tensor, queries: Tensor, scorer: Tensor
    ) -> Tensor:
        sent, targets = self.adjacency.send(x), self.adjacency.edge_index[1]
        inputs = sent + queries.index_select(0, targets)
        inputs = inputs + EdgeTerms(values, self.codes, table).per_edge()
        by_head = functional.leaky_relu(inputs, loops.LEAK).unflatten(1, scorer.shape)
        shares = softmax((by_head * scorer).sum(-1), targets, num_nodes=queries.shape[0])
        return self._collect((sent.unflatten(1, scorer.shape) * shares.unsqueeze(-1)).flatten(1))

    def _arrays(
        self, x: Tensor, values: Tensor, table: Tensor, queries: Tensor, scorer: Tensor
    ) -> tuple[object, ...]:
        terms, edges = self._terms(values, table), self.adjacency.checked
        return edges, array(x), array(queries), terms, array(scorer).ravel(), *self._results

    def forward(self, *inputs: Tensor) -> Tensor:
        x, values, _, queries, scorer = inputs
        shares, out = x.new_empty(len(values), len(scorer)), x.new_zeros(queries.shape)
        self._results = array(shares), array(out)
        run_loop(loops.attend, out.shape[0], values.shape[0] * x.shape[1], *self._arrays(*inputs))
        return out

    def backward(self, grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
        x, values, table, queries, scorer = inputs
        d_x, d_values, d_table = _room_for_gradients(x, values, table)
        d_queries, d_scorer = x.new_zeros(queries.shape), x.new_zeros(scorer.numel())
        arrays = *self._arrays(*inputs), array(grad), array(d_x), array(d_values)
        work, sums = values.shape[0] * x.shape[1], [d_table, d_queries, d_scorer]
        run_loop(loops.attend_backward, len(x), work, *arrays, sums=sums)
        d_values_if_needed = d_values if values.requires_grad else None
        return [d_x, d_values_if_needed, d_table, d_queries, d_scorer.view_as(scorer)]
