"""Consecutive runs of rows, and reductions over them."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import numpy as np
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

    Pass ``total`` where it is known: reading it from ``lengths`` waits for a GPU, and cannot be
    exported. All else is then computed on first use, so an exporter traces only what is needed.
    """

    def __init__(self, lengths: Tensor, total: int | None = None) -> None:
        self.lengths = lengths
        self.count = lengths.shape[0]
        if total is None:
            self.ptr = kernels.offsets(lengths)
            total = int(self.ptr.numpy()[-1] if lengths.is_cpu else self.ptr[-1])
        self.total = total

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
        if self.lengths.is_cpu:
            ids = np.zeros((1, self.total), np.int64)
            kernels.add_to_runs(ids, self.ptr.numpy(), np.arange(self.count, dtype=np.int64))
            return torch.from_numpy(ids[0])
        return torch.repeat_interleave(self.lengths, output_size=self.total)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat each segment's value for each of its rows."""
        if values.is_cpu and values.dtype == torch.int64:  # NumPy needs no segment_ids for this
            return torch.from_numpy(values.numpy()[: self.count].repeat(self.lengths.numpy(), 0))
        return values.index_select(0, self.segment_ids)

    def add_to(self, rows: Tensor, amounts: Tensor) -> None:
        """Add each segment's amount to its int64 ``rows``, ``[total]`` or ``[2, total]``."""
        if rows.is_cpu and rows.is_contiguous() and self.total:
            lines = rows.numpy().reshape(-1, rows.shape[-1])
            kernels.add_to_runs(lines, self.ptr.numpy(), amounts.contiguous().numpy())
        else:
            rows += self.spread(amounts)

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
        """``arange(total)``. It is cached, so a caller can spot it with ``is`` and not gather."""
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
        values = values.detach()
        if values.is_cpu and values.dtype == torch.float32:
            best = kernels.argmax_of_runs(values.contiguous().numpy(), self.ptr.numpy())
            return torch.from_numpy(best)
        rows = self.all_rows.where(values == self.spread(self.max(values)), self.total)
        out = torch.full_like(self.lengths, self.total)
        return out.scatter_reduce_(0, self.segment_ids, rows, "amin")

    def log_softmax(self, values: Tensor) -> Tensor:
        shifted = values - self.spread(self.max(values.detach()))
        # A sum is at least 1 unless its segment is empty, where log(0) would spoil gradients.
        total = self.sum(shifted.exp()) + (self.lengths == 0)
        return shifted - self.spread(total.log())

    def first_copies(self, row_bytes: Tensor) -> Tensor:
        """For each segment of ``[total, bytes]`` rows, the first segment with the same content."""
        if row_bytes.is_cpu:
            content, ends = row_bytes.numpy().tobytes(), (self.ptr * row_bytes.shape[1]).tolist()
            seen: dict[bytes, int] = {}
            firsts = [seen.setdefault(content[a:b], i) for i, (a, b) in enumerate(pairwise(ends))]
            return torch.from_numpy(np.array(firsts, np.int64))
        words = row_bytes
        if words.numel() and words.shape[1] % 4 == 0:
            words = words.view(torch.int32)
        place = self.local()
        columns = torch.arange(words.shape[1], device=words.device)
        # Places are hashed from other numbers than columns, so that neither can cancel the other.
        salt = _scramble(place + words.shape[1] + 1)
        row_hashes = _scramble((words * _scramble(columns + 1)).sum(1) + salt)
        _, bucket = torch.unique(self.sum(row_hashes), return_inverse=True)
        itself = torch.arange(self.count, device=bucket.device)
        first = torch.full_like(itself, self.count).scatter_reduce(0, bucket, itself, "amin")
        first = first[bucket]
        # Hashes can collide, so each segment is compared in full with the first of its bucket.
        first = torch.where(self.lengths[first] == self.lengths, first, itself)
        first_rows = self.spread(self.ptr[first]) + place
        differs = self.any((words != words.index_select(0, first_rows)).any(1))
        return torch.where(differs, itself, first)


def _scramble(numbers: Tensor) -> Tensor:
    numbers = numbers * 0x2545F4914F6CDD1D
    return (numbers ^ (numbers >> 29)) * 0x5851F42D4C957F2D
