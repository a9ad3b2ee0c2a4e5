"""Whether graphs obey their spec. Values and node numbers are checked for a whole batch at once.

A batch is given as ``values``, each field's rows end to end, and the ``segments`` that split them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.kernels import Array, compiled
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import graph_name
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Field, GraphSchema, Key, Owner, as_array


class GraphError(ValueError):
    """A fault in one graph of a batch. The message names the graph if ``batch_size`` has an axis.

    Attributes:
        fault: the message without that name.
        graph: its number, in row-major order.
    """

    def __init__(self, message: str, graph: int = 0, batch_size: Sequence[int] = ()) -> None:
        where = f" (In graph {graph_name(graph, batch_size)}.)" if batch_size else ""
        super().__init__(message + where)
        self.fault, self.graph = message, graph


def check_each(schema: GraphSchema, columns: Mapping[Key, Tensor], batch_size: torch.Size) -> None:
    """Check all of the graphs in some columns, as ``read_columns`` gives them."""
    segments, values = split_rows(schema, columns, batch_size), {}
    for field in schema.fields:
        column = columns[field.key]
        if isinstance(column, Ragged):
            values[field.key] = column.concat()
        else:
            values[field.key] = column.reshape(batch_size.numel(), *field.shape)
    check_values(schema, values, segments, batch_size)
    check_references(schema, values, segments, batch_size)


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
                raise ValueError(_other_length(schema, field, counts[field.owner], rows))
    return counts


def count_rows_of_each(
    schema: GraphSchema, graphs: Sequence[Mapping[Key, np.ndarray]], batch_size: torch.Size
) -> dict[Owner, list[int]]:
    """As :func:`count_rows`, which only one graph of each form needs."""
    by_form: dict[object, dict[Owner, int]] = {}
    counts = []
    for number, graph in enumerate(graphs):
        form = tuple([(array.shape, array.dtype) for array in graph.values()])
        if form not in by_form:
            try:
                by_form[form] = count_rows(schema, graph)
            except ValueError as error:
                raise GraphError(str(error), number, batch_size) from None
        counts.append(by_form[form])
    return {owner: [count[owner] for count in counts] for owner in counts[0]}


def split_rows(
    schema: GraphSchema, columns: Mapping[Key, Tensor], batch_size: torch.Size, check: bool = True
) -> dict[Owner, Segments]:
    """How each type's rows split into graphs. ``check`` makes sure that all its fields agree."""
    lengths: dict[Owner, Tensor] = {}
    for field in schema.fields:
        column = columns[field.key]
        if not isinstance(column, Ragged) or (field.owner in lengths and not check):
            continue
        found = column.lengths().flatten()
        expected = lengths.setdefault(field.owner, found)
        if expected is not found and not torch.equal(expected, found):
            graph = int((expected != found).nonzero()[0, 0])
            message = _other_length(schema, field, int(expected[graph]), int(found[graph]))
            raise GraphError(message, graph, batch_size)
    if next(iter(lengths.values())).is_cpu:
        return {owner: Segments(rows) for owner, rows in lengths.items()}
    totals = torch.stack(list(lengths.values())).sum(1).tolist()  # one wait for the GPU
    return dict(zip(lengths, map(Segments, lengths.values(), totals), strict=True))


def _other_length(schema: GraphSchema, field: Field, expected: int, found: int) -> str:
    first = next(other for other in schema.fields if other.owner == field.owner)
    return f"{field.label}: expected {expected} rows, as in {first.name!r}, got {found}."


def check_values(
    schema: GraphSchema,
    values: Mapping[Key, Tensor],
    segments: Mapping[Owner, Segments],
    batch_size: Sequence[int],
) -> None:
    """Refuse NaN, infinity and values outside their spec's bounds."""
    fields = [field for field in schema.fields if field.dtype.kind == "f" or field.bounds]
    if fields and not values[fields[0].key].is_cpu:  # copy to the host only to word a fault
        if not torch.stack([field.has_fault(values[field.key]) for field in fields]).any():
            return
    for field in fields:
        rows = as_array(values[field.key])
        try:
            field.check(rows, field.label)
        except ValueError:
            ends = _owners(field, segments).ptr[1:-1].tolist()
            for graph, rows_of_graph in enumerate(np.split(rows, ends)):
                try:
                    field.check(rows_of_graph, field.label)
                except ValueError as error:
                    raise GraphError(str(error), graph, batch_size) from None


def names_nodes(field: Field) -> bool:
    return field.role == "edge_index" or field.target is not None


def check_references(
    schema: GraphSchema,
    values: Mapping[Key, Tensor],
    segments: Mapping[Owner, Segments],
    batch_size: Sequence[int],
    *,
    joined: bool = False,
) -> None:
    """Refuse an edge or a ``NodeIndex`` that names a node outside its own graph.

    Nodes count from each graph's first, or if ``joined`` from the first of the whole batch.
    """
    for field in filter(names_nodes, schema.fields):
        owners, may_be_none = _owners(field, segments), field.target is not None
        for nodes, node_type in field.references(values[field.key]):
            targets = segments[node_type]
            if _in_own_graph(nodes, owners, targets, joined, may_be_none):
                continue
            place = tuple(_outside(nodes, owners, targets, joined, may_be_none).nonzero()[0])
            graph = int(owners.segment_ids[place[-1]])
            count, first = int(targets.lengths[graph]), int(targets.ptr[graph]) if joined else 0
            noun = "nodes"
            if field.role == "edge_index" and field.ends[0] != field.ends[1]:
                noun = f"{'source' if node_type == field.ends[0] else 'target'} {node_type!r} nodes"
            raise GraphError(
                f"{field.label}: this graph has {count} {noun}, so expected {first} to "
                f"{first + count - 1}{', or -1' if may_be_none else ''}, got {int(nodes[place])}.",
                graph,
                batch_size,
            )


def _owners(field: Field, segments: Mapping[Owner, Segments]) -> Segments:
    """How a field's rows split into graphs. Context has one row for each."""
    if field.role != "context":
        return segments[field.owner]
    any_type = next(iter(segments.values()))
    return Segments(torch.ones_like(any_type.lengths), any_type.count)


def _in_own_graph(
    nodes: Tensor, owners: Segments, targets: Segments, joined: bool, may_be_none: bool
) -> bool:
    """Whether the ``[..., rows]`` nodes of each of the ``owners`` are among its ``targets``."""
    if not owners.total:
        return True
    if not nodes.is_cpu:
        return not _outside(nodes, owners, targets, joined, may_be_none).any()
    lines = np.ascontiguousarray(nodes.numpy()).reshape(-1, owners.total)
    return _none_outside(
        lines, owners.lengths.numpy(), targets.lengths.numpy(), joined, may_be_none
    )


def _outside(
    nodes: Tensor, owners: Segments, targets: Segments, joined: bool, may_be_none: bool
) -> Tensor:
    local = nodes - owners.spread(targets.ptr) if joined else nodes
    outside = (local < 0) | (local >= owners.spread(targets.lengths))
    return outside & (nodes != -1) if may_be_none else outside


@compiled
def _none_outside(
    lines: Array, lengths: Array, node_counts: Array, joined: bool, may_be_none: bool
) -> bool:
    signs = 0  # negative once a node is below the first or past the last
    for line in lines:
        start, first = 0, 0
        for graph in range(len(lengths)):
            nodes, last = line[start : start + lengths[graph]], first + node_counts[graph] - 1
            for place in range(len(nodes)):
                node = nodes[place]
                signs |= 0 if may_be_none and node == -1 else (node - first) | (last - node)
            start += lengths[graph]
            first += node_counts[graph] if joined else 0
    return signs >= 0
