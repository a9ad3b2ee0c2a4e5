"""The default GNN."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from graphrl.batching.pyg import pyg_storage
from graphrl.modules.added import fill_added_weights
from graphrl.modules.features import Columns, join, pointed_at, project
from graphrl.modules.field_modules import FieldFactory, FieldModules, scale_as_stored
from graphrl.modules.gnn.adjacency import Adjacency
from graphrl.modules.gnn.convs import explanation_mask, make_conv
from graphrl.modules.gnn.custom_convs import ConvFactory, CustomConv
from graphrl.modules.gnn.edge_terms import EdgeColumns
from graphrl.modules.gnn.messages import sum_messages
from graphrl.modules.reuse import once
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import NODE, EdgeType, Field
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.specs.leaves import NodeIndex


class _Route(NamedTuple):
    """One direction in which messages travel over an edge type."""

    edge_type: EdgeType
    source: str
    target: str
    reversed: bool


class _Layer(nn.ModuleDict):
    """The convs of one depth, a numbered one per route.

    PyG's ``set_hetero_masks`` looks for a ``ModuleDict`` that it can index by edge type.
    """

    def __init__(self, routes: list[_Route], convs: list[nn.Module]) -> None:
        super().__init__({str(number): conv for number, conv in enumerate(convs)})
        self._edge_types = [route.edge_type for route in routes]

    def __contains__(self, key: Any) -> bool:
        return key in self._edge_types or super().__contains__(key)

    def __getitem__(self, key: Any) -> nn.Module:
        if key not in self._edge_types:
            return super().__getitem__(str(key))
        pairs = zip(self.values(), self._edge_types, strict=True)
        return nn.ModuleList(conv for conv, edge_type in pairs if edge_type == key)


class _ContextReference(nn.Module):
    """Marks the nodes that a ``NodeIndex`` in the context points at, and describes them."""

    def __init__(self, field: Field, hidden: int) -> None:
        super().__init__()
        self.field, count = field, field.row.shape.numel()
        self.marks = nn.Parameter(torch.randn(count, hidden))
        self.describe = nn.Linear(hidden * count, hidden, bias=False)

    def forward(self, data: Data | HeteroData, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to each node of the type pointed at, and to each graph's context."""
        rows = data[self.field.key[-1]]
        marks = self.marks.repeat(len(rows), 1)
        marked = add_rows(marks, rows.flatten() + 1, len(nodes) + 1)[1:]  # the first is for -1
        return marked, self.describe(pointed_at(nodes, rows))


class GraphEncoder(nn.Module):
    """A residual GNN from a PyG batch to node embeddings.

    It reads every field of ``spec``: categorical ones one-hot, edge fields in the messages,
    context at every node, and a ``NodeIndex`` as the node pointed at. Each node also sees the
    logarithm of its in-degree, which lets mean aggregation count. A graph's output does not
    depend on the rest of its batch.

    Args:
        spec: the graph's spec.
        hidden: the width of the embeddings.
        depth: the number of message-passing layers.
        conv: ``"sage"``, ``"gin"``, ``"gatv2"``, ``"gcn"``, or a PyG layer class or function,
            called with ``(hidden, hidden)`` and with ``edge_dim`` if it has that parameter.
            A layer that does not fit is refused, with the function to write.
        reverse: also pass messages against the edges, with weights of their own.
        fields: gives a field its own module, such as a CNN or an embedding. Each entry is a
            function from the spec of one row to a module from ``[rows, *shape]`` to
            ``[rows, width]``. Name a field ``"image"``, or ``"camera.image"`` in a heterogeneous
            graph. An agent's own features are ``"observation"`` or ``"observation.image"``.

    Examples:
        >>> import graphrl as gr
        >>> from tensordict import TensorDict
        >>> spec = gr.GraphSpec(nodes={"x": 4}, edges={"length": 1})
        >>> data = gr.GraphBatcher(spec)(TensorDict(graph=spec.rand())).data
        >>> GraphEncoder(spec, hidden=32)(data).shape == (data.num_nodes, 32)
        True
    """

    def __init__(
        self,
        spec: BaseGraphSpec,
        *,
        hidden: int = 64,
        depth: int = 3,
        conv: str | ConvFactory = "sage",
        reverse: bool = False,
        fields: Mapping[str, FieldFactory] | None = None,
    ) -> None:
        super().__init__()
        if hidden < 1 or depth < 0:
            raise ValueError(f"hidden must be positive and depth not negative: {hidden}, {depth}.")
        # For save_run. None if code went in, which could keep the encoder from being pickled.
        plain = {"hidden": hidden, "depth": depth, "conv": conv, "reverse": reverse}
        self._plain_arguments = plain if isinstance(conv, str) and not fields else None
        self._schema = schema = schema_of(spec)
        self._field_factories = dict(fields or {})
        rows = {field.key: field.row for field in schema.fields if field.role != "edge_index"}
        names = [".".join(key) for key, row in rows.items() if not isinstance(row, NodeIndex)]
        for name in self._field_factories:
            if name not in names and name.split(".")[0] != "observation":
                raise ValueError(f"fields names {name!r}, which is not one of {names}.")
        self.fields = FieldModules(rows, self._field_factories)
        self._routes = [_Route(edge, edge[0], edge[2], False) for edge in schema.edges]
        if reverse:
            self._routes += [_Route(edge, edge[2], edge[0], True) for edge in schema.edges]
        self._pointers = [f for f in schema.fields if f.role == "node" and f.target]
        self.inputs = nn.ModuleList(
            nn.Linear(self._width(own) + sum(r.target == name for r in self._routes), hidden)
            for name, own in schema.nodes.items()
        )
        self.pointers = nn.ModuleList(
            nn.Linear(hidden * field.row.shape.numel(), hidden) for field in self._pointers
        )
        self.context: Any = (
            nn.Linear(self._width(schema.context), hidden) if schema.context else None
        )
        layers: list[Any] = [self._make_layer(conv, hidden) for _ in range(depth)]
        self.convs: Any = nn.ModuleList(layers)
        self.updates = nn.ModuleList(
            nn.ModuleList(nn.Linear(hidden, hidden) for _ in schema.nodes) for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.LayerNorm(hidden) for _ in schema.nodes) for _ in range(depth + 1)
        )
        self.references: Any = nn.ModuleList(
            _ContextReference(field, hidden) for field in schema.context if field.target
        )
        # These give each node what its layers may not pass on from its edges.
        self.edge_inputs = nn.ModuleDict()
        for number, route in enumerate(self._routes):
            own = schema.edges[route.edge_type]
            if layers and not isinstance(conv, str) and layers[0][number].takes_edges:
                self.fields.for_users_code |= {field.key for field in own}  # as weights, perhaps
            pointers = sum(field.row.shape.numel() for field in own if field.target)
            if layers and (pointers or (own and not layers[0][number].sends_edges)):
                inputs = self._width(own) + hidden * (1 + pointers)
                self.edge_inputs[str(number)] = nn.Linear(inputs, hidden)
        self.register_load_state_dict_pre_hook(partial(scale_as_stored, "inputs.0"))
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def _make_layer(self, conv: str | ConvFactory, hidden: int) -> _Layer:
        convs = [
            make_conv(
                conv, hidden, self._width(self._schema.edges[r.edge_type]), r.source != r.target
            )
            for r in self._routes
        ]
        return _Layer(self._routes, convs)

    def forward(self, data: Data | HeteroData) -> Tensor | dict[str, Tensor]:
        """``[nodes, hidden]`` embeddings; for a heterogeneous graph, a dict of them by type."""
        schema, weight = self._schema, cast(Tensor, self.inputs[0].weight)
        adjacencies = [self._adjacency(data, route) for route in self._routes]
        masks: list[Tensor | None] = [None] * len(adjacencies)
        if self.convs:
            pairs = zip(self.convs[0].values(), adjacencies, strict=True)
            masks = [explanation_mask(conv.conv, adjacency, weight) for conv, adjacency in pairs]
        state = self._embed(data, adjacencies, masks, weight)
        edges = [self._edge_features(data, n, weight) for n in range(len(self._routes))]
        for depth, layer in enumerate(self.convs):
            normed = _each(self.norms[depth], state)
            received: dict[str, Tensor] = {}
            for conv, route, adjacency, features in zip(
                layer.values(), self._routes, adjacencies, edges, strict=True
            ):
                inputs = [normed[route.source], normed[route.target], adjacency, features]
                if getattr(conv, "takes_batch", False):
                    inputs.append(_batch(data, route.target))
                message = conv(*inputs)
                if route.target in received:
                    message = message + received[route.target]
                received[route.target] = message
            activated = {name: received.get(name, normed[name]).relu() for name in state}
            changes = _each(self.updates[depth], activated)
            state = {name: state[name] + changes[name] for name in state}
        state = _each(self.norms[-1], state)
        return state if schema.heterogeneous else state[NODE]

    def _width(self, fields: list[Field]) -> int:
        return sum(self.fields.widths[field.key] for field in fields)

    def _columns(
        self, data: Data | HeteroData, fields: list[Field], dtype: torch.dtype, lookups: bool = True
    ) -> list[Columns]:
        return [self.fields.columns(f.key, _values(data, f), dtype, lookups) for f in fields]

    def _adjacency(self, data: Data | HeteroData, route: _Route) -> Adjacency:
        edge_index = pyg_storage(data, route.edge_type).edge_index
        ends = (route.source, route.target)
        sizes = [len(_values(data, self._schema.nodes[name][0])) for name in ends]
        return once(
            f"adjacency {route.reversed}",
            [edge_index],
            lambda: Adjacency(edge_index.flip(0) if route.reversed else edge_index, *sizes),
        )

    def _edge_columns(self, data: Data | HeteroData, route: _Route, like: Tensor) -> EdgeColumns:
        parts = self._columns(data, self._schema.edges[route.edge_type], like.dtype)
        return EdgeColumns(parts, pyg_storage(data, route.edge_type).edge_index.shape[1], like)

    def _edge_features(
        self, data: Data | HeteroData, number: int, like: Tensor
    ) -> EdgeColumns | Columns | None:
        """What the layers of one route get."""
        route = self._routes[number]
        if not (self.convs and self.convs[0][number].takes_edges):
            return None
        if not isinstance(self.convs[0][number], CustomConv):
            return self._edge_columns(data, route, like)
        fields = self._schema.edges[route.edge_type]
        return join(self._columns(data, fields, like.dtype, lookups=False))

    def _embed(
        self,
        data: Data | HeteroData,
        adjacencies: list[Adjacency],
        masks: list[Tensor | None],
        like: Tensor,
    ) -> dict[str, Tensor]:
        """Each node's state before message passing."""
        schema, dtype = self._schema, like.dtype
        columns = {
            name: self._columns(data, fields, dtype) for name, fields in schema.nodes.items()
        }
        for route, adjacency, mask in zip(self._routes, adjacencies, masks, strict=True):
            degree = adjacency.in_degree[:, None] if mask is None else adjacency.collect(mask)
            columns[route.target].append(degree.to(dtype).log1p())
        own = {
            name: project(layer, join(parts))
            for layer, (name, parts) in zip(self.inputs, columns.items(), strict=True)
        }
        state = dict(own)
        for field, layer in zip(self._pointers, self.pointers, strict=True):
            node_type = str(field.owner)
            state[node_type] = state[node_type] + layer(_pointed_at(data, field, own))
        for number, layer in self.edge_inputs.items():
            route, adjacency = self._routes[int(number)], adjacencies[int(number)]
            fields, mask = schema.edges[route.edge_type], masks[int(number)]
            edges, hidden = self._edge_columns(data, route, like), len(layer.weight)
            for_source, *for_pointers = layer.weight[:, edges.width :].split(hidden, 1)
            terms = edges.terms(layer.weight[:, : edges.width])
            pointers = [
                (own[field.target], rows)
                for field in fields
                if field.target
                for rows in _values(data, field).reshape(-1, field.row.shape.numel()).unbind(1)
            ]
            for (nodes, rows), weight in zip(pointers, for_pointers, strict=True):
                terms = terms.plus_rows(nodes @ weight.T, rows)
            sent = nn.functional.linear(own[route.source], for_source, layer.bias)
            # GELU, because weights of zero would get no gradient through a ReLU.
            total = sum_messages(adjacency, sent, terms, mask, gelu=True)
            state[route.target] = state[route.target] + adjacency.as_mean(total)
        if self.context is not None:
            self._add_context(data, own, state, dtype)
        return state

    def _add_context(
        self,
        data: Data | HeteroData,
        own: dict[str, Tensor],
        state: dict[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        context = project(self.context, join(self._columns(data, self._schema.context, dtype)))
        for reference in self.references:
            target = reference.field.target
            marks, description = reference(data, own[target])
            state[target], context = state[target] + marks, context + description
        for name in state:
            batch = _batch(data, name)
            state[name] = state[name] + (
                context if batch is None else context.index_select(0, batch)
            )

    def _types_behind(self, types: set[str]) -> set[str]:
        """The node types whose fields reach the embeddings of ``types``."""
        for _ in self.convs:
            types = types | {route.source for route in self._routes if route.target in types}
        fields = [field for name in types for field in self._schema.nodes[name]]
        for route in self._routes:
            if self.convs and route.target in types:
                fields += self._schema.edges[route.edge_type]
        return types | {field.target for field in fields + self._schema.context if field.target}


def _values(data: Data | HeteroData, field: Field) -> Tensor:
    return pyg_storage(data, field.owner)[field.key[-1]]


def _batch(data: Data | HeteroData, node_type: str) -> Tensor | None:
    return getattr(pyg_storage(data, node_type), "batch", None)


def _pointed_at(data: Data | HeteroData, field: Field, nodes: dict[str, Tensor]) -> Tensor:
    return pointed_at(nodes[field.target or NODE], _values(data, field))


def _each(layers: Any, by_type: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: layer(x) for layer, (name, x) in zip(layers, by_type.items(), strict=True)}
