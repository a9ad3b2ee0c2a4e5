"""Concatenate the graphs of some steps: a gather per field, plus an offset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from graphrl.ragged.kernels import add_to_segments, totals_ahead
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.columns import read_columns
from graphrl.specs.fields import Field, GraphSchema, Key, Owner, as_array
from graphrl.specs.validation import check_each, count_rows, references_fit

Collated = tuple[dict[Key, Tensor], dict[Owner, Segments]]
"""The ``values`` and ``segments`` of a ``Graphs``."""


def collate(schema: GraphSchema, stack: FlatStack, check: bool, check_values: bool) -> Collated:
    """Each check waits for a GPU, so the caller says which are needed."""
    values, segments = _copy_lone_graph(schema, stack) or _gather(schema, stack, check)
    if check:
        for field in schema.fields:
            # A reference past its own graph would silently reach into a neighbour.
            if not references_fit(field, values[field.key], segments):
                _blame(schema, stack)
            if check_values:
                try:
                    field.check(as_array(values[field.key]), field.label)
                except ValueError:
                    _blame(schema, stack)
    if stack.batch_size.numel() > 1:
        for field in schema.fields:
            shift_references(field, values[field.key], segments)
    return values, segments


def _copy_lone_graph(schema: GraphSchema, stack: FlatStack) -> Collated | None:
    """A plain graph needs no packing. None for any other, and for one with a fault."""
    if stack.batch_size:
        return None
    tensors = {field.key: stack.tds[0].get(field.key, None) for field in schema.fields}
    if any(type(tensor) is not Tensor for tensor in tensors.values()):
        return None
    try:
        counts = count_rows(schema, tensors)
    except ValueError:
        return None
    values = {
        key: tensor.detach().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    for field in schema.context:
        values[field.key] = tensors[field.key].unsqueeze(0).clone()
    device = tensors[schema.fields[0].key].device
    return values, {owner: Segments.one(count, device) for owner, count in counts.items()}


def _gather(schema: GraphSchema, stack: FlatStack, check: bool) -> Collated:
    columns = read_columns(schema, stack)
    lengths: dict[Owner, Tensor] = {}
    for field in schema.fields:
        column = columns[field.key]
        if isinstance(column, Ragged) and field.owner not in lengths:
            lengths[field.owner] = column.lengths().flatten()
        elif isinstance(column, Ragged) and check:
            if not torch.equal(column.lengths().flatten(), lengths[field.owner]):
                _blame(schema, stack)
    totals = totals_ahead(list(lengths.values()))
    segments = dict(zip(lengths, map(Segments, lengths.values(), totals), strict=True))

    values, count, is_fresh = {}, stack.batch_size.numel(), _holds_plain_steps(stack)
    for field in schema.fields:
        column = columns[field.key]
        if isinstance(column, Ragged):
            values[field.key] = _rows_of(column, segments[field.owner], is_fresh)
        else:
            values[field.key] = column.reshape(count, *field.shape).clone()
    return values, segments


def _holds_plain_steps(stack: FlatStack) -> bool:
    if stack.position is None or any(stack.ndims):
        return False
    return not any(isinstance(leaf, Ragged) for leaf in stack.tds[0].values(True, True))


def _rows_of(column: Ragged, segments: Segments, is_fresh: bool) -> Tensor:
    """A fresh store was concatenated just now, so it needs no second copy if it is in order."""
    store, index = store_and_index(column)
    index = index.flatten()
    if is_fresh and store.count == segments.count > 1:
        if torch.equal(index, torch.arange(segments.count, device=index.device)):
            return store.values
    return store.gather(index, segments)


def _blame(schema: GraphSchema, stack: FlatStack) -> NoReturn:
    check_each(schema, read_columns(schema, stack), stack.batch_size)
    raise RuntimeError("The batch failed a check that each of its graphs passes.")


def shift_references(
    field: Field, rows: Tensor, segments: Mapping[Owner, Segments], back: bool = False
) -> None:
    """Make a field that names nodes of its own graph name rows of the batch, or undo that."""

    def starts(node_type: str) -> Tensor:
        return -segments[node_type].ptr if back else segments[node_type].ptr

    if not rows.numel():
        return
    if field.role == "edge_index":
        edges, (source, target) = segments[field.owner], field.ends
        if source == target:
            add_to_segments(edges, rows, starts(source))
        else:
            add_to_segments(edges, rows[0], starts(source))
            add_to_segments(edges, rows[1], starts(target))
    elif field.target is not None:
        start = starts(field.target)[:-1]
        if field.role != "context":
            start = segments[field.owner].spread(start)
        rows = rows.movedim(0, -1)
        rows += start * (rows >= 0)
