"""The mega-graph: many graphs with their rows end to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from graphrl.batching.pyg import read_pyg, write_pyg
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.ragged.unpacked import Unpacked
from graphrl.specs.convert import graphs_under, read_columns, read_steps
from graphrl.specs.fields import EdgeType, Field, GraphSchema, Key, Owner
from graphrl.specs.validation import (
    check_references,
    check_values,
    count_rows,
    count_rows_of_each,
    names_nodes,
    split_rows,
)


@dataclass(frozen=True, eq=False)
class Graphs:
    """A batch of graphs. One graph is a batch of one.

    Attributes:
        values: each field by its key. A node or edge field is ``[rows, *shape]``, ``edge_index``
            is ``[2, edges]``, and context is ``[graphs, *shape]``. Edges and ``NodeIndex`` fields
            name nodes by their row in the whole batch.
        segments: for each node and edge type, how its rows split into graphs.
        batch_size: the shape of the steps that the graphs came from, in row-major order.
    """

    schema: GraphSchema
    values: Mapping[Key, Tensor]
    segments: Mapping[Owner, Segments]
    batch_size: torch.Size

    @classmethod
    def from_steps(
        cls, steps: TensorDictBase, schema: GraphSchema, key: Key, *, check: bool = True
    ) -> Graphs:
        """The graphs under ``key``. ``check=False`` is for steps that have been read before."""
        stack = graphs_under(read_steps(steps, schema, key), schema, key)
        return cls.from_stack(stack, schema, check=check)

    @classmethod
    def from_stack(
        cls, stack: FlatStack, schema: GraphSchema, *, check: bool = True, values: bool = False
    ) -> Graphs:
        """``check`` covers lengths and node numbers. ``values`` adds NaN and the specs' ranges.

        Each check waits for a GPU, so the caller says which are needed.
        """
        graphs = _copy_lone_graph(schema, stack) or _gather(schema, stack, check)
        return graphs._join(checks_nodes=check, checks_values=check and values)

    @classmethod
    def from_arrays(
        cls,
        graphs: Sequence[Mapping[Key, np.ndarray]],
        schema: GraphSchema,
        batch_size: torch.Size | None = None,
        *,
        check: bool = True,
        previous: Graphs | None = None,
    ) -> Graphs:
        """A copy of graphs as ``to_arrays`` gives them. ``check=False`` checks only their shapes.

        ``batch_size`` is ``[len(graphs)]`` by default. Where the sizes are those of the
        ``previous`` graphs, their segments are used again.
        """
        batch_size = torch.Size([len(graphs)]) if batch_size is None else batch_size
        known = previous.segments if previous else {}
        counts, values, segments = count_rows_of_each(schema, graphs, batch_size), {}, {}
        for field in schema.fields:
            arrays = [graph[field.key] for graph in graphs]
            if field.role == "context":
                rows = np.array(arrays)
            else:
                rows = np.concatenate(arrays, field.dim) if len(arrays) > 1 else arrays[0].copy()
            values[field.key] = torch.from_numpy(np.ascontiguousarray(rows))
            if field.row.dtype == torch.bfloat16:  # NumPy carried it as float32
                values[field.key] = values[field.key].bfloat16()
        for owner, lengths in counts.items():
            if owner in known and known[owner].lengths.tolist() == lengths:
                segments[owner] = known[owner]
            else:
                segments[owner] = Segments(torch.from_numpy(np.array(lengths)), sum(lengths))
        unjoined = cls(schema, values, segments, batch_size)
        return unjoined._join(checks_nodes=check, checks_values=check)

    def _join(self, *, checks_nodes: bool, checks_values: bool) -> Graphs:
        """Finish new copies in place: so far, their nodes count from each graph's first."""
        if checks_values:
            check_values(self.schema, self.values, self.segments, self.batch_size)
        if checks_nodes:  # a node past its own graph would silently be one of the next
            check_references(self.schema, self.values, self.segments, self.batch_size)
        if self.count > 1:
            for field in filter(names_nodes, self.schema.fields):
                shift_references(field, self.values[field.key], self.segments)
        return self

    @classmethod
    def from_tensors(cls, tensors: Mapping[Key, Tensor], schema: GraphSchema) -> Graphs:
        """One graph, unchecked. It reads no value, so an exporter can leave the sizes open."""
        values, segments = {}, {}
        for field in schema.fields:
            value = tensors[field.key]
            values[field.key] = value.unsqueeze(0) if field.role == "context" else value
            if field.role != "context" and field.owner not in segments:
                segments[field.owner] = Segments.one(value.shape[field.dim], value.device)
        return cls(schema, values, segments, torch.Size())

    @classmethod
    def from_pyg(cls, data: Data | HeteroData, schema: GraphSchema) -> Graphs:
        """The rows keep their order, so only the ``segment_ids`` say which graph each is in."""
        values, segments = read_pyg(data, schema)
        count = next(iter(segments.values())).count
        return cls(schema, values, segments, torch.Size([count]))

    @property
    def count(self) -> int:
        return self.batch_size.numel()

    @property
    def device(self) -> torch.device:
        return self.values[self.schema.fields[0].key].device

    def edges(self, edge_type: EdgeType) -> Tensor:
        return self.values[self.schema.edge_index[edge_type].key]

    def with_values(self, values: Mapping[Key, Tensor]) -> Graphs:
        """The same graphs, with other values in some fields."""
        return replace(self, values={**self.values, **values})

    def _local_rows(self, field: Field) -> Tensor:
        """A field's values, with nodes that count from each graph's first again."""
        rows = self.values[field.key]
        if names_nodes(field) and self.count > 1:
            rows = rows.clone()
            shift_references(field, rows, self.segments, back=True)
        return rows

    def split(self) -> list[Graphs]:
        """Each graph by itself. Their rows must come graph by graph."""
        pieces = {}
        for field in self.schema.fields:
            rows = self._local_rows(field)
            if field.role == "context":
                pieces[field.key] = rows.unbind()
            else:
                lengths = self.segments[field.owner].lengths.tolist()
                pieces[field.key] = rows.split(lengths, field.dim)
        by_graph = ({key: rows[n] for key, rows in pieces.items()} for n in range(self.count))
        return [Graphs.from_tensors(tensors, self.schema) for tensors in by_graph]

    def to(self, device: torch.device) -> Graphs:
        if device == self.device:
            return self
        values = {key: value.to(device) for key, value in self.values.items()}
        segments = {
            owner: Segments(rows.lengths.to(device), rows.total)
            for owner, rows in self.segments.items()
        }
        return replace(self, values=values, segments=segments)

    def to_ragged(self, previous: Mapping[Key, Tensor] | None = None) -> dict[Key, Tensor]:
        """Each field as steps hold it: ``Ragged``, or dense for context. It may share the tensors.

        A field that equals the one in ``previous`` shares its store, so that a rollout holds an
        unchanging field once.
        """
        fields: dict[Key, Tensor] = {}
        for field in self.schema.fields:
            rows = self._local_rows(field)
            if field.role == "context":
                fields[field.key] = rows.reshape((*self.batch_size, *field.shape))
                continue
            store = Store(rows, self.segments[field.owner].ptr, field.dim)
            column = wrap(reuse_store(store, previous.get(field.key) if previous else None))
            fields[field.key] = (
                column if len(self.batch_size) == 1 else column.view(self.batch_size)
            )
        return fields

    def to_pyg(self) -> Batch:
        """A new PyG batch that shares these tensors."""
        return write_pyg(self.schema, self.values, self.segments)


def _copy_lone_graph(schema: GraphSchema, stack: FlatStack) -> Graphs | None:
    """A plain graph needs no packing. None for any other, and for one with a fault."""
    if stack.batch_size:
        return None
    tensors = {field.key: stack.tds[0].get(field.key, None) for field in schema.fields}
    tensors = {k: t.plain() if isinstance(t, Unpacked) else t for k, t in tensors.items()}
    if any(type(tensor) is not Tensor for tensor in tensors.values()):
        return None
    try:
        count_rows(schema, tensors)
    except ValueError:
        return None
    for field in schema.fields:
        tensor = tensors[field.key] if field.role == "context" else tensors[field.key].detach()
        tensors[field.key] = tensor.clone(memory_format=torch.contiguous_format)
    return Graphs.from_tensors(tensors, schema)


def _gather(schema: GraphSchema, stack: FlatStack, check: bool) -> Graphs:
    """Copy each field's rows. ``check`` makes sure that the fields of a type agree in length."""
    columns = read_columns(schema, stack)
    values, segments = {}, split_rows(schema, columns, stack.batch_size, check)
    for field in schema.fields:
        column = columns[field.key]
        if not isinstance(column, Ragged):
            values[field.key] = column.reshape(stack.batch_size.numel(), *field.shape).clone()
            continue
        store, index = store_and_index(column)
        index = index.flatten()
        # Plain steps were concatenated just now, so if they are in order, that copy will do.
        is_copy = stack.position is not None and not stack.is_packed(field.key)
        if is_copy and index.equal(torch.arange(store.count, device=index.device)):
            values[field.key] = store.values
        else:
            values[field.key] = store.gather(index, segments[field.owner])
    return Graphs(schema, values, segments, stack.batch_size)


def shift_references(
    field: Field, rows: Tensor, segments: Mapping[Owner, Segments], back: bool = False
) -> None:
    """Make a field that names nodes of its own graph name rows of the batch, or undo that."""
    if not rows.numel():
        return
    for nodes, node_type in field.references(rows):
        starts = -segments[node_type].ptr if back else segments[node_type].ptr
        if field.role == "edge_index":
            segments[field.owner].add_to(nodes, starts)
        elif field.role == "context":
            nodes += starts[:-1] * (nodes >= 0)
        else:
            nodes += segments[field.owner].spread(starts) * (nodes >= 0)


def reuse_store(store: Store, previous: Tensor | None) -> Store:
    """The store of ``previous`` if that has the same content, and else ``store``."""
    if isinstance(previous, Ragged):
        known = store_and_index(previous)[0]
        if known.offsets.equal(store.offsets) and known.values.equal(store.values):
            return known
    return store
