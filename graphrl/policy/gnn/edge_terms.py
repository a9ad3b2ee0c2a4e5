"""What edge features add to each message, in a form that needs no ``[edges, width]`` tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphrl.policy.features import Columns, Lookup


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
