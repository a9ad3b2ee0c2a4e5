"""Every shortcut for the CPU, each beside the plain torch that other devices run.

On small int arrays, a call to NumPy costs a fraction of one to torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.compiled import Array, compiled

if TYPE_CHECKING:
    from graphrl.ragged.segments import Segments


def arange(end: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.arange(end, dtype=np.int64))
    return torch.arange(end, device=device)


def offsets_and_total(lengths: Tensor, total: int | None) -> tuple[Tensor, int]:
    """The running sum of ``lengths`` after a zero, and its last value, if that is not known."""
    if lengths.is_cpu:
        ends = np.zeros(lengths.shape[0] + 1, np.int64)
        lengths.numpy().cumsum(out=ends[1:])
        return torch.from_numpy(ends), int(ends[-1])
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return offsets, int(offsets[-1]) if total is None else total


def totals_ahead(lengths: Sequence[Tensor]) -> Sequence[int | None]:
    """The sum of each, for which a GPU is then waited for only once. None on the CPU."""
    if lengths[0].is_cpu:
        return [None] * len(lengths)
    return torch.stack(list(lengths)).sum(1).tolist()


def lengths_at(offsets: Tensor, index: Tensor) -> Tensor:
    if index.is_cpu and index.ndim:
        bounds, places = offsets.numpy(), index.numpy()
        return torch.from_numpy(bounds[1:][places] - bounds[places])
    return offsets.take(index + 1) - offsets.take(index)


def segment_ids(lengths: Tensor, total: int) -> Tensor:
    if lengths.is_cpu:
        return torch.from_numpy(np.arange(lengths.shape[0], dtype=np.int64).repeat(lengths.numpy()))
    return torch.repeat_interleave(lengths, output_size=total)


def count_each(numbers: Tensor, limit: int) -> Tensor:
    """How often each number below ``limit`` occurs. On a GPU, ``bincount`` waits for the host."""
    if numbers.is_cpu:
        return torch.bincount(numbers, minlength=limit)
    return numbers.new_zeros(limit).index_add_(0, numbers, torch.ones_like(numbers))


def spread(segments: Segments, values: Tensor) -> Tensor:
    if values.is_cpu and values.dtype == torch.int64:  # NumPy needs no index for this
        repeated = values.numpy()[: segments.count].repeat(segments.lengths.numpy(), 0)
        return torch.from_numpy(repeated)
    return values.index_select(0, segments.segment_ids)


def all_within(segments: Segments, rows: Tensor, sizes: Tensor) -> bool:
    """Whether the ``[..., total]`` rows of each segment are from 0 to below its size."""
    if rows.is_cpu:
        lines = rows.contiguous().numpy().reshape(-1, segments.total)
        return bool(_all_within(lines, segments.ptr.numpy(), sizes.contiguous().numpy()))
    return bool(((rows >= 0) & (rows < spread(segments, sizes))).all())


@compiled
def _all_within(lines: Array, ptr: Array, sizes: Array) -> bool:
    outside = False
    for line in lines:
        for run in range(len(ptr) - 1):
            own, size = line[ptr[run] : ptr[run + 1]], sizes[run]
            for place in range(len(own)):
                outside |= (own[place] < 0) | (own[place] >= size)
    return not outside


def take_runs(values: Tensor, dim: int, starts: Tensor, segments: Segments) -> Tensor:
    """Along ``dim``, the rows from each of ``starts`` on, as many as its segment has."""
    if values.is_cpu and values.numel() and segments.total and not values.requires_grad:
        lines = [values] if dim == 0 else values.unbind(0)
        if dim < 2 and len(lines) < 5 and lines[0].is_contiguous():
            out = values.new_empty((*values.shape[:dim], segments.total, *values.shape[dim + 1 :]))
            copies = _bytes(out).reshape(len(lines), -1)
            bounds = starts.contiguous().numpy(), segments.ptr.numpy()
            for line, copy in zip(lines, copies, strict=True):
                _copy_runs(_bytes(line), len(copy) // segments.total, *bounds, copy)
            return out
    return values.index_select(dim, segments.rows(starts))


def _bytes(values: Tensor) -> np.ndarray:
    values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
    return values.numpy().reshape(-1).view(np.uint8)


@compiled
def _copy_runs(data: Array, row_size: int, starts: Array, ptr: Array, out: Array) -> None:
    for run in range(len(starts)):
        copy = out[ptr[run] * row_size : ptr[run + 1] * row_size]
        original = data[starts[run] * row_size :]
        if starts[run] < 0 or len(original) < len(copy):
            raise IndexError("An element lies outside the values of its Ragged.")
        for byte in range(len(copy)):
            copy[byte] = original[byte]


def add_to_segments(segments: Segments, rows: Tensor, amounts: Tensor) -> None:
    """Add each segment's amount to its int64 ``rows``, which are ``[total]`` or ``[2, total]``."""
    if rows.is_cpu and rows.is_contiguous():
        lines = rows.numpy().reshape(-1, segments.total)
        _add_to_runs(lines, segments.ptr.numpy(), amounts.contiguous().numpy())
    else:
        rows += spread(segments, amounts)


@compiled
def _add_to_runs(lines: Array, ptr: Array, amounts: Array) -> None:
    for line in lines:
        for run in range(len(ptr) - 1):
            own, amount = line[ptr[run] : ptr[run + 1]], amounts[run]
            for place in range(len(own)):
                own[place] += amount


def stable_argsort(keys: Tensor, limit: int) -> Tensor:
    """For keys from 0 to below ``limit``."""
    if keys.is_cpu and limit <= 2**16:  # narrow keys sort in fewer passes
        return torch.from_numpy(keys.numpy().astype("uint16").argsort(kind="stable"))
    return keys.int().argsort(stable=True)


def first_copies(segments: Segments, row_bytes: Tensor) -> Tensor:
    """For each segment of ``[total, bytes]`` rows, the first segment with the same content."""
    if row_bytes.is_cpu:
        content, ends = row_bytes.numpy().tobytes(), (segments.ptr * row_bytes.shape[1]).tolist()
        seen: dict[bytes, int] = {}
        numbers = [seen.setdefault(content[a:b], i) for i, (a, b) in enumerate(pairwise(ends))]
        return torch.from_numpy(np.array(numbers, np.int64))
    words = row_bytes
    if words.numel() and words.shape[1] % 4 == 0:
        words = words.view(torch.int32)
    place = segments.local()
    columns = torch.arange(words.shape[1], device=words.device)
    # Places get other numbers than columns, or a 1 in a column could stand in for a place.
    salt = _scramble(place + words.shape[1] + 1)
    mixed = _scramble((words * _scramble(columns + 1)).sum(1) + salt)
    _, kind = torch.unique(segments.sum(mixed), return_inverse=True)
    own = torch.arange(segments.count, device=kind.device)
    first = torch.full_like(own, segments.count).scatter_reduce(0, kind, own, "amin")[kind]
    # The hash only proposes a twin. Segments are merged after a full comparison.
    first = torch.where(segments.lengths[first] == segments.lengths, first, own)
    twin_rows = spread(segments, segments.ptr[first]) + place
    differs = segments.any((words != words.index_select(0, twin_rows)).any(1))
    return torch.where(differs, own, first)


def _scramble(numbers: Tensor) -> Tensor:
    numbers = numbers * 0x2545F4914F6CDD1D
    return (numbers ^ (numbers >> 29)) * 0x5851F42D4C957F2D
