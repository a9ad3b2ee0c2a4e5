"""The features that an expert would add to any graph, worked out from its spec.

They become one more float field of each node and edge type, and so are scaled like the others.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torchrl.data import Binary, Categorical, Unbounded

from graphrl.batching.graphs import Graphs
from graphrl.policy.gnn.distances import Paths
from graphrl.policy.scaling import is_amount
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import EdgeType, Field, GraphSchema, Key, RowType

DERIVED = ("differences", "relative", "distances", "shape", "pairs")
"""The kinds of derived feature. The last is worked out for each agent, in ``policy/pairs.py``."""

# These keep the number of columns in proportion to that of the fields.
_WIDEST_DIFFERENCE, _WIDEST_OFFSET, _MOST_MARKS, _MOST_LENGTHS = 32, 4, 8, 2

Columns = dict[RowType, list[Tensor]]
Marks = dict[str, Tensor]
"""By node type, ``[nodes, sets]`` flags. A set's nodes are all of one type."""


def amounts(fields: Sequence[Field], widest: int = _WIDEST_OFFSET) -> list[Field]:
    """The fields that hold a few quantities."""
    return [
        field
        for field in fields
        if is_amount(field.row) and field.row.dtype != torch.bool
        if len(field.shape) < 2 and field.row.shape.numel() <= widest
    ]


def is_point(shape: Sequence[int]) -> bool:
    """Two or three numbers may be coordinates."""
    return tuple(shape) in ((2,), (3,))


def comparable(first: Sequence[Field], second: Sequence[Field]) -> list[tuple[Field, Field]]:
    """The pairs of fields whose difference may mean something.

    Those are the fields of one name and, for a point without a namesake, the other points.
    """
    pairs = []
    for field in first:
        alike = [other for other in second if other.shape == field.shape]
        namesakes = [other for other in alike if other.key[-1] == field.key[-1]]
        pairs += [(field, other) for other in namesakes or alike * is_point(field.shape)]
    return pairs


def edge_lengths(schema: GraphSchema, keys: Collection[Key]) -> list[dict[EdgeType, Key]]:
    """For each name of an edge field with one quantity, its key in the edge types that have it."""
    by_name: dict[str, dict[EdgeType, Key]] = defaultdict(dict)
    for edge_type, fields in schema.edges.items():
        for field in amounts(fields, widest=1):
            if field.key in keys:
                by_name[field.key[-1]][edge_type] = field.key
    return list(by_name.values())[:_MOST_LENGTHS]


def as_columns(values: Tensor) -> Tensor:
    """``[rows, width]`` floats. Large integers keep their precision until they are subtracted."""
    values = values.reshape(values.shape[0], values.shape[1:].numel())
    if values.dtype in (torch.int64, torch.float64) and values.device.type != "mps":
        return values.double()
    return values.float()


def _with_length(offset: Tensor) -> list[Tensor]:
    if not is_point(offset.shape[1:]):
        return [offset]
    return [offset, (offset.square().sum(1, keepdim=True) + 1e-30).sqrt()]


def _flag_count(field: Field) -> int:
    """How many sets of nodes a field marks."""
    if field.row.dtype == torch.bool or isinstance(field.row, Binary):
        return field.row.shape.numel()
    if type(field.row) is Categorical and field.row.shape.numel() == 1:
        return field.row.space.n if field.row.space.n > 2 else 1
    return 0


def _flags(field: Field, values: Tensor) -> Tensor:
    values = values.reshape(values.shape[0], field.row.shape.numel())
    if (count := _flag_count(field)) == values.shape[1]:
        return values != 0
    return values == torch.arange(count, device=values.device)


class DerivedFields:
    """Works out the ``kinds`` of feature from the fields with the ``keys``.

    Attributes:
        fields: the new ones. Their names tell what went into them, so that equal ones share
            their statistics.
    """

    def __init__(self, schema: GraphSchema, kinds: Collection[str], keys: Collection[Key]) -> None:
        def known(fields: list[Field]) -> list[Field]:
            return [field for field in fields if field.key in keys]

        self._kinds = {*kinds} if schema.edges else {*kinds} - {"distances", "shape"}
        self._nodes = {name: known(fields) for name, fields in schema.nodes.items()}
        self._context, self._lengths = known(schema.context), edge_lengths(schema, keys)
        self._markers: list[Field] = []
        room = _MOST_MARKS
        for field in [*(f for f in self._context if f.target), *known(schema.fields)]:
            count = field.row.shape.numel() if field.role == "context" else _flag_count(field)
            is_marker = field.role == "node" or field.target is not None
            if is_marker and 0 < count <= room and field not in self._markers:
                self._markers.append(field)
                room -= count

        made_of = [sorted(self._kinds - {"pairs"}), [field.key for field in known(schema.fields)]]
        name = f"_derived_{zlib.crc32(repr(made_of).encode()):08x}"
        self.fields: list[Field] = []
        for owner, columns in self._columns(_blank(schema)).items():
            key = (owner if isinstance(owner, str) else "__".join(owner), name)
            row = Unbounded((sum(column.shape[1] for column in columns),))
            role = "node" if isinstance(owner, str) else "edge"
            self.fields.append(Field(row, key, role, owner))

    def __call__(self, graphs: Graphs) -> dict[Key, Tensor]:
        columns = self._columns(graphs) if self.fields else {}
        return {
            field.key: torch.cat([column.float() for column in columns[field.owner]], 1)
            for field in self.fields
            if field.owner is not None
        }

    def _columns(self, graphs: Graphs) -> Columns:
        columns: Columns = defaultdict(list)
        marks = list(self._marks(graphs))
        distances, directed = self._distances(graphs, marks, columns)
        if "relative" in self._kinds:
            for name, flags in marks:  # so that they are centred, and a rare one stands out
                columns[name].append(flags)
            for name in self._nodes:
                for offset in self._offsets(graphs, name, marks):
                    columns[name] += _with_length(offset)
                if name in distances:
                    rows = graphs.segments[name]
                    columns[name].append(distances[name] - rows.spread(rows.mean(distances[name])))
        if "differences" in self._kinds:
            for edge_type in graphs.schema.edges:
                for difference in self._differences(graphs, edge_type, directed):
                    columns[edge_type] += _with_length(difference)
        return columns

    def _marks(self, graphs: Graphs) -> Iterator[tuple[str, Tensor]]:
        """The flagged and the pointed-at nodes, as a node type and ``[nodes, sets]`` flags."""
        for field in self._markers:
            values = graphs.values[field.key]
            if field.role == "node":
                yield str(field.owner), _flags(field, values)
            else:
                nodes = graphs.segments[field.target]
                pointed = nodes.spread(values.reshape(graphs.count, field.row.shape.numel()))
                yield str(field.target), pointed == nodes.all_rows.unsqueeze(1)

    def _offsets(
        self, graphs: Graphs, name: str, marks: list[tuple[str, Tensor]]
    ) -> Iterator[Tensor]:
        """A node's values less those of its graph, of marked nodes, and of what it points at."""
        fields, rows = amounts(self._nodes[name]), graphs.segments[name]
        values = {field: as_columns(graphs.values[field.key]) for field in fields}
        for other_type, others in self._nodes.items():
            members = graphs.segments[other_type]
            everyone = torch.ones_like(members.all_rows, dtype=torch.bool).unsqueeze(1)
            sets = torch.cat([everyone, *(flags for of, flags in marks if of == other_type)], 1)
            for field, other in comparable(fields, amounts(others)):
                theirs = as_columns(graphs.values[other.key])
                weights = sets.to(theirs.dtype).unsqueeze(2)
                counts = add_rows(weights, members.segment_ids, graphs.count)
                sums = add_rows(weights * theirs.unsqueeze(1), members.segment_ids, graphs.count)
                centres, is_there = rows.spread(sums / counts.clamp(min=1)), rows.spread(counts > 0)
                yield from ((values[field].unsqueeze(1) - centres) * is_there).unbind(1)
        for place, field in enumerate(fields):
            for other in fields[:place]:
                if is_point(field.shape) and other.shape == field.shape:
                    yield values[field] - values[other]
        for field, other in comparable(fields, amounts(self._context)):
            yield values[field] - rows.spread(as_columns(graphs.values[other.key]))
        for pointer in self._nodes[name]:
            if pointer.target is None or pointer.row.shape.numel() > 1:
                continue
            pointed = graphs.values[pointer.key].reshape(-1)
            for field, other in comparable(fields, amounts(self._nodes[pointer.target])):
                theirs = as_columns(graphs.values[other.key])
                theirs = torch.cat([theirs, theirs.new_zeros(1, theirs.shape[1])])[pointed]
                yield (values[field] - theirs) * (pointed >= 0).unsqueeze(1)

    def _differences(
        self, graphs: Graphs, edge_type: EdgeType, distances: dict[str, Tensor]
    ) -> Iterator[Tensor]:
        """The values at an edge's source less those at its target."""
        ends = [amounts(self._nodes[name], _WIDEST_DIFFERENCE) for name in edge_type[::2]]
        pairs = [[as_columns(graphs.values[f.key]) for f in pair] for pair in comparable(*ends)]
        if distances:
            pairs.append([distances[name] for name in edge_type[::2]])
        sources, targets = graphs.edges(edge_type)
        for at_sources, at_targets in pairs:
            yield at_sources.index_select(0, sources) - at_targets.index_select(0, targets)

    def _distances(
        self, graphs: Graphs, marks: list[tuple[str, Tensor]], columns: Columns
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Add the distances to the ``columns``. Returns them, and those along the edges alone."""
        to_marks = "distances" in self._kinds and bool(marks)
        if not (to_marks or "shape" in self._kinds):
            return {}, {}
        paths, found, reached, directed = Paths(graphs), [], [], {}
        if to_marks:
            marked = torch.cat([_in_list(paths, graphs, *mark) for mark in marks], 1)
            found += [paths.to_nearest(marked, None, either_way) for either_way in (True, False)]
            reached.append(torch.cat(found, 1) < torch.inf)
            for keys in self._lengths:
                lengths = {edge_type: graphs.values[key] for edge_type, key in keys.items()}
                found.append(paths.to_nearest(marked, lengths, either_way=False))
            found = [_finite(paths, graphs.count, torch.cat(found, 1))]
            directed = paths.by_type(found[0][:, marked.shape[1] :])
        if "shape" in self._kinds:
            found += _to_the_ends(paths, graphs.count)
        distances = torch.cat(found, 1)
        for name, rows in paths.by_type(torch.cat([distances, *reached], 1)).items():
            columns[name].append(rows)
        return paths.by_type(distances), directed


def _in_list(paths: Paths, graphs: Graphs, node_type: str, flags: Tensor) -> Tensor:
    """The ``flags`` of one type, with false for the nodes of the others."""
    pieces = {
        name: flags.new_zeros(graphs.segments[name].total, flags.shape[1]) for name in paths.first
    }
    return torch.cat(list((pieces | {node_type: flags}).values()))


def _largest(paths: Paths, count: int, values: Tensor) -> Tensor:
    """For each node, the largest of the ``[nodes, columns]`` values in its graph, or else 0."""
    index = paths.graph.unsqueeze(1).expand_as(values)
    largest = values.new_zeros(count, values.shape[1]).scatter_reduce(0, index, values, "amax")
    return largest.index_select(0, paths.graph)


def _finite(paths: Paths, count: int, distances: Tensor) -> Tensor:
    """A node without a path counts as far as the farthest that has one."""
    has_path = distances < torch.inf
    return distances.where(has_path, _largest(paths, count, distances.where(has_path, 0)))


def _to_the_ends(paths: Paths, count: int) -> list[Tensor]:
    """The hops to two opposite ends of the graph, and to the farther. A central node is near both.

    Each search starts from the nodes that the one before found farthest, and the first from those
    of the highest degree. Tied nodes all count, so their order does not matter.
    """
    far, found = paths.degree().unsqueeze(1), []
    for _ in range(3):
        hops = paths.to_nearest(far == _largest(paths, count, far), None, either_way=True)
        far = hops.where(hops < torch.inf, -1)
        found.append(_finite(paths, count, hops))
    return [*found[1:], torch.maximum(*found[1:])]


def _blank(schema: GraphSchema) -> Graphs:
    """A graph with one row of each field, on which the columns can be counted."""
    rows = {field.key: torch.zeros(field.shape, dtype=field.row.dtype) for field in schema.fields}
    for field in schema.fields:
        if field.role != "context":
            rows[field.key] = rows[field.key].unsqueeze(field.dim)
    return Graphs.from_tensors(rows, schema)
