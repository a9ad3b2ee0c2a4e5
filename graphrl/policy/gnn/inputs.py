"""What the default GNN reads of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from graphrl.batching.pyg import pyg_storage
from graphrl.policy.gnn.adjacency import Adjacency
from graphrl.policy.reuse import once
from graphrl.ragged.segments import Segments
from graphrl.specs.fields import EdgeType, GraphSchema, Key, Owner


class Route(NamedTuple):
    """One direction in which messages travel over an edge type."""

    edge_type: EdgeType
    source: str
    target: str
    reversed: bool


@dataclass
class Inputs:
    """A mega-graph. Unlike PyG's containers, it costs nothing to build and to read.

    Attributes:
        sizes: the number of nodes of each type.
        batch: the graph of each node; None in a lone graph.
        segments: how the rows of each type split into graphs, if that is known.
    """

    schema: GraphSchema
    values: Mapping[Key, Tensor]
    sizes: dict[str, int]
    batch: dict[str, Tensor | None]
    segments: Mapping[Owner, Segments] | None = None

    @classmethod
    def of_rows(
        cls, schema: GraphSchema, values: Mapping[Key, Tensor], segments: Mapping[Owner, Segments]
    ) -> Inputs:
        sizes = {name: segments[name].total for name in schema.nodes}
        batch: dict[str, Tensor | None] = {n: segments[n].segment_ids for n in schema.nodes}
        return cls(schema, values, sizes, batch, segments)

    @classmethod
    def of_data(cls, schema: GraphSchema, data: Data | HeteroData) -> Inputs:
        stores = {field.key: pyg_storage(data, field.owner) for field in schema.fields}
        values = {key: store[key[-1]] for key, store in stores.items() if key[-1] in store}
        sizes = {name: values[fields[0].key].shape[0] for name, fields in schema.nodes.items()}
        batch = {name: getattr(pyg_storage(data, name), "batch", None) for name in schema.nodes}
        return cls(schema, values, sizes, batch)

    @cached_property
    def count(self) -> int:
        """The number of graphs."""
        if self.segments is not None:
            return next(iter(self.segments.values())).count
        if self.schema.context:
            return self.values[self.schema.context[0].key].shape[0]
        batches = [batch for batch in self.batch.values() if batch is not None and len(batch)]
        return max((int(batch.max()) + 1 for batch in batches), default=1)

    def find_segments(self) -> Mapping[Owner, Segments] | None:
        """None if the rows do not come graph by graph, or if one graph points into another."""
        if self.segments is not None:
            return self.segments
        graph_of: dict[Owner, Tensor] = {}
        for name, fields in self.schema.nodes.items():
            batch, device = self.batch[name], self.values[fields[0].key].device
            alone = torch.zeros(self.sizes[name], dtype=torch.int64, device=device)
            graph_of[name] = alone if batch is None else batch.long()
        for edge_type in self.schema.edges:
            sources, targets = self.edge_index(edge_type)
            graph_of[edge_type] = graph_of[edge_type[0]].index_select(0, sources)
            if not torch.equal(
                graph_of[edge_type], graph_of[edge_type[2]].index_select(0, targets)
            ):
                return None
        if any((graphs[1:] < graphs[:-1]).any() for graphs in graph_of.values()):
            return None
        for field in self.schema.fields:
            if field.target is not None:
                rows = self.values[field.key]
                used = (rows >= 0).nonzero(as_tuple=True)
                own = used[0] if field.owner is None else graph_of[field.owner][used[0]]
                if not torch.equal(graph_of[field.target][rows[used]], own):
                    return None
        return {
            owner: Segments.from_segment_ids(own, self.count) for owner, own in graph_of.items()
        }

    def edge_index(self, edge_type: EdgeType) -> Tensor:
        return self.values[self.schema.edge_index[edge_type].key]

    def adjacency(self, route: Route) -> Adjacency:
        edges = self.edge_index(route.edge_type)
        sizes = self.sizes[route.source], self.sizes[route.target]
        return once(
            f"adjacency {route.reversed}",
            [edges],
            lambda: Adjacency(edges.flip(0) if route.reversed else edges, *sizes),
        )

    def at_nodes(self, per_graph: Tensor, node_type: str) -> Tensor:
        """Each graph's row, in a form that can be added to its nodes."""
        batch = self.batch[node_type]
        return per_graph if batch is None else per_graph.index_select(0, batch)
