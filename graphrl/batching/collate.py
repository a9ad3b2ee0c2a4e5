"""Concatenate graphs into one mega-graph: a gather per field, plus an offset."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch_geometric.data import Batch

from graphrl.batching.pyg import NodeOffset, container, pointer_targets, pyg_storage
from graphrl.ragged.kernels import add_to_segments, totals_ahead
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.ragged.trust import must_check
from graphrl.specs.columns import read_columns
from graphrl.specs.fields import EdgeType, Field, GraphSchema, Key, Owner, as_array
from graphrl.specs.validation import check_each, count_rows, references_fit


class Graphs:
    """A batch of graphs with their rows concatenated in row-major order.

    Attributes:
        values: each field by key; node references point at rows of the whole batch.
        segments: for each node and edge type, how its rows split into graphs.
        origin: the device of the steps that they were read from.
    """

    values: dict[Key, Tensor]
    segments: dict[Owner, Segments]

    def __init__(self, schema: GraphSchema, stack: FlatStack, check_values: bool = False) -> None:
        """``check_values`` also refuses NaN and values out of range, which syncs a GPU."""
        self.schema = schema
        self.batch_size = stack.batch_size
        self.count = self.batch_size.numel()
        self._stack = stack
        if stack.batch_size or not self._read_lone_graph():
            self.segments = self._split_rows()
            self.values = {field.key: self._gather(field) for field in schema.fields}
        if must_check():
            for field in schema.fields:
                self._check(field, check_values)
        if self.count > 1:
            for field in schema.fields:
                shift_references(field, self.values[field.key], self.segments)
        self.device = self.origin = self.values[schema.fields[0].key].device

    @cached_property
    def _columns(self) -> dict[Key, Tensor]:
        return read_columns(self.schema, self._stack)

    @cached_property
    def _fresh(self) -> bool:
        """Whether single steps were concatenated just now, so that rows need no second copy."""
        stack = self._stack
        single = stack.position is not None and not any(stack.ndims)
        return single and not any(isinstance(v, Ragged) for v in stack.tds[0].values(True, True))

    def _read_lone_graph(self) -> bool:
        """A plain graph needs no packing. False for any other, and for one with a fault."""
        given = {field.key: self._stack.tds[0].get(field.key, None) for field in self.schema.fields}
        if any(type(value) is not Tensor for value in given.values()):
            return False
        try:
            counts = count_rows(self.schema, given)
        except ValueError:
            return False
        device = given[self.schema.fields[0].key].device
        self.segments = {owner: Segments.one(count, device) for owner, count in counts.items()}
        self.values = {
            key: own.detach().clone(memory_format=torch.contiguous_format)
            for key, own in given.items()
        }
        for field in self.schema.context:
            self.values[field.key] = given[field.key].unsqueeze(0).clone()
        return True

    def with_values(self, values: dict[Key, Tensor]) -> Graphs:
        """The same graphs, with other values in some fields."""
        changed = copy.copy(self)
        vars(changed).pop("data", None)
        changed.values = self.values | values
        return changed

    def edges(self, edge_type: EdgeType) -> Tensor:
        return self.values[self.schema.edge_index[edge_type].key]

    def to(self, device: torch.device) -> Graphs:
        if device == self.device:
            return self
        moved = self.with_values({key: value.to(device) for key, value in self.values.items()})
        moved.device = device
        moved.segments = {
            owner: Segments(rows.lengths.to(device), rows.total)
            for owner, rows in self.segments.items()
        }
        return moved

    def _split_rows(self) -> dict[Owner, Segments]:
        lengths: dict[Owner, Tensor] = {}
        for field in self.schema.fields:
            column = self._columns[field.key]
            if isinstance(column, Ragged) and field.owner not in lengths:
                lengths[field.owner] = column.lengths().flatten()
            elif isinstance(column, Ragged) and must_check():
                if not torch.equal(column.lengths().flatten(), lengths[field.owner]):
                    self._blame()
        totals = totals_ahead(list(lengths.values()))
        return dict(zip(lengths, map(Segments, lengths.values(), totals), strict=True))

    def _gather(self, field: Field) -> Tensor:
        column = self._columns[field.key]
        if not isinstance(column, Ragged):
            return column.reshape(self.count, *field.shape).clone()
        store, index = store_and_index(column)
        index = index.flatten()
        if self._fresh and store.count == self.count > 1:
            if torch.equal(index, torch.arange(self.count, device=index.device)):
                return store.values
        return store.gather(index, self.segments[field.owner])

    def _check(self, field: Field, check_values: bool) -> None:
        # A reference past its own graph would silently reach into a neighbour.
        if not references_fit(field, self.values[field.key], self.segments):
            self._blame()
        if check_values:
            try:
                field.check(as_array(self.values[field.key]), field.label)
            except ValueError:
                self._blame()

    def _blame(self) -> NoReturn:
        check_each(self.schema, self._columns, self.batch_size)
        raise RuntimeError("The batch failed a check that each of its graphs passes.")

    @cached_property
    def data(self) -> Batch:
        """The PyG batch, with the bookkeeping that ``to_data_list`` reads."""
        schema = self.schema
        data = container(schema.heterogeneous, True, pointer_targets(schema))
        device = self.device
        zeros = torch.zeros(self.count, dtype=torch.int64, device=device)
        slices: dict[Any, Any] = {}
        increments: dict[Any, Any] = {}
        for field in schema.fields:
            name, nested = field.key[-1], len(field.key) > 1
            pyg_storage(data, field.owner)[name] = self.values[field.key]
            if field.role == "context":
                bounds = torch.arange(self.count + 1, device=device)
            else:
                bounds = self.segments[field.owner].ptr
            increment = self._increment(field, zeros)
            if nested:
                slices.setdefault(field.owner, {})[name] = bounds
                increments.setdefault(field.owner, {})[name] = increment
            else:
                slices[name], increments[name] = bounds, increment
        for node_type, fields in schema.nodes.items():
            nodes = self.segments[node_type]
            own = data[node_type] if schema.heterogeneous else data.stores[0]
            own.batch, own.ptr = nodes.segment_ids, nodes.ptr
            if all(field.key[-1] != "x" for field in fields):  # else PyG guesses from names
                own.num_nodes, own._num_nodes = nodes.total, nodes.lengths.tolist()
        data._num_graphs, data._slice_dict, data._inc_dict = self.count, slices, increments
        return data

    def _increment(self, field: Field, zeros: Tensor) -> Tensor:
        """What was added to a field in each graph, in the form in which PyG records that."""
        if field.role == "edge_index":
            of_sources = self.segments[field.ends[0]].ptr[:-1]
            if len(field.key) == 1:  # in a graph without types
                return of_sources
            of_targets = self.segments[field.ends[1]].ptr[:-1]
            return torch.stack([of_sources, of_targets], 1).unsqueeze(-1)
        if field.target is not None:
            return self.segments[field.target].ptr[:-1].as_subclass(NodeOffset)
        return zeros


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
