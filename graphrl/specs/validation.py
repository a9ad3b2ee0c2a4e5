"""Whether graphs obey their spec. ``check_graph`` has the rules, and words every error."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.kernels import all_within
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import graph_name, one_batch_axis
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Field, GraphSchema, Key, Owner, as_array


def count_rows(
    schema: GraphSchema, graph: Mapping[Key, np.ndarray | Tensor], *, joined: bool = False
) -> dict[Owner, int]:
    """Check the shapes and dtypes of a graph, and return the number of rows of each type.

    A ``joined`` graph is made of several, and its context has a row for each.
    """
    counts: dict[Owner, int] = {}
    for field in schema.fields:
        array = graph[field.key]
        if field.role == "context":
            field.check_form(array.shape[1:] if joined else array.shape, array.dtype)
        else:
            field.check_form(array.shape, array.dtype)
            rows = array.shape[field.dim]
            if counts.setdefault(field.owner, rows) != rows:
                first = next(other for other in schema.fields if other.owner == field.owner)
                raise ValueError(
                    f"{field.label}: expected {counts[field.owner]} rows, as in "
                    f"{'.'.join(first.key)!r}, got {rows}."
                )
    return counts


def check_graph(
    schema: GraphSchema, graph: Mapping[Key, np.ndarray], *, joined: bool = False
) -> dict[Owner, int]:
    """As :func:`count_rows`, and check the values too."""
    counts = count_rows(schema, graph, joined=joined)
    for field in schema.fields:
        array = graph[field.key]
        field.check(array, field.label)
        if field.target is not None:
            _check_nodes(field, array, -1, counts[field.target])
        elif field.role == "edge_index":
            source, target = field.ends
            if source == target:
                _check_nodes(field, array, 0, counts[source])
            else:
                _check_nodes(field, array[0], 0, counts[source], f"source {source!r} nodes")
                _check_nodes(field, array[1], 0, counts[target], f"target {target!r} nodes")
    return counts


def check_joined(schema: GraphSchema, graph: Mapping[Key, Tensor]) -> dict[Owner, int]:
    """As :func:`check_graph` on a mega-graph. From a device, only one with a fault is copied."""
    if not graph[schema.fields[0].key].is_cpu:
        with suppress(ValueError):
            counts = count_rows(schema, graph, joined=True)
            faults = [_has_fault(field, graph[field.key], counts) for field in schema.fields]
            if not torch.stack(faults).any():
                return counts
    return check_graph(schema, {key: as_array(own) for key, own in graph.items()}, joined=True)


def _has_fault(field: Field, rows: Tensor, counts: Mapping[Owner, int]) -> Tensor:
    if field.target is not None:
        return ((rows < -1) | (rows >= counts[field.target])).any()
    if field.role == "edge_index":
        source, target = field.ends
        return ((rows < 0) | (rows[0] >= counts[source]) | (rows[1] >= counts[target])).any()
    return field.has_fault(rows)


def _check_nodes(field: Field, rows: np.ndarray, low: int, count: int, kind: str = "nodes") -> None:
    unsigned = (rows - low if low else rows).view(np.uint64)  # so a negative number is huge
    if np.count_nonzero(unsigned >= count - low):
        found = rows[(rows < low) | (rows >= count)][0]
        or_none = ", or -1" if low else ""
        raise ValueError(
            f"{field.label}: this graph has {count} {kind}, so expected 0 to {count - 1}{or_none}, "
            f"got {found}."
        )


def check_each(schema: GraphSchema, columns: Mapping[Key, Tensor], batch_size: torch.Size) -> None:
    """Check graph by graph, and say which one is at fault."""
    elements = {
        key: column.cpu().to_list()
        if isinstance(column, Ragged)
        else one_batch_axis(column.detach().cpu(), len(batch_size))
        for key, column in columns.items()
    }
    for number in range(batch_size.numel()):
        try:
            check_graph(schema, {key: as_array(own[number]) for key, own in elements.items()})
        except ValueError as error:
            if not batch_size:
                raise
            raise ValueError(f"{error} (In graph {graph_name(number, batch_size)}.)") from None


def references_fit(field: Field, rows: Tensor, segments: Mapping[Owner, Segments]) -> bool:
    """For many graphs at once: whether a field points only at nodes of its own graph.

    ``rows`` are the field's in all the graphs, end to end, and ``segments`` split them by type.
    """
    if not rows.numel():
        return True
    if field.role == "edge_index":
        edges, (source, target) = segments[field.owner], field.ends
        if source == target:
            return all_within(edges, rows, segments[source].lengths)
        sources_fit = all_within(edges, rows[0], segments[source].lengths)
        return sources_fit and all_within(edges, rows[1], segments[target].lengths)
    if field.target is None:
        return True
    sizes = segments[field.target].lengths
    if field.role != "context":
        sizes = segments[field.owner].spread(sizes)
    rows = rows.movedim(0, -1)
    return not ((rows < -1) | (rows >= sizes)).any()
