"""The default GNN."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from graphrl.data.graph_spec import BaseGraphSpec, schema_of
from graphrl.data.pyg import store_of
from graphrl.data.schema import NODE, EdgeType, Field
from graphrl.modules.adjacency import Adjacency
from graphrl.modules.convs import ConvFactory, make_conv
from graphrl.modules.features import as_columns, join, width_of
from graphrl.modules.reuse import once


class _Route(NamedTuple):
    """One direction in which messages travel over an edge type."""

    edge_type: EdgeType
    source: str
    target: str
    reversed: bool


class GraphEncoder(nn.Module):
    """A residual GNN from a PyG batch to node embeddings.

    It reads every field of ``spec``: categorical ones one-hot, edge fields in the messages,
    context at every node, and a node's ``NodeIndex`` as the node pointed at. Each node also
    sees the logarithm of its in-degree, which lets mean aggregation count. A graph's output
    does not depend on the rest of its batch.

    Args:
        spec: the graph's spec.
        hidden: the width of the embeddings.
        depth: the number of message-passing layers.
        conv: ``"sage"``, ``"gin"``, ``"gatv2"``, ``"gcn"``, or a PyG layer class or function,
            called with ``(hidden, hidden)`` and with ``edge_dim`` if it has that parameter.
        reverse: also pass messages against the edges, with weights of their own.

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
    ) -> None:
        super().__init__()
        if hidden < 1 or depth < 0:
            raise ValueError(f"hidden must be positive and depth not negative: {hidden}, {depth}.")
        self._schema = schema = schema_of(spec)
        self._routes = [_Route(edge, edge[0], edge[2], False) for edge in schema.edges]
        if reverse:
            self._routes += [_Route(edge, edge[2], edge[0], True) for edge in schema.edges]
        self._pointers = [f for fields in schema.nodes.values() for f in fields if f.target]
        self.inputs = nn.ModuleList(
            nn.Linear(_width(fields) + sum(r.target == name for r in self._routes), hidden)
            for name, fields in schema.nodes.items()
        )
        self.pointers = nn.ModuleList(
            nn.Linear(hidden * field.row.shape.numel(), hidden) for field in self._pointers
        )
        self.context = nn.Linear(_width(schema.context), hidden) if schema.context else None
        self.convs = nn.ModuleList(
            nn.ModuleList(
                make_conv(conv, hidden, _width(schema.edges[r.edge_type]), r.source != r.target)
                for r in self._routes
            )
            for _ in range(depth)
        )
        self.updates = nn.ModuleList(
            nn.ModuleList(nn.Linear(hidden, hidden) for _ in schema.nodes) for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.LayerNorm(hidden) for _ in schema.nodes) for _ in range(depth + 1)
        )

    def forward(self, data: Data | HeteroData) -> Tensor | dict[str, Tensor]:
        """``[nodes, hidden]`` embeddings; for a typed graph, a dict of them by node type."""
        schema = self._schema
        columns = {name: _columns(data, fields) for name, fields in schema.nodes.items()}
        adjacencies = [_adjacency(data, route, columns) for route in self._routes]
        for route, adjacency in zip(self._routes, adjacencies, strict=True):
            columns[route.target].append(adjacency.in_degree.log1p().unsqueeze(-1))
        edges = {edge: join(_columns(data, f)) if f else None for edge, f in schema.edges.items()}
        state = self._embed(data, columns)
        for depth, convs in enumerate(self.convs):
            normed = _each(self.norms[depth], state)
            heard: dict[str, Tensor] = {}
            for conv, route, adjacency in zip(convs, self._routes, adjacencies, strict=True):  # type: ignore[call-overload]
                source, target = normed[route.source], normed[route.target]
                message = conv(source, target, adjacency, edges[route.edge_type])
                heard[route.target] = (
                    message + heard[route.target] if route.target in heard else message
                )
            changes = _each(self.updates[depth], {n: heard.get(n, normed[n]).relu() for n in state})
            state = {name: state[name] + changes[name] for name in state}
        state = _each(self.norms[-1], state)
        return state if schema.typed else state[NODE]

    def _embed(self, data: Any, columns: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        own = _each(self.inputs, {name: join(parts) for name, parts in columns.items()})
        state = dict(own)
        for field, layer in zip(self._pointers, self.pointers, strict=True):
            rows, targets = store_of(data, field.owner)[field.key[-1]], own[field.target or NODE]
            padded = torch.cat([targets, targets.new_zeros(1, targets.shape[1])])  # row -1
            state[field.owner] = state[field.owner] + layer(padded[rows].flatten(1))
        if self.context is not None:
            context = self.context(join(_columns(data, self._schema.context)))
            for name in state:
                batch = getattr(store_of(data, name), "batch", None)
                state[name] = state[name] + (
                    context if batch is None else context.index_select(0, batch)
                )
        return state


def _width(fields: list[Field]) -> int:
    return width_of([field.row for field in fields])


def _columns(data: Any, fields: list[Field]) -> list[Tensor]:
    return [as_columns(f.row, store_of(data, f.owner)[f.key[-1]]) for f in fields]


def _each(layers: Any, by_type: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: layer(x) for layer, (name, x) in zip(layers, by_type.items(), strict=True)}


def _adjacency(data: Any, route: _Route, columns: dict[str, list[Tensor]]) -> Adjacency:
    edge_index = store_of(data, route.edge_type).edge_index
    sizes = [len(columns[name][0]) for name in (route.source, route.target)]
    return once(
        f"adjacency {route.reversed}",
        [edge_index],
        lambda: Adjacency(edge_index.flip(0) if route.reversed else edge_index, *sizes),
    )
