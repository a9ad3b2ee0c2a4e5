"""Which fields can be subtracted from each other, and how to do that without losing digits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from graphrl.policy.scaling import is_amount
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


def rows_or_zeros(values: Tensor, rows: Tensor) -> Tensor:
    """Zeros for the row -1."""
    return torch.cat([values, values.new_zeros(1, values.shape[1])])[rows]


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
