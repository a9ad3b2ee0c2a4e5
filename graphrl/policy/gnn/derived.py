"""The features that an expert would add to any graph, worked out from its spec.

They become one more float field of each node and edge type, and so are scaled like the others.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torchrl.data import Binary, Categorical, Unbounded

from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import pointed_at
from graphrl.policy.gnn.distances import LengthField, Paths
from graphrl.policy.gnn.offsets import (
    along_edges,
    amounts,
    are_alike,
    as_columns,
    at_rows,
    comparable,
    everyone,
    length_of,
    less_means,
    may_list_points,
    side_by_side,
    with_length,
)
from graphrl.policy.probing import is_transformed
from graphrl.specs.fields import EdgeType, Field, GraphSchema, Key, RowType

DERIVED = ("differences", "distances", "pairs", "polar", "relative", "shape")
"""The kinds of derived feature, sorted. ``"pairs"`` is worked out in ``policy/pairs.py``."""

# These keep the number of columns in proportion to that of the fields.
_WIDEST, _MOST_MARKS, _MOST_LENGTHS = 32, 8, 2

Columns = dict[RowType, list[Tensor]]
Marks = list[tuple[str, Tensor]]
"""For each field that marks nodes, their type and their ``[nodes, sets]`` flags."""

_shared: WeakKeyDictionary[Graphs, dict[object, dict[Key, Tensor]]] = WeakKeyDictionary()
"""An actor and a critic read the same batch, and so derive its features once."""


def edge_lengths(schema: GraphSchema, keys: Collection[Key]) -> list[LengthField]:
    """The first edge fields with one quantity. Those of one name are one field."""
    by_name: dict[str, dict[EdgeType, Key]] = defaultdict(dict)
    for edge_type, fields in schema.edges.items():
        for field in amounts(fields, widest=1):
            if field.key in keys:
                by_name[field.key[-1]][edge_type] = field.key
    return list(islice(by_name.values(), _MOST_LENGTHS))


def _polar(values: Tensor) -> Tensor:
    """The length and direction of each two numbers, as a flat observation often lists offsets."""
    points = values.unflatten(1, (values.shape[1] // 2, 2))
    lengths = length_of(points)
    return torch.cat([lengths, (points / lengths).where(lengths > 1e-12, 0)], 2).flatten(1)


def _set_count(field: Field) -> int:
    """How many sets of nodes a field marks."""
    if field.role == "context":
        return field.row.shape.numel() if field.target else 0
    if field.row.dtype == torch.bool or isinstance(field.row, Binary):
        return field.row.shape.numel()
    if type(field.row) is Categorical and field.row.shape.numel() == 1:
        return field.row.space.n if field.row.space.n > 2 else 1
    return 0


def _marked(graphs: Graphs, field: Field) -> tuple[str, Tensor]:
    values = graphs.values[field.key]
    values = values.reshape(values.shape[0], field.row.shape.numel())
    if field.target is not None:
        nodes = graphs.segments[field.target]
        rows = torch.arange(nodes.total, device=values.device)
        return field.target, at_rows(values, nodes) == rows.unsqueeze(1)
    if (count := _set_count(field)) == values.shape[1]:
        return str(field.owner), values.bool()
    return str(field.owner), values == torch.arange(count, device=values.device)


class DerivedFields:
    """Works out the ``kinds`` of feature from the fields with the ``keys``.

    Attributes:
        fields: the new ones. Their names tell what went into them, so that equal ones share
            their statistics.
    """

    def __init__(self, schema: GraphSchema, kinds: Collection[str], keys: Collection[Key]) -> None:
        def known(fields: list[Field]) -> list[Field]:
            return [field for field in fields if field.key in keys]

        self._schema = schema
        self._kinds = {*kinds} if schema.edges else {*kinds} - {"distances", "shape"}
        self._nodes = {name: known(fields) for name, fields in schema.nodes.items()}
        self._context, self._lengths = known(schema.context), edge_lengths(schema, keys)
        self._markers: list[Field] = []
        room = _MOST_MARKS if self._kinds & {"relative", "distances"} else 0
        for field in self._context + [f for f in known(schema.fields) if f.role == "node"]:
            if 0 < (count := _set_count(field)) <= room:
                self._markers.append(field)
                room -= count

        made_of = [sorted(self._kinds - {"pairs"}), [field.key for field in known(schema.fields)]]
        self._name = f"_derived_{zlib.crc32(repr(made_of).encode()):08x}"
        self.fields: list[Field] = []
        for owner, columns in self._columns(_blank(schema)).items():
            key = (owner if isinstance(owner, str) else "__".join(owner), self._name)
            row = Unbounded((sum(column.shape[1] for column in columns),))
            self.fields.append(Field(row, key, "node" if isinstance(owner, str) else "edge", owner))

    def __call__(self, graphs: Graphs) -> dict[Key, Tensor]:
        if not self.fields:
            return {}
        if is_transformed() or any(values.requires_grad for values in graphs.values.values()):
            return self._values(graphs)
        known = _shared.setdefault(graphs, {})
        name = self._name, torch.is_inference_mode_enabled()
        if name not in known:
            known[name] = self._values(graphs)
        return dict(known[name])

    def _values(self, graphs: Graphs) -> dict[Key, Tensor]:
        by_owner = zip(self.fields, self._columns(graphs).values(), strict=True)
        return {field.key: side_by_side(columns) for field, columns in by_owner}

    def _columns(self, graphs: Graphs) -> Columns:
        columns: Columns = defaultdict(list)
        marks = [_marked(graphs, field) for field in self._markers]
        distances, directed = self._distances(graphs, marks, columns)
        if "relative" in self._kinds:
            for name, flags in marks:  # so that they are centred, and a rare one stands out
                columns[name].append(flags)
            for name in self._nodes:
                for offsets in self._offsets(graphs, name, marks):
                    columns[name].append(with_length(offsets))
            for name, found in distances.items():
                rows = graphs.segments[name]
                columns[name].append(found - at_rows(rows.mean(found), rows))
        if "differences" in self._kinds:
            for edge_type in self._schema.edges:
                for difference in self._differences(graphs, edge_type, directed):
                    columns[edge_type].append(with_length(difference))
        if "polar" in self._kinds:
            for name, fields in self._nodes.items():
                for field in filter(may_list_points, amounts(fields, _WIDEST)):
                    columns[name].append(_polar(as_columns(graphs.values[field.key])))
        return columns

    def _offsets(self, graphs: Graphs, name: str, marks: Marks) -> Iterator[Tensor]:
        """A node's values less those of its graph, of marked nodes, and of what it points at."""

        def read(field: Field) -> Tensor:
            return as_columns(graphs.values[field.key])

        fields, rows = amounts(self._nodes[name]), graphs.segments[name]
        for other_type, others in self._nodes.items():
            members = graphs.segments[other_type]
            if pairs := comparable(fields, amounts(others)):
                flags = [flags for marked_type, flags in marks if marked_type == other_type]
                sets = torch.cat([everyone(members), *flags], 1)
                for field, other in pairs:
                    yield less_means(read(field), rows, read(other), members, sets)
        for place, field in enumerate(fields):
            for other in fields[:place]:
                if are_alike(field, other):
                    yield read(field) - read(other)
        for field, other in comparable(fields, amounts(self._context)):
            yield read(field) - at_rows(read(other), rows)
        for pointer in self._nodes[name]:
            if pointer.target is None or pointer.row.shape.numel() != 1:
                continue
            pointed = graphs.values[pointer.key].flatten().clone()  # as in along_edges
            for field, other in comparable(fields, amounts(self._nodes[pointer.target])):
                offset = read(field) - pointed_at(read(other), pointed)
                yield offset * (pointed >= 0).unsqueeze(1)

    def _differences(
        self, graphs: Graphs, edge_type: EdgeType, distances: dict[str, Tensor]
    ) -> Iterator[Tensor]:
        """The values at an edge's source less those at its target."""
        ends = [amounts(self._nodes[name], _WIDEST) for name in edge_type[::2]]
        pairs = [[as_columns(graphs.values[f.key]) for f in pair] for pair in comparable(*ends)]
        if distances:
            pairs.append([distances[name] for name in edge_type[::2]])
        for at_sources, at_targets in pairs:
            yield along_edges(at_sources, at_targets, graphs.edges(edge_type))

    def _distances(
        self, graphs: Graphs, marks: Marks, columns: Columns
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Add the distances to the ``columns``. Returns them, and those along the edges alone."""
        marks = marks if "distances" in self._kinds else []
        if not (marks or "shape" in self._kinds):
            return {}, {}
        paths = Paths(graphs, self._schema, self._lengths if marks else [])
        sets = [self._in_list(graphs, *mark) for mark in marks]
        marked = torch.cat(sets, 1) if sets else paths.graph.new_zeros(paths.graph.shape[0], 0)
        found, reached = paths.to_marked(marked, to_the_ends="shape" in self._kinds)
        distances = paths.by_type(found)
        for name, rows in distances.items():
            columns[name].append(rows)
        if not marks:
            return distances, {}
        for name, rows in paths.by_type(reached).items():
            columns[name].append(rows)
        count = marked.shape[1]
        return distances, paths.by_type(found[:, count : (2 + len(self._lengths)) * count])

    def _in_list(self, graphs: Graphs, node_type: str, flags: Tensor) -> Tensor:
        """The ``flags`` of one type, with false for the nodes of the others."""
        totals = {name: graphs.segments[name].total for name in self._nodes}
        return torch.cat(
            [
                flags if name == node_type else flags.new_zeros(total, flags.shape[1])
                for name, total in totals.items()
            ]
        )


def _blank(schema: GraphSchema) -> Graphs:
    """A graph with one row of each field, on which the columns can be counted."""
    rows = {}
    for field in schema.fields:
        row = torch.zeros(field.shape, dtype=field.row.dtype, device="cpu")
        rows[field.key] = row if field.role == "context" else row.unsqueeze(field.dim)
    return Graphs.from_tensors(rows, schema)
