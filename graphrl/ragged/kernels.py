"""Every shortcut for the CPU, each beside the plain torch that other devices run.

On small int arrays, a call to NumPy costs a fraction of one to torch.
"""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from graphrl.ragged.segments import Segments


def arange(end: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.arange(end, dtype=np.int64))
    return torch.arange(end, device=device)


def offsets_and_total(lengths: Tensor) -> tuple[Tensor, int]:
    """The running sum of ``lengths`` after a zero, and its last value."""
    if lengths.is_cpu:
        ends = np.zeros(lengths.shape[0] + 1, np.int64)
        lengths.numpy().cumsum(out=ends[1:])
        return torch.from_numpy(ends), int(ends[-1])
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return offsets, int(offsets[-1])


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
        used = segments.lengths.numpy() > 0
        unsigned = rows.numpy().view(np.uint64)  # so a negative number is huge
        largest = np.maximum.reduceat(unsigned, segments.ptr.numpy()[:-1][used], -1)
        return bool((largest < sizes.numpy()[used].view(np.uint64)).all())
    return bool(((rows >= 0) & (rows < spread(segments, sizes))).all())


def take(values: Tensor, dim: int, rows: Tensor) -> Tensor:
    """``index_select``, which NumPy does several times as fast for narrow rows."""
    if values.is_cpu and values.dtype != torch.bfloat16 and values.numel():
        array, index = values.numpy(), rows.numpy()
        if array.flags.c_contiguous:  # else NumPy would first copy it all
            return torch.from_numpy(array.take(index, dim))
        if dim == 1 and array.ndim == 2 and array[0].flags.c_contiguous:
            out = np.empty((len(array), len(index)), array.dtype)
            for line, own in zip(array, out, strict=True):
                line.take(index, out=own, mode="clip")  # the default mode would write twice
            return torch.from_numpy(out)
    return values.index_select(dim, rows)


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
