"""Concatenate graphs into one mega-graph: a gather per field, plus an offset."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torch import Tensor
from torch_geometric.data import Batch

from graphrl.batching.packing import pack_distinct
from graphrl.batching.pyg import NodeOffset, container, store_of
from graphrl.ragged.segments import Segments
from graphrl.ragged.tensor import Ragged, chunks, store_and_index
from graphrl.specs.fields import Field, GraphSchema, Key, as_array
from graphrl.specs.stacks import FlatStack, check_columns, check_graphs


class Graphs:
    """A batch of graphs with their rows concatenated in row-major order.

    Attributes:
        values: each field by key; node references point at rows of the whole batch.
        segments: for each node and edge type, how its rows split into graphs.
        origin: the device of the steps that they were read from.
    """

    def __init__(self, schema: GraphSchema, stack: FlatStack) -> None:
        self.schema = schema
        self.batch_size = stack.batch_size
        self.count = self.batch_size.numel()
        # Single steps are concatenated just now, so their rows need no second copy.
        single = stack.position is not None and not any(stack.ndims)
        self._fresh = single and not any(
            isinstance(leaf, Ragged) for leaf in stack.tds[0].values(True, True)
        )
        self.columns = {field.key: stack.column(field) for field in schema.fields}
        self.segments: dict[Any, Segments] = {}
        self.values: dict[Key, Tensor] = {f.key: self._gather(f) for f in schema.fields}
        for field in schema.fields:
            self._offset(field)
        self.device = self.origin = self.values[schema.fields[0].key].device

    def to(self, device: torch.device) -> Graphs:
        if device == self.device:
            return self
        moved = copy.copy(self)
        vars(moved).pop("data", None)
        moved.device = device
        moved.values = {key: value.to(device) for key, value in self.values.items()}
        moved.segments = {k: Segments(rows.lengths.to(device)) for k, rows in self.segments.items()}
        return moved

    def _gather(self, field: Field) -> Tensor:
        column = self.columns[field.key]
        if field.role == "context":
            return column.reshape(self.count, *field.shape).clone()
        store, index = store_and_index(column)  # type: ignore[arg-type]
        index = index.reshape(self.count)
        lengths = store.lengths(index)
        if field.owner not in self.segments:
            self.segments[field.owner] = Segments(lengths)
        elif not torch.equal(lengths, self.segments[field.owner].lengths):
            self._blame()
        if self._fresh and not (field.dim or field.target) and store.count == self.count > 1:
            if torch.equal(index, torch.arange(self.count, device=index.device)):
                return store.values
        return store.gather(index, self.segments[field.owner])

    def _offset(self, field: Field) -> None:
        # A reference past its own graph would silently reach into a neighbour, so check each.
        value = self.values[field.key]
        if not value.numel():
            return
        if field.role == "edge_index":
            edges, (source, _, target) = self.segments[field.owner], field.owner
            ends = (
                [(value, source)] if source == target else zip(value, (source, target), strict=True)
            )
            for rows, node_type in ends:
                nodes = self.segments[node_type]
                if not edges.all_within(rows, nodes.lengths):
                    self._blame()
                rows += edges.spread(nodes.ptr)
        elif field.target is not None:
            nodes = self.segments[field.target]
            start, size = nodes.ptr[:-1], nodes.lengths
            if field.role != "context":
                start, size = map(self.segments[field.owner].spread, (start, size))
            rows = value.movedim(0, -1)
            if ((rows < -1) | (rows >= size)).any():
                self._blame()
            rows += start * (rows >= 0)

    def _blame(self) -> NoReturn:
        check_columns(self.schema, self.columns, self.batch_size)
        raise RuntimeError("The batch failed a check that each of its graphs passes.")

    def check_values(self) -> None:
        """Also refuse NaN and values outside their spec's range."""
        for field in self.schema.fields:
            try:
                field.check(as_array(self.values[field.key]), field.label)
            except ValueError:
                self._blame()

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
            store_of(data, field.owner)[name] = self.values[field.key]
            if field.role == "context":
                bounds = torch.arange(self.count + 1, device=device)
            else:
                bounds = self.segments[field.owner].ptr
            increment = zeros
            if field.role == "edge_index":
                starts = [self.segments[end].ptr[:-1] for end in field.owner[::2]]
                increment = torch.stack(starts, 1).unsqueeze(-1) if nested else starts[0]
            elif field.target is not None:
                increment = self.segments[field.target].ptr[:-1].as_subclass(NodeOffset)
            (slices.setdefault(field.owner, {}) if nested else slices)[name] = bounds
            (increments.setdefault(field.owner, {}) if nested else increments)[name] = increment
        for node_type, fields in schema.nodes.items():
            nodes = self.segments[node_type]
            store = data[node_type] if schema.heterogeneous else data.stores[0]
            store.batch, store.ptr = nodes.owner, nodes.ptr
            if all(field.key[-1] != "x" for field in fields):  # else PyG guesses from names
                store.num_nodes, store._num_nodes = nodes.total, nodes.lengths.tolist()
        data._num_graphs, data._slice_dict, data._inc_dict = self.count, slices, increments
        return data


def packed_fields(schema: GraphSchema, graphs: FlatStack) -> dict[Key, Tensor]:
    """A checked copy of each field, with equal elements once. No whole mega-graph is built."""
    try:
        columns = {field.key: _packed_field(graphs, field) for field in schema.fields}
        flat = TensorDict(columns, graphs.batch_size).reshape(graphs.batch_size.numel())
        ragged = [leaf for leaf in flat.values(True, True) if isinstance(leaf, Ragged)]
        # Packed values were checked on their way in, and reading them again would sync a GPU.
        was_packed = isinstance(graphs.first(schema.fields[0].key), Ragged)
        for chunk in chunks(ragged):
            some = Graphs(schema, FlatStack.of(flat[chunk]))
            if not was_packed:
                some.check_values()
    except Exception:
        check_graphs(schema, graphs)  # this names the field, and the graph by its place among all
        raise
    return columns


def _packed_field(graphs: FlatStack, field: Field) -> Tensor:
    if field.role == "context":
        return graphs.column(field).clone()
    stack = graphs.child(field.key[:-1])
    return pack_distinct(stack, stack.entries(field.key[-1]), field.dim)


def pointer_targets(schema: GraphSchema) -> dict[tuple[Any, str], Any]:
    return {
        (field.owner if schema.heterogeneous else None, field.key[-1]): field.target
        for field in schema.fields
        if field.target is not None
    }
