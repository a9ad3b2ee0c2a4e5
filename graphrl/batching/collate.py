"""Lay graphs end to end: a gather per field, and an offset for the fields that name nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.columns import read_columns
from graphrl.specs.fields import Field, GraphSchema, Key, Owner
from graphrl.specs.validation import GraphError, count_rows, split_rows

Collated = tuple[dict[Key, Tensor], dict[Owner, Segments]]
"""New tensors with each field's rows, and how they split. Nodes count from each graph's first."""


def collate_arrays(
    schema: GraphSchema,
    graphs: Sequence[Mapping[Key, np.ndarray]],
    batch_size: torch.Size,
    known: Mapping[Owner, Segments],
) -> Collated:
    """It takes over those of the ``known`` segments that fit, with what they have computed."""
    counts = []
    for number, graph in enumerate(graphs):
        try:
            counts.append(count_rows(schema, graph))
        except ValueError as error:
            raise GraphError(str(error), number, batch_size) from None
    values, segments = {}, {}
    for field in schema.fields:
        arrays = [graph[field.key] for graph in graphs]
        if field.role == "context":
            rows = np.array(arrays)
        else:
            rows = np.concatenate(arrays, field.dim) if len(arrays) > 1 else arrays[0].copy()
        values[field.key] = torch.from_numpy(np.ascontiguousarray(rows))
        if field.row.dtype == torch.bfloat16:  # NumPy carried it as float32
            values[field.key] = values[field.key].bfloat16()
    for owner in counts[0]:
        lengths = [count[owner] for count in counts]
        if owner in known and known[owner].lengths.tolist() == lengths:
            segments[owner] = known[owner]
        else:
            segments[owner] = Segments(torch.from_numpy(np.array(lengths)), sum(lengths))
    return values, segments


def collate_steps(schema: GraphSchema, stack: FlatStack, check: bool) -> Collated:
    """``check`` makes sure that the fields of a type have the same lengths."""
    return _copy_lone_graph(schema, stack) or _gather(schema, stack, check)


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
    segments = split_rows(schema, columns, stack.batch_size, check)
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
            edges.add_to(rows, starts(source))
        else:
            edges.add_to(rows[0], starts(source))
            edges.add_to(rows[1], starts(target))
    elif field.target is not None:
        start = starts(field.target)[:-1]
        if field.role != "context":
            start = segments[field.owner].spread(start)
        rows = rows.movedim(0, -1)
        rows += start * (rows >= 0)
