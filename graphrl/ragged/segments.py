"""Consecutive runs of rows, and reductions over them."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from graphrl.ragged import kernels


def add_rows(values: Tensor, index: Tensor, count: int) -> Tensor:
    """``count`` sums: row ``i`` of ``values`` goes to sum ``index[i]``."""
    if values.dtype in (torch.bfloat16, torch.float16):  # in bfloat16, 256 + 1 is 256
        return add_rows(values.float(), index, count).to(values.dtype)
    sums = values.new_zeros(count, *values.shape[1:])
    if torch.compiler.is_exporting():  # ONNX Runtime's threads lose terms of an index_add_
        index = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        return sums.scatter_add_(0, index, values)
    return sums.index_add_(0, index, values)


class Segments:
    """A split of ``total`` rows into consecutive runs of the given lengths.

    Give ``total`` where it is known, as a GPU must else be waited for.
    """

    def __init__(self, lengths: Tensor, total: int | None = None) -> None:
        self.lengths = lengths
        self.count = lengths.shape[0]
        self.total = int(self.ptr[-1]) if total is None else total

    @cached_property
    def ptr(self) -> Tensor:
        """Where each segment starts, and then ``total``."""
        return kernels.offsets(self.lengths)

    @classmethod
    def one(cls, length: int, device: torch.device) -> Segments:
        return cls(torch.full((1,), length, device=device), length)

    @classmethod
    def from_segment_ids(cls, segment_ids: Tensor, count: int) -> Segments:
        """Build from the sorted segment number of each row."""
        segments = cls(kernels.count_each(segment_ids, count), segment_ids.shape[0])
        segments.segment_ids = segment_ids
        return segments

    @cached_property
    def segment_ids(self) -> Tensor:
        """The segment of each row, ``[total]``."""
        if self.count == 1:
            return self.lengths.new_zeros(self.total)
        return kernels.segment_ids(self)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat each segment's value for each of its rows."""
        return kernels.spread(self, values)

    def rows(self, starts: Tensor) -> Tensor:
        """Number the rows of segment ``i`` from ``starts[i]``."""
        return self.spread(starts - self.ptr[:-1]).add_(self.all_rows)

    def chunks(self, rows: int) -> list[slice]:
        """Split the segments into consecutive groups of about ``rows`` rows. One may be empty."""
        group = self.ptr[:-1] // rows
        starts = (group.diff().nonzero()[:, 0] + 1).tolist()
        return [slice(start, end) for start, end in pairwise([0, *starts, self.count])]

    @cached_property
    def all_rows(self) -> Tensor:
        """From 0 to below ``total``. Whoever is given this very tensor need not gather with it."""
        return kernels.arange(self.total, self.ptr.device)

    def local(self) -> Tensor:
        """Each row's place within its segment."""
        return self.all_rows - self.spread(self.ptr)

    def sum(self, values: Tensor) -> Tensor:
        if self.count == 1:
            return values.sum(0, keepdim=True)
        return add_rows(values, self.segment_ids, self.count)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of ``[total, width]`` values; zero for an empty segment."""
        return self.sum(values) / self.lengths.clamp(min=1).unsqueeze(-1)

    def max(self, values: Tensor) -> Tensor:
        """The maximum of ``[total]`` values; zero for an empty segment."""
        out = values.new_zeros(self.count)
        return out.scatter_reduce(0, self.segment_ids, values, "amax", include_self=False)

    def any(self, flags: Tensor) -> Tensor:
        return self.sum(flags.long()) > 0

    def argmax(self, values: Tensor) -> Tensor:
        """The first row with each segment's maximum; ``total`` for an empty segment."""
        return kernels.argmax(self, values.detach())

    def log_softmax(self, values: Tensor) -> Tensor:
        shifted = values - self.spread(self.max(values.detach()))
        # A sum is at least 1 unless its segment is empty, where log(0) would spoil gradients.
        total = self.sum(shifted.exp()) + (self.lengths == 0)
        return shifted - self.spread(total.log())
