"""Every shortcut for the CPU, each beside the plain torch that other devices run.

On small int arrays, a call to NumPy costs a fraction of one to torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.compiled import Array, compiled

if TYPE_CHECKING:
    from graphrl.ragged.segments import Segments


def arange(end: int, device: torch.device) -> Tensor:
    if device.type == "cpu" and not torch.compiler.is_exporting():
        return torch.from_numpy(np.arange(end, dtype=np.int64))
    return torch.arange(end, device=device)


def offsets(lengths: Tensor) -> Tensor:
    """The running sum of ``lengths``, after a zero."""
    if lengths.is_cpu and not torch.compiler.is_exporting():
        ends = np.zeros(lengths.shape[0] + 1, np.int64)
        lengths.numpy().cumsum(out=ends[1:])
        return torch.from_numpy(ends)
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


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


def segment_ids(segments: Segments) -> Tensor:
    if segments.ptr.is_cpu:
        ids = np.zeros((1, segments.total), np.int64)
        _add_to_runs(ids, segments.ptr.numpy(), np.arange(segments.count, dtype=np.int64))
        return torch.from_numpy(ids[0])
    return torch.repeat_interleave(segments.lengths, output_size=segments.total)


def count_each(numbers: Tensor, limit: int) -> Tensor:
    """How often each number below ``limit`` occurs. On a GPU, ``bincount`` waits for the host."""
    if numbers.is_cpu and not torch.compiler.is_exporting():
        return torch.bincount(numbers, minlength=limit)
    return numbers.new_zeros(limit).scatter_add_(0, numbers, torch.ones_like(numbers))


def is_sorted_below(numbers: Tensor, limit: int) -> bool:
    """Whether the numbers never fall, and are from 0 to below ``limit``."""
    own: Any = numbers.numpy() if numbers.is_cpu else numbers
    return not len(own) or not ((own[1:] < own[:-1]).any() | (own[0] < 0) | (own[-1] >= limit))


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
    signs = 0  # negative once a row is below 0 or past the last
    for line in lines:
        for run in range(len(ptr) - 1):
            own, last = line[ptr[run] : ptr[run + 1]], sizes[run] - 1
            for place in range(len(own)):
                signs |= own[place] | (last - own[place])
    return signs >= 0


def take_runs(
    values: Tensor, dim: int, offsets: Tensor, index: Tensor, segments: Segments
) -> Tensor:
    """Along ``dim``, the rows from each of ``offsets[index]`` on, as many as its segment has."""
    if values.is_cpu and values.dtype != torch.bfloat16 and not values.requires_grad and dim < 2:
        array = values.numpy()
        lines = array if dim else array[None]
        if array.size and segments.total and len(lines) < 5 and lines[0].flags.c_contiguous:
            out = np.empty((len(lines), segments.total, *lines.shape[2:]), array.dtype)
            bounds = offsets.numpy().take(index.numpy()), segments.ptr.numpy()
            for line, copy in zip(lines, out, strict=True):
                _copy_runs(_bytes(line), copy.nbytes // len(copy), *bounds, _bytes(copy))
            return torch.from_numpy(out if dim else out[0])
    return values.index_select(dim, segments.rows(offsets.take(index)))


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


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


def split_edges(edges: Tensor, sources: Segments, targets: Segments) -> Segments | None:
    """Split a mega-graph's edges by graph, and count their nodes from each graph's first, in place.

    None, with nothing changed, unless they are on the CPU, in order and each within one graph.
    """
    if not (edges.is_cpu and edges.is_contiguous()):
        return None
    lengths = np.zeros(sources.count, np.int64)
    fits = _split_edges(edges.numpy(), sources.ptr.numpy(), targets.ptr.numpy(), lengths)
    return type(sources)(torch.from_numpy(lengths)) if fits else None


@compiled
def _split_edges(edges: Array, source_ptr: Array, target_ptr: Array, lengths: Array) -> bool:
    edge = 0
    for graph in range(len(lengths)):
        while (
            edge < edges.shape[1]
            and source_ptr[graph] <= edges[0, edge] < source_ptr[graph + 1]
            and target_ptr[graph] <= edges[1, edge] < target_ptr[graph + 1]
        ):
            edge += 1
            lengths[graph] += 1
    if edge < edges.shape[1]:
        return False
    edge = 0
    for graph in range(len(lengths)):
        for _ in range(lengths[graph]):
            edges[0, edge] -= source_ptr[graph]
            edges[1, edge] -= target_ptr[graph]
            edge += 1
    return True


def argmax(segments: Segments, values: Tensor) -> Tensor:
    if values.is_cpu and values.dtype == torch.float32:
        return torch.from_numpy(_argmax(values.contiguous().numpy(), segments.ptr.numpy()))
    rows = segments.all_rows.where(values == spread(segments, segments.max(values)), segments.total)
    out = torch.full_like(segments.lengths, segments.total)
    return out.scatter_reduce_(0, segments.segment_ids, rows, "amin")


@compiled
def _argmax(values: Array, ptr: Array) -> Array:
    best = np.full(len(ptr) - 1, len(values), np.int64)
    for run in range(len(best)):
        own = values[ptr[run] : ptr[run + 1]]
        if len(own) and not np.isnan(own[own.argmax()]):
            best[run] = ptr[run] + own.argmax()
    return best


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
