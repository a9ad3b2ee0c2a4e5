"""From the fields of a graph to a first state for each node."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphrl.policy.features import Columns, join, pointed_at, project
from graphrl.policy.field_modules import FieldModules
from graphrl.policy.gnn.adjacency import Adjacency
from graphrl.policy.gnn.edge_terms import EdgeColumns
from graphrl.policy.gnn.inputs import Inputs, Route
from graphrl.policy.gnn.linear import layer_plus, weight_of
from graphrl.policy.gnn.messages import sum_messages
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import Field, GraphSchema, Key

States = dict[str, Tensor]
"""``[nodes, hidden]``, by node type."""


class Reading:
    """One pass over some graphs: their fields as columns, and the edges of each route.

    Attributes:
        like: has the dtype and the device of the weights.
        masks: an explanation's weights for the edges of each route, or None.
    """

    def __init__(
        self, graphs: Inputs, reader: FieldModules, routes: Sequence[Route], like: Tensor
    ) -> None:
        self.graphs, self.reader, self.like = graphs, reader, like
        self.adjacencies: list[Adjacency] = [graphs.adjacency(route) for route in routes]
        self.masks: list[Tensor | None] = [None] * len(routes)
        self._edges: dict[Any, EdgeColumns] = {}

    def columns(self, fields: Sequence[Field], lookups: bool = True) -> list[Columns]:
        values, dtype = self.graphs.values, self.like.dtype
        return [self.reader.columns(f.key, values[f.key], dtype, lookups) for f in fields]

    def edge_columns(self, route: Route, fields: Sequence[Field]) -> EdgeColumns:
        if route.edge_type not in self._edges:
            count = self.graphs.edge_index(route.edge_type).shape[1]
            for field in fields:
                if (rows := self.graphs.values[field.key].shape[0]) != count:
                    raise ValueError(f"{field.label} has {rows} rows, for {count} edges.")
            self._edges[route.edge_type] = EdgeColumns(self.columns(fields), count, self.like)
        return self._edges[route.edge_type]


class _ContextReference(nn.Module):
    """Marks the nodes that a ``NodeIndex`` in the context points at, and describes them."""

    def __init__(self, field: Field, hidden: int) -> None:
        super().__init__()
        self.field, count = field, field.row.shape.numel()
        self.marks = nn.Parameter(torch.randn(count, hidden))
        self.describe = nn.Linear(hidden * count, hidden, bias=False)

    def forward(self, rows: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to each node of the type pointed at, and to each graph's context."""
        marks = self.marks.repeat(rows.shape[0], 1)
        marked = add_rows(marks, rows.flatten() + 1, nodes.shape[0] + 1)[1:]  # the first is for -1
        return marked, self.describe(pointed_at(nodes, rows))


class FieldEmbedding(nn.Module):
    """A base for networks that start from some of the fields, and from each node's in-degree.

    Its layers are added in two steps, since stored optimisers know the weights by their order.
    """

    def _add_inputs(
        self,
        schema: GraphSchema,
        keys: Collection[Key],
        widths: Mapping[Key, int],
        routes: list[Route],
        hidden: int,
    ) -> None:
        def chosen(fields: list[Field]) -> list[Field]:
            return [field for field in fields if field.key in keys]

        self._routes, self._widths, self._hidden = routes, widths, hidden
        self._node_fields = {name: chosen(fields) for name, fields in schema.nodes.items()}
        self._edge_fields = [chosen(schema.edges[route.edge_type]) for route in routes]
        self._context_fields = chosen(schema.context)
        self._pointers = [f for f in chosen(schema.fields) if f.role == "node" and f.target]
        self.inputs = nn.ModuleList(
            nn.Linear(max(self._width(own) + sum(r.target == name for r in routes), 1), hidden)
            for name, own in self._node_fields.items()
        )
        self.pointers = nn.ModuleList(
            nn.Linear(hidden * field.row.shape.numel(), hidden) for field in self._pointers
        )
        context = self._context_fields
        self.context: Any = nn.Linear(self._width(context), hidden) if context else None

    def _add_references_and_edges(self, embedded_routes: Collection[int]) -> None:
        """The fields of the ``embedded_routes`` go straight into the state of their targets."""
        self.references: Any = nn.ModuleList(
            _ContextReference(field, self._hidden) for field in self._context_fields if field.target
        )
        self.edge_inputs = nn.ModuleDict()
        for number in embedded_routes:
            own = self._edge_fields[number]
            pointers = sum(field.row.shape.numel() for field in own if field.target)
            inputs = self._width(own) + self._hidden * (1 + pointers)
            self.edge_inputs[str(number)] = nn.Linear(inputs, self._hidden)

    def _width(self, fields: list[Field]) -> int:
        return sum(self._widths[field.key] for field in fields)

    def _embed(self, reading: Reading, base: States | None = None) -> States:
        """``base`` is what is known of each node already."""
        own = self._embed_nodes(reading)
        if base is not None:
            own = {name: own[name] + base[name] for name in own}
        state, values = dict(own), reading.graphs.values
        for field, layer in zip(self._pointers, self.pointers, strict=True):
            name, pointed = str(field.owner), pointed_at(own[str(field.target)], values[field.key])
            state[name] = state[name] + layer(pointed)
        for number, layer in self.edge_inputs.items():
            name = self._routes[int(number)].target
            state[name] = state[name] + self._embed_edges(reading, int(number), layer, own)
        if self.context is None:
            return state
        context = project(self.context, join(reading.columns(self._context_fields)))
        for reference in self.references:
            name = reference.field.target
            marks, description = reference(values[reference.field.key], own[name])
            state[name], context = state[name] + marks, context + description
        return {name: state[name] + reading.graphs.at_nodes(context, name) for name in state}

    def _embed_nodes(self, reading: Reading) -> States:
        columns = {name: reading.columns(fields) for name, fields in self._node_fields.items()}
        edges = zip(self._routes, reading.adjacencies, reading.masks, strict=True)
        for route, adjacency, mask in edges:
            degree = adjacency.in_degree.unsqueeze(1) if mask is None else adjacency.collect(mask)
            columns[route.target].append(degree.to(reading.like.dtype).log1p())
        return {
            name: project(
                layer, join(own or [reading.like.new_ones(reading.graphs.sizes[name], 1)])
            )
            for layer, (name, own) in zip(self.inputs, columns.items(), strict=True)
        }

    def _embed_edges(self, reading: Reading, number: int, layer: Any, own: States) -> Tensor:
        """The mean of a layer on each edge's fields, its source and the nodes that it points at."""
        route, fields = self._routes[number], self._edge_fields[number]
        edges, adjacency = reading.edge_columns(route, fields), reading.adjacencies[number]
        whole = weight_of(layer)
        terms = edges.terms(whole[:, : edges.width])
        for_source, *for_pointers = whole[:, edges.width :].split(self._hidden, 1)
        pointers = [
            (own[field.target], rows)
            for field in fields
            if field.target
            for rows in reading.graphs.values[field.key].unsqueeze(-1).flatten(1).unbind(1)
        ]
        for (nodes, rows), weight in zip(pointers, for_pointers, strict=True):
            terms = terms.plus_rows(nodes @ weight.T, rows)
        sent = nn.functional.linear(own[route.source], for_source, layer.bias)
        # GELU, because weights of zero would get no gradient through a ReLU.
        total = sum_messages(adjacency, sent, terms, reading.masks[number], gelu=True)
        return adjacency.to_mean(total)


def each(layers: Any, states: States) -> States:
    """Apply one layer to each node type."""
    return {name: layer(x) for layer, (name, x) in zip(layers, states.items(), strict=True)}


def updated(states: States, layers: Any, inputs: States) -> States:
    """Add one layer's output to the state of each node type."""
    pairs = zip(layers, states, strict=True)
    return {name: layer_plus(layer, inputs[name], states[name]) for layer, name in pairs}
