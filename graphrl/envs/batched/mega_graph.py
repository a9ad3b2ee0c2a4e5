"""Cut an observed mega-graph into one packed graph per instance: the inverse of batching."""

from __future__ import annotations

from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from graphrl.batching.packer import Packer
from graphrl.envs.base import element_array
from graphrl.ragged.kernels import is_sorted_below, split_edges
from graphrl.ragged.segments import Segments
from graphrl.ragged.tensor import Ragged
from graphrl.specs.convert import check_names, flatten_graph
from graphrl.specs.fields import (
    EdgeType,
    Field,
    GraphSchema,
    Key,
    Owner,
    RowFormat,
    as_array,
    reshaped,
)
from graphrl.specs.networkx_graphs import read_networkx
from graphrl.specs.validation import check_joined, count_rows


def to_tensor(value: Any, values: RowFormat, name: str, device: torch.device) -> Tensor:
    """A checked copy in the spec's dtype, by the rules of ``RowFormat.convert``."""
    dtype = values.row.dtype
    if not (isinstance(value, Tensor) and (value.dtype == dtype or dtype.is_floating_point)):
        value = torch.from_numpy(values.convert(value, name))
    return value.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def per_instance(
    value: Any, values: RowFormat, name: str, count: int, device: torch.device, checks: bool
) -> Tensor:
    """An entry that has a row for each instance."""
    tensor = reshaped(to_tensor(value, values, name, device), (count, *values.shape), name)
    if checks and (tensor.is_cpu or values.has_fault(tensor)):
        values.check(as_array(tensor), name)
    return tensor


def _from_networkx(graph: nx.Graph, schema: GraphSchema) -> dict[Key, Any]:
    if list(graph) != list(range(len(graph))):
        raise ValueError(
            "A BatchedGraphEnv gets rows in its actions, so the nodes of its NetworkX graph must "
            "be 0, 1, 2 and so on, in order. nx.disjoint_union_all numbers them so."
        )
    batch = list(nx.get_node_attributes(graph, "batch").values())
    return read_networkx(graph, schema)[0] | {("batch",): batch or None}


class MegaGraph:
    """What one call of ``observe`` showed.

    Attributes:
        fields: each field with one element per instance, and with rows counted from its first.
        values: the same, with the instances' rows concatenated.
        segments: for each node and edge type, how its rows split into instances.
        edge_order: for edge types that came out of order, the author's column of each edge.
    """

    def __init__(
        self, packer: Packer, graph: Any, count: int, device: torch.device, checks: bool
    ) -> None:
        schema = packer.schema
        self.schema, self.count, self.device = schema, count, device
        self._checks = checks
        self.batch_size, self.origin = torch.Size([count]), device
        self.segments: dict[Owner, Segments] = {}
        self.edge_order: dict[Owner, Tensor] = {}
        given = (
            _from_networkx(graph, schema) if isinstance(graph, nx.Graph) else flatten_graph(graph)
        )
        batches = {name: self._take_batch(given, name) for name in schema.nodes}
        check_names(schema, given)
        rows = {field.key: self._copy(field, given.get(field.key, ())) for field in schema.fields}
        counts = check_joined(schema, rows) if checks else count_rows(schema, rows, joined=True)
        for node_type, batch in batches.items():
            self._split_nodes(node_type, batch, counts[node_type])
        for field in schema.fields:
            if field.role == "edge_index":
                rows[field.key] = self._local_edges(field, rows[field.key])
            elif field.owner in self.edge_order:
                rows[field.key] = rows[field.key][self.edge_order[field.owner]]
            if field.target is not None:
                rows[field.key] = self._local_references(field, rows[field.key])
        offsets = {owner: segments.ptr for owner, segments in self.segments.items()}
        self.values, self.fields = rows, packer.pack_rows(rows, offsets)

    def edges(self, edge_type: EdgeType) -> Tensor:
        field = self.schema.edge_index[edge_type]
        starts = torch.stack([self.segments[end].ptr for end in field.ends])
        return self.values[field.key] + starts[:, self.segments[edge_type].segment_ids]

    def replace(self, key: Key, field: Tensor) -> None:
        self.fields[key] = field
        self.values[key] = field.concat() if isinstance(field, Ragged) else field

    def _take_batch(self, given: dict[Key, Any], node_type: str) -> Any:
        path = self.schema.nodes[node_type][0].key[:-1]
        given.pop((*path, "ptr"), None)
        return given.pop((*path, "batch"), None)

    def _copy(self, field: Field, given: Any) -> Tensor:
        value = to_tensor(given, field, field.label, self.device)
        if field.role == "context":
            return reshaped(value, (self.count, *field.shape), field.label)
        return field.as_rows(value)

    def _split_nodes(self, node_type: str, given: Any, rows: int) -> None:
        if given is None and rows:
            raise ValueError(f"The {node_type!r} rows need 'batch': the instance of each.")
        batch = torch.as_tensor(() if given is None else given)
        if batch.shape != (rows,) or (batch.is_floating_point() and batch.frac().any()):
            raise ValueError(f"'batch' must hold an int for each of the {rows} {node_type!r} rows.")
        batch = batch.to(self.device, torch.int64, copy=True)
        if not is_sorted_below(batch, self.count):  # always, as compiled loops rely on it
            raise ValueError(f"'batch' must be sorted and within 0..{self.count - 1}.")
        self.segments[node_type] = Segments.from_segment_ids(batch, self.count)

    def _local_edges(self, field: Field, edges: Tensor) -> Tensor:
        source, target = field.ends
        nodes = self.segments[source]
        if (split := split_edges(edges, nodes, self.segments[target])) is not None:
            self.segments[field.owner] = split
            return edges
        instance = nodes.segment_ids.take(edges[0])
        if (instance.diff() < 0).any():
            instance, self.edge_order[field.owner] = instance.sort(stable=True)
            edges = edges[:, self.edge_order[field.owner]]
        self.segments[field.owner] = Segments.from_segment_ids(instance, self.count)
        edges[0] -= nodes.ptr.take(instance)
        edges[1] = self._local_rows(field, edges[1], self.segments[target], instance)
        return edges

    def _local_references(self, field: Field, rows: Tensor) -> Tensor:
        if field.role == "context":
            instance = torch.arange(self.count, device=self.device)
        else:
            instance = self.segments[field.owner].segment_ids
        instance = instance.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
        used, nodes = rows != -1, self.segments[field.target]
        rows[used] = self._local_rows(field, rows[used], nodes, instance[used])
        return rows

    def _local_rows(self, field: Field, rows: Tensor, nodes: Segments, instance: Tensor) -> Tensor:
        local = rows - nodes.ptr.take(instance)
        if self._checks:
            outside = (local < 0) | (local >= nodes.lengths.take(instance))
            if outside.any():
                node = rows[outside][0]
                raise ValueError(f"{field.label}: node {node} is not in the same instance.")
        return local

    def arrays(self, instance: int) -> dict[Key, np.ndarray]:
        """One instance's graph, as a ``GraphEnv`` holds it."""
        return {key: element_array(value[instance]) for key, value in self.fields.items()}
