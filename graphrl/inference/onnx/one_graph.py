"""Stand-ins for a batch that holds one graph, whose sizes an exporter can leave open."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.data import Batch

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.rows import AgentRows
from graphrl.batching.collate import Graphs
from graphrl.batching.pyg import container, pointer_targets, pyg_storage
from graphrl.ragged.segments import Segments
from graphrl.specs.fields import GraphSchema, Key, as_key

Named = Mapping[Key, Tensor]
"""The inputs of a model, by their keys. The graph's fields have no prefix."""


class _AllRows(Segments):
    def __init__(self, total: int) -> None:
        self.count, self.total = 1, total
        self.all_rows = torch.arange(total)
        self.segment_ids = torch.zeros_like(self.all_rows)
        self.lengths = torch.full((1,), total, dtype=torch.int64)
        self.ptr = torch.cat([torch.zeros_like(self.lengths), self.lengths])

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(0, keepdim=True)


class OneGraph(Graphs):
    def __init__(self, schema: GraphSchema, inputs: Named) -> None:
        self.schema, self.batch_size, self.count = schema, torch.Size(), 1
        self.device = self.origin = torch.device("cpu")
        self.values, self.segments = {}, {}
        for field in schema.fields:
            value = inputs[field.key]
            self.values[field.key] = value.unsqueeze(0) if field.role == "context" else value
            if field.role != "context" and field.owner not in self.segments:
                self.segments[field.owner] = _AllRows(value.shape[field.dim])

    @cached_property
    def data(self) -> Batch:
        """For a user's encoder. It lacks what ``to_data_list`` reads, which cannot be traced."""
        data = container(self.schema.heterogeneous, True, pointer_targets(self.schema))
        for field in self.schema.fields:
            pyg_storage(data, field.owner)[field.key[-1]] = self.values[field.key]
        for node_type in self.schema.nodes:
            own, nodes = pyg_storage(data, node_type), self.segments[node_type]
            own.batch, own.ptr, own.num_nodes = nodes.segment_ids, nodes.ptr, nodes.total
        data._num_graphs = 1
        return data


class GivenAgents(AgentRows):
    """The agents of one group, without slots. All of them act."""

    def __init__(self, graph: OneGraph, group: AgentGroup, inputs: Named) -> None:
        self.graphs, self.group, self.chosen, self._inputs = graph, group, {}, inputs
        self.node = inputs[group.name, "node"] if isinstance(group, SlotGroup) else None
        self.graph = torch.zeros(1, dtype=torch.int64) if self.node is None else self.node * 0
        self.acts = torch.ones_like(self.graph, dtype=torch.bool)

    def read(self, *names: str) -> Tensor:
        value = self._inputs[as_key(self.group.key(*names))]
        return value.unsqueeze(0) if self.node is None else value
