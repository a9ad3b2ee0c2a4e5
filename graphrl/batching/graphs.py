"""The mega-graph: many graphs with their rows end to end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from graphrl.batching.collate import collate
from graphrl.batching.pyg import read_pyg, write_pyg
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.specs.columns import graphs_under, read_steps
from graphrl.specs.fields import EdgeType, GraphSchema, Key, Owner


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
        """``check`` covers lengths and node numbers. ``values`` adds NaN and the specs' ranges."""
        return cls(schema, *collate(schema, stack, check, values), stack.batch_size)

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

    def to(self, device: torch.device) -> Graphs:
        if device == self.device:
            return self
        values = {key: value.to(device) for key, value in self.values.items()}
        segments = {
            owner: Segments(rows.lengths.to(device), rows.total)
            for owner, rows in self.segments.items()
        }
        return replace(self, values=values, segments=segments)

    def to_pyg(self) -> Batch:
        """A new PyG batch that shares these tensors."""
        return write_pyg(self.schema, self.values, self.segments)
