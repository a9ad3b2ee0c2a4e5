"""From the fields of a graph to a first state for each node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import Columns, FieldReader, join, linear, pointed_at, project, weight_of
from graphrl.policy.gnn.messages import Adjacency, EdgeColumns, MessageSum
from graphrl.policy.gnn.offsets import at_rows
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import EdgeType, Field, GraphSchema, Key

States = dict[str, Tensor]
"""``[nodes, hidden]``, by node type."""


class Route(NamedTuple):
    """One direction in which messages travel over an edge type."""

    edge_type: EdgeType
    source: str
    target: str
    reversed: bool


class GraphInputs:
    """What the layers of one pass share: the fields as columns, and the edges of each route.

    Attributes:
        like: has the dtype and the device of the weights.
        masks: an explanation's weights for the edges of each route, or None.
    """

    def __init__(
        self, graphs: Graphs, reader: FieldReader, routes: Sequence[Route], like: Tensor
    ) -> None:
        self.graphs, self.reader, self.like = graphs, reader, like
        self.adjacencies = [_adjacency(graphs, route) for route in routes]
        self.masks: list[Tensor | None] = [None] * len(routes)
        self._edges: dict[tuple[EdgeType, int], EdgeColumns] = {}

    def columns(self, fields: Sequence[Field]) -> list[Columns]:
        values, dtype = self.graphs.values, self.like.dtype
        return [self.reader.columns(f.key, values[f.key], dtype) for f in fields]

    def edge_columns(self, route: Route, fields: Sequence[Field]) -> EdgeColumns:
        key = route.edge_type, len(fields)  # a user's layer gets fewer than the embedding
        if key not in self._edges:
            count = self.graphs.edges(route.edge_type).shape[1]
            for field in fields:
                if (rows := self.graphs.values[field.key].shape[0]) != count:
                    raise ValueError(f"{field.label} has {rows} rows, for {count} edges.")
            self._edges[key] = EdgeColumns(self.columns(fields), count, self.like)
        return self._edges[key]


def _adjacency(graphs: Graphs, route: Route) -> Adjacency:
    edges = graphs.edges(route.edge_type)
    sources, targets = graphs.segments[route.source], graphs.segments[route.target]
    edges = edges.flip(0) if route.reversed else edges
    return Adjacency(edges, sources.total, targets.total, targets)


class _ContextReference(nn.Module):
    """Marks the nodes that a ``NodeIndex`` in the context points at, and describes them."""

    def __init__(self, field: Field, hidden: int) -> None:
        super().__init__()
        count = field.row.shape.numel()
        self.marks = nn.Parameter(torch.randn(count, hidden))
        self.describe = linear(hidden * count, hidden, bias=False)

    def forward(self, rows: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to each node of the type pointed at, and to each graph's context."""
        marks = self.marks.repeat(rows.shape[0], 1)
        marked = add_rows(marks, rows.flatten() + 1, nodes.shape[0] + 1)[1:]  # the first is for -1
        return marked, self.describe(pointed_at(nodes, rows))


class NodeEmbedding(nn.Module):
    """Embeds some of the fields, and each node's in-degree.

    Args:
        widths: the fields to read, with the number of columns of each.
        embedded_routes: the numbers of the routes whose fields go into the state of their targets.
    """

    def __init__(
        self,
        schema: GraphSchema,
        widths: Mapping[Key, int],
        routes: Sequence[Route],
        embedded_routes: Collection[int],
        hidden: int,
    ) -> None:
        super().__init__()

        def chosen(fields: list[Field]) -> list[Field]:
            return [field for field in fields if field.key in widths]

        def width(fields: list[Field]) -> int:
            return sum(widths[field.key] for field in fields)

        self.routes, self._hidden = routes, hidden
        self._node_fields = {name: chosen(fields) for name, fields in schema.nodes.items()}
        self._edge_fields = [chosen(schema.edges[route.edge_type]) for route in routes]
        self._context_fields = chosen(schema.context)
        self._node_pointers = [f for f in chosen(schema.fields) if f.role == "node" and f.target]
        self._context_pointers = [field for field in self._context_fields if field.target]

        self.inputs = nn.ModuleList()
        for name, fields in self._node_fields.items():
            degrees = sum(route.target == name for route in routes)
            self.inputs.append(linear(max(width(fields) + degrees, 1), hidden))
        self.pointers = nn.ModuleList(
            linear(hidden * field.row.shape.numel(), hidden) for field in self._node_pointers
        )
        context = self._context_fields
        self.context = linear(width(context), hidden) if context else None
        self.references = nn.ModuleList(
            _ContextReference(field, hidden) for field in self._context_pointers
        )
        self.edge_inputs = nn.ModuleDict()
        for number in embedded_routes:
            fields = self._edge_fields[number]
            nodes = 1 + sum(field.row.shape.numel() for field in fields if field.target)
            self.edge_inputs[str(number)] = linear(width(fields) + hidden * nodes, hidden)

    def forward(self, inputs: GraphInputs, base: States | None = None) -> States:
        """``base`` is what is known of each node already."""
        alone = self._embed_nodes(inputs)
        if base is not None:
            alone = {name: alone[name] + base[name] for name in alone}
        state, graphs = dict(alone), inputs.graphs
        for field, layer in zip(self._node_pointers, self.pointers, strict=True):
            pointed = pointed_at(alone[str(field.target)], graphs.values[field.key])
            state[str(field.owner)] = state[str(field.owner)] + layer(pointed)
        for number in map(int, self.edge_inputs):
            name = self.routes[number].target
            state[name] = state[name] + self._embed_edges(inputs, number, alone)
        if self.context is None:
            return state
        context = project(self.context, join(inputs.columns(self._context_fields)))
        for field, reference in zip(self._context_pointers, self.references, strict=True):
            name = str(field.target)
            marks, description = reference(graphs.values[field.key], alone[name])
            state[name], context = state[name] + marks, context + description
        return {name: state[name] + at_rows(context, graphs.segments[name]) for name in state}

    def _embed_nodes(self, inputs: GraphInputs) -> States:
        columns = {name: inputs.columns(fields) for name, fields in self._node_fields.items()}
        edges = zip(self.routes, inputs.adjacencies, inputs.masks, strict=True)
        for route, adjacency, mask in edges:
            degree = adjacency.in_degree.unsqueeze(1) if mask is None else adjacency.collect(mask)
            columns[route.target].append(degree.to(inputs.like.dtype).log1p())
        for name in columns:
            if not columns[name]:
                columns[name].append(inputs.like.new_ones(inputs.graphs.segments[name].total, 1))
        layers = zip(columns, self.inputs, strict=True)
        return {name: project(layer, join(columns[name])) for name, layer in layers}

    def _embed_edges(self, inputs: GraphInputs, number: int, nodes: States) -> Tensor:
        """The mean of a layer on each edge's fields, its source and the nodes that it points at."""
        route, fields = self.routes[number], self._edge_fields[number]
        edges, adjacency = inputs.edge_columns(route, fields), inputs.adjacencies[number]
        layer = cast(nn.Linear, self.edge_inputs[str(number)])
        whole = weight_of(layer)
        terms = edges.terms(whole[:, : edges.width])
        for_source, *for_pointers = whole[:, edges.width :].split(self._hidden, 1)
        pointers = [
            (nodes[field.target], rows)
            for field in fields
            if field.target
            for rows in inputs.graphs.values[field.key].unsqueeze(-1).flatten(1).unbind(1)
        ]
        for (targets, rows), weight in zip(pointers, for_pointers, strict=True):
            terms = terms.plus_rows(targets @ weight.T, rows)
        sent = nn.functional.linear(nodes[route.source], for_source, layer.bias)
        # GELU, because weights of zero would get no gradient through a ReLU.
        total = MessageSum(adjacency, terms, inputs.masks[number], gelu=True)(sent)
        return adjacency.to_mean(total)


def by_type(layers: Iterable[nn.Module], states: States) -> States:
    """Apply one layer to each node type."""
    return {name: layer(x) for layer, (name, x) in zip(layers, states.items(), strict=True)}
