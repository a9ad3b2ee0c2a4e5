"""Read the mega-graph that a ``BatchedGraphEnv`` observes, and refer its actions to that graph."""

from __future__ import annotations

from collections.abc import Mapping

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentRows, choose_parts
from graphrl.batching.graphs import Graphs
from graphrl.ragged.kernels import Array, compiled, is_sorted_below
from graphrl.ragged.segments import Segments
from graphrl.specs.convert import check_names, flatten_graph, read_networkx
from graphrl.specs.fields import Field, GraphSchema, Key, Owner, RowFormat, reshaped
from graphrl.specs.validation import check_references, check_values, count_rows


def read_mega_graph(
    graph: object, schema: GraphSchema, count: int, device: torch.device, checks: bool
) -> tuple[Graphs, dict[Owner, Tensor]]:
    """A copy of the graphs of ``count`` instances, with the edges sorted by instance.

    For each edge type that was out of order, it also returns the author's column of each edge.
    """
    leaves = _from_networkx(graph, schema) if isinstance(graph, nx.Graph) else flatten_graph(graph)
    batches = {}
    for node_type, fields in schema.nodes.items():
        path = fields[0].key[:-1]
        leaves.pop((*path, "ptr"), None)
        batches[node_type] = leaves.pop((*path, "batch"), None)
    if leaves.keys() != schema.keys:
        check_names(schema, leaves)
    values = {
        field.key: _copy(field, leaves.get(field.key, ()), count, device) for field in schema.fields
    }
    rows = count_rows(schema, values, joined=True)
    segments: dict[Owner, Segments] = {
        node_type: _split_nodes(node_type, batch, rows[node_type], count, device)
        for node_type, batch in batches.items()
    }
    edge_order = {}
    for edge_type, field in schema.edge_index.items():
        segments[edge_type], order = _split_edges(field, values[field.key], segments)
        if order is not None:
            edge_order[edge_type] = order
    for field in schema.fields:
        if field.owner in edge_order:
            values[field.key] = values[field.key].index_select(field.dim, edge_order[field.owner])
    batch_size = torch.Size([count])
    if checks:
        check_values(schema, values, segments, batch_size)
        check_references(schema, values, segments, batch_size, joined=True)
    return Graphs(schema, values, segments, batch_size), edge_order


def in_mega_graph(
    agents: AgentRows, action: Mapping[Key, Tensor], edge_order: Mapping[Owner, Tensor]
) -> dict[Key, Tensor]:
    """A legal action as ``act`` gets it, in the rows of the mega-graph that the env observed."""
    by_path = {}

    def refer(part: ActionPart, agents: AgentRows) -> Tensor:
        flat = action[part.path]
        by_path[part.path] = part.for_mega_graph(agents, flat, edge_order.get(part.row_type))
        return flat

    choose_parts(agents, refer)
    return by_path


def _copy(field: Field, value: object, count: int, device: torch.device) -> Tensor:
    rows = to_tensor(value, field, field.label, device)
    if field.role == "context":
        return reshaped(rows, (count, *field.shape), field.label)
    return field.as_rows(rows)


def _split_nodes(
    node_type: str, batch: object, rows: int, count: int, device: torch.device
) -> Segments:
    if batch is None and rows:
        raise ValueError(f"The {node_type!r} rows need 'batch': the instance of each.")
    instance = torch.as_tensor(() if batch is None else batch)
    if instance.shape != (rows,) or (instance.is_floating_point() and instance.frac().any()):
        raise ValueError(f"'batch' must hold an int for each of the {rows} {node_type!r} rows.")
    instance = instance.to(device, torch.int64, copy=True)
    if not is_sorted_below(instance, count):  # even without checks, as compiled loops rely on it
        raise ValueError(f"'batch' must be sorted and within 0..{count - 1}.")
    return Segments.from_segment_ids(instance, count)


def _split_edges(
    field: Field, edges: Tensor, segments: Mapping[Owner, Segments]
) -> tuple[Segments, Tensor | None]:
    """An edge belongs to the instance of its source. The order is None if they are sorted so."""
    nodes = segments[field.ends[0]]
    if edges.is_cpu:
        lengths, counted = _count_sorted_edges(edges.numpy(), nodes.lengths.numpy())
        if counted == edges.shape[1]:
            return Segments(torch.from_numpy(lengths), counted), None
    instance = torch.searchsorted(nodes.ptr[1:-1], edges[0], right=True)
    order = None
    if (instance.diff() < 0).any():
        instance, order = instance.sort(stable=True)
    return Segments.from_segment_ids(instance, nodes.count), order


@compiled
def _count_sorted_edges(edges: Array, node_counts: Array) -> tuple[Array, int]:
    """The edges of each instance, and of all, up to the first one that is out of order."""
    lengths, sources, edge, first = np.zeros(len(node_counts), np.int64), edges[0], 0, 0
    for instance in range(len(node_counts)):
        start, end = edge, first + node_counts[instance]
        while edge < len(sources) and first <= sources[edge] < end:
            edge += 1
        lengths[instance], first = edge - start, end
    return lengths, edge


def to_tensor(value: object, row_format: RowFormat, name: str, device: torch.device) -> Tensor:
    """A checked copy in the spec's dtype, by the rules of ``RowFormat.convert``."""
    dtype = row_format.row.dtype
    if not (isinstance(value, Tensor) and (value.dtype == dtype or dtype.is_floating_point)):
        return torch.from_numpy(row_format.convert(value, name)).to(device, dtype)
    return value.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _from_networkx(graph: nx.Graph, schema: GraphSchema) -> dict[Key, object]:
    if list(graph) != list(range(len(graph))):
        raise ValueError(
            "A BatchedGraphEnv gets rows in its actions, so the nodes of its NetworkX graph must "
            "be 0, 1, 2 and so on, in order. nx.disjoint_union_all numbers them so."
        )
    batch = list(nx.get_node_attributes(graph, "batch").values())
    return read_networkx(graph, schema)[0] | {("batch",): batch or None}
