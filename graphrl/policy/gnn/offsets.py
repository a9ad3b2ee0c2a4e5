"""Which fields can be subtracted from each other, and how to do that without losing digits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphrl.policy.gnn.loops import to_array
from graphrl.policy.probing import is_transformed
from graphrl.policy.scaling import is_amount
from graphrl.ragged.kernels import Array, compiled
from graphrl.ragged.segments import Segments
from graphrl.specs.fields import Field


def amounts(fields: Sequence[Field], widest: int = 4) -> list[Field]:
    """The fields that hold a few quantities."""
    return [
        field
        for field in fields
        if is_amount(field.row) and field.row.dtype != torch.bool
        if len(field.shape) < 2 and 0 < field.row.shape.numel() <= widest
    ]


def is_point(shape: Sequence[int]) -> bool:
    """Two or three numbers may be coordinates."""
    return tuple(shape) in ((2,), (3,))


def may_list_points(field: Field) -> bool:
    width = field.row.shape.numel()
    return field.row.dtype.is_floating_point and width > 4 and width % 2 == 0


def are_alike(field: Field, other: Field) -> bool:
    """Whether both may be points, or both times, which take 64 bits."""
    are_times = field.row.dtype == other.row.dtype and field.row.dtype.itemsize == 8
    return field.shape == other.shape and (is_point(field.shape) or are_times)


def comparable(first: Sequence[Field], second: Sequence[Field]) -> list[tuple[Field, Field]]:
    """The pairs of fields whose difference may mean something.

    Those are the fields of one name and, for one without a namesake, those that are alike.
    """
    pairs = []
    for field in first:
        namesakes = [f for f in second if f.shape == field.shape and f.key[-1] == field.key[-1]]
        alike = [other for other in second if are_alike(field, other)]
        pairs += [(field, other) for other in namesakes or alike]
    return pairs


def as_columns(values: Tensor) -> Tensor:
    """``[rows, width]``. Integers stay so, as a float may be too coarse for their differences."""
    least = torch.float32 if values.is_floating_point() else torch.int64
    values = values.unsqueeze(1) if values.ndim == 1 else values
    return _cast(values, torch.promote_types(values.dtype, least))


def as_float(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()


def side_by_side(columns: Sequence[Tensor]) -> Tensor:
    """In float32, unless one of the columns has float64."""
    is_double = any(column.dtype == torch.float64 for column in columns)
    dtype = torch.float64 if is_double else torch.float32
    return torch.cat([_cast(column, dtype) for column in columns], 1)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """An exporter would trace even a cast that changes nothing."""
    return values if values.dtype == dtype else values.to(dtype)


def length_of(offsets: Tensor) -> Tensor:
    """Along the last axis. Unlike a norm, it has all its derivatives at zero."""
    return offsets.square().sum(-1, keepdim=True).clamp(min=1e-30).sqrt()


def with_length(offsets: Tensor) -> Tensor:
    """From ``[rows, ..., width]`` to ``[rows, columns]``, with its length after each point."""
    offsets = as_float(offsets)
    if not is_point(offsets.shape[-1:]):
        return offsets.flatten(1)
    if not _fits_loops(offsets):
        return torch.cat([offsets, length_of(offsets)], -1).flatten(1)
    points = _with_length(to_array(offsets).reshape(-1, offsets.shape[-1]))
    return torch.from_numpy(points.reshape(*offsets.shape[:-1], points.shape[1])).flatten(1)


def along_edges(at_sources: Tensor, at_targets: Tensor, edges: Tensor) -> Tensor:
    """The values at each edge's source less those at its target."""
    if _fits_loops(at_sources, at_targets):
        arrays = map(to_array, (at_sources, at_targets, edges.long()))
        return torch.from_numpy(_along_edges(*arrays))
    if at_sources.requires_grad or at_targets.requires_grad:
        edges = edges.clone()  # the caller may change its own before the backward pass
    return at_sources.index_select(0, edges[0]) - at_targets.index_select(0, edges[1])


def at_rows(per_graph: Tensor, rows: Segments) -> Tensor:
    """Each graph's value, in a form that broadcasts to its rows, in whatever order those are."""
    return per_graph if rows.count == 1 else per_graph.index_select(0, rows.segment_ids)


def less_means(
    values: Tensor, rows: Segments, others: Tensor, members: Segments, sets: Tensor
) -> Tensor:
    """``[rows, sets, width]``: the values, less the mean of ``others`` in each set of their graph.

    ``sets`` has ``[members, sets]`` flags, and an empty one gives zeros. The mean is taken in two
    steps. With one, equal values would leave a rounding error, which scaling would then blow up.
    """
    if _fits_loops(values, others):
        arrays = map(to_array, (values, rows.segment_ids, others, members.segment_ids, sets))
        return torch.from_numpy(_less_means(rows.count, *arrays))
    weights, values, others = sets.float().unsqueeze(2), values.unsqueeze(1), others.unsqueeze(1)
    counts = members.sum(weights)
    divisor = counts.clamp(min=1)
    rough = _cast(members.sum(weights * as_float(others.detach())) / divisor, others.dtype)
    rest = members.sum(weights * as_float(others - at_rows(rough, members))) / divisor
    offsets = as_float(values - at_rows(rough, rows)) - at_rows(rest, rows)
    return offsets * at_rows(counts / divisor, rows)


def everyone(rows: Segments) -> Tensor:
    """The set of all rows, as ``[rows, 1]`` flags."""
    return torch.ones(rows.total, 1, dtype=torch.bool, device=rows.lengths.device)


def _fits_loops(*tensors: Tensor) -> bool:
    """The loops below give no gradient. On narrow rows they are several times as fast as torch."""
    return not is_transformed() and all(
        tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.requires_grad
        for tensor in tensors
    )


@compiled
def _with_length(points: Array) -> Array:
    count, width = points.shape
    out = np.empty((count, width + 1), np.float32)
    for row in range(count):
        square = np.float32(0)
        for column in range(width):
            out[row, column] = points[row, column]
            square += points[row, column] ** 2
        out[row, width] = np.sqrt(max(square, np.float32(1e-30)))
    return out


@compiled
def _along_edges(at_sources: Array, at_targets: Array, edges: Array) -> Array:
    if at_sources.shape[1] != at_targets.shape[1]:
        raise ValueError("The graph's node fields do not fit the spec of the encoder.")
    out = np.empty((edges.shape[1], at_sources.shape[1]), np.float32)
    for edge in range(len(out)):
        source, target = edges[0, edge], edges[1, edge]
        if not (0 <= source < len(at_sources) and 0 <= target < len(at_targets)):
            raise IndexError("edge_index points outside its sources and targets.")
        for column in range(out.shape[1]):
            out[edge, column] = at_sources[source, column] - at_targets[target, column]
    return out


@compiled
def _less_means(
    count: int, values: Array, graph: Array, others: Array, others_graph: Array, sets: Array
) -> Array:
    """Sums in float64 are exact enough for one step."""
    width = values.shape[1]
    rows_fit = len(values) == len(graph) and len(others) == len(others_graph) == len(sets)
    if not rows_fit or others.shape[1] != width:
        raise ValueError("The graph's node fields do not fit the spec of the encoder.")
    sums, sizes = np.zeros((count, sets.shape[1], width)), np.zeros((count, sets.shape[1]))
    for row in range(len(others)):
        for group in range(sets.shape[1]):
            if sets[row, group]:
                sizes[others_graph[row], group] += 1
                for column in range(width):
                    sums[others_graph[row], group, column] += others[row, column]
    out = np.zeros((len(values), sets.shape[1], width), np.float32)
    for row in range(len(values)):
        for group in range(sets.shape[1]):
            size = sizes[graph[row], group]
            if size > 0:
                for column in range(width):
                    mean = sums[graph[row], group, column] / size
                    out[row, group, column] = values[row, column] - mean
    return out
