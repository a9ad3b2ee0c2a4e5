"""The default GNN."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from graphrl.policy.added import fill_added_weights
from graphrl.policy.features import Columns, join
from graphrl.policy.field_modules import FieldFactory, FieldModules, scale_as_stored
from graphrl.policy.gnn.convs import explanation_mask, make_conv
from graphrl.policy.gnn.custom_convs import ConvFactory, CustomConv
from graphrl.policy.gnn.dynamic import DynamicNetwork
from graphrl.policy.gnn.edge_terms import EdgeColumns
from graphrl.policy.gnn.embedding import FieldEmbedding, Reading, States, each, updated
from graphrl.policy.gnn.encode_once import EncodeOnce
from graphrl.policy.gnn.inputs import Inputs, Route
from graphrl.policy.probing import batch_dependence, is_watched
from graphrl.settings import as_names, require_known
from graphrl.specs.fields import NODE, Key
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.specs.leaves import NodeIndex


class _Layer(nn.ModuleDict):
    """The convs of one depth, a numbered one per route.

    PyG's ``set_hetero_masks`` looks for a ``ModuleDict`` that it can index by edge type.
    """

    def __init__(self, routes: list[Route], convs: list[nn.Module]) -> None:
        super().__init__({str(number): conv for number, conv in enumerate(convs)})
        self._edge_types = [route.edge_type for route in routes]

    def __contains__(self, key: Any) -> bool:
        return key in self._edge_types or super().__contains__(key)

    def __getitem__(self, key: Any) -> nn.Module:
        if key not in self._edge_types:
            return super().__getitem__(str(key))
        pairs = zip(self.values(), self._edge_types, strict=True)
        return nn.ModuleList(conv for conv, edge_type in pairs if edge_type == key)


class GraphEncoder(FieldEmbedding):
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
        static: the names of the fields that stay the same in an episode. Only these and the edges
            go through message passing, once for each distinct graph. A light network then adds the
            other fields. If a static field does change, that costs time and nothing else.

    Examples:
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
        static: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if hidden < 1 or depth < 0:
            raise ValueError(f"hidden must be positive and depth not negative: {hidden}, {depth}.")
        static = as_names(static or (), "static")
        # For save_run. None if code went in, which could keep the encoder from being pickled.
        plain: dict[str, Any] = {"hidden": hidden, "depth": depth, "conv": conv, "reverse": reverse}
        if static:
            plain["static"] = list(static)
        self._plain_arguments = plain if isinstance(conv, str) and not fields else None
        self._schema = schema = schema_of(spec)
        self._field_factories = dict(fields or {})
        self.fields = self._make_fields()
        routes = [Route(edge, edge[0], edge[2], False) for edge in schema.edges]
        if reverse:
            routes += [Route(edge, edge[2], edge[0], True) for edge in schema.edges]
        passed = self._keys_of(static) if static else schema.keys
        self._add_inputs(schema, passed, self.fields.widths, routes, hidden)
        self.convs: Any = nn.ModuleList(self._make_layer(conv) for _ in range(depth))
        self.updates = nn.ModuleList(
            nn.ModuleList(nn.Linear(hidden, hidden) for _ in schema.nodes) for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.LayerNorm(hidden) for _ in schema.nodes) for _ in range(depth + 1)
        )
        self.fields.for_users_code |= self._edge_keys_for_users_layers()
        self._add_references_and_edges(self._unsent_routes())
        self.dynamic: DynamicNetwork | None = None
        if static:
            rest = schema.keys - passed
            self.dynamic = DynamicNetwork(schema, rest, self.fields.widths, routes, hidden)
            self._encode_once = EncodeOnce(passed)
        self.register_load_state_dict_pre_hook(partial(scale_as_stored, "inputs.0"))
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def _make_fields(self) -> FieldModules:
        rows = {field.key: field.row for field in self._schema.fields if field.role != "edge_index"}
        names = [".".join(key) for key, row in rows.items() if not isinstance(row, NodeIndex)]
        for name in self._field_factories:
            if name not in names and name.split(".")[0] != "observation":
                raise ValueError(f"fields names {name!r}, which is not one of {names}.")
        return FieldModules(rows, self._field_factories)

    def _keys_of(self, static: Sequence[str]) -> set[Key]:
        keys = {field.name: field.key for field in self._schema.fields}
        for name in static:
            require_known(name, sorted({*keys, "edge_index"}), "field in static:")
        return {key for name, key in keys.items() if name in static}

    def _make_layer(self, conv: str | ConvFactory) -> _Layer:
        convs = [
            make_conv(conv, self._hidden, self._width(fields), route.source != route.target)
            for route, fields in zip(self._routes, self._edge_fields, strict=True)
        ]
        return _Layer(self._routes, convs)

    def _edge_keys_for_users_layers(self) -> set[Key]:
        """The edge fields that a layer of the user's gets, and perhaps takes for weights."""
        keys: set[Key] = set()
        if self.convs:
            for conv, fields in zip(self.convs[0].values(), self._edge_fields, strict=True):
                if isinstance(conv, CustomConv) and conv.takes_edges:
                    keys |= {field.key for field in fields}
        return keys

    def _unsent_routes(self) -> list[int]:
        """The numbers of the routes whose layers may not pass on all that their edges hold."""
        if not self.convs:
            return []
        return [
            number
            for number, fields in enumerate(self._edge_fields)
            if any(field.target or not self.convs[0][number].sends_edges for field in fields)
        ]

    def forward(self, data: Data | HeteroData) -> Tensor | dict[str, Tensor]:
        """``[nodes, hidden]`` embeddings; for a heterogeneous graph, a dict of them by type."""
        states = self._encode(Inputs.of_data(self._schema, data))
        return states if self._schema.heterogeneous else states[NODE]

    def _encode(self, graphs: Inputs) -> States:
        if self.dynamic is None:
            return self._pass_messages(graphs)
        modules = _descendants(child for child in self.children() if child is not self.dynamic)
        if any(map(self._tells_equal_graphs_apart, modules)):
            static = self._pass_messages(graphs)
        else:
            static = self._encode_once(graphs, self._pass_messages, modules)
        return self.dynamic(self._reading(graphs, self.dynamic._routes), static)

    def _tells_equal_graphs_apart(self, module: nn.Module) -> bool:
        """As an explanation's mask does, or dropout in a user's layer."""
        has_users_code = self._plain_arguments is None
        is_noisy = has_users_code and module.training and batch_dependence(module)
        return bool(is_noisy or vars(module).get("_explain"))

    def _reading(self, graphs: Inputs, routes: list[Route]) -> Reading:
        like: Any = next(iter(self.inputs)).weight
        reading = Reading(graphs, self.fields, routes, like)
        if self.convs:
            first_layer = next(iter(self.convs))
            convs = dict(zip(self._routes, first_layer.values(), strict=True))
            pairs = zip(routes, reading.adjacencies, strict=True)
            reading.masks = [explanation_mask(convs[r].conv, own, like) for r, own in pairs]
        return reading

    def _pass_messages(self, graphs: Inputs) -> States:
        reading = self._reading(graphs, self._routes)
        state = self._embed(reading)
        edges = [self._edge_features(reading, number) for number in range(len(self._routes))]
        *norms, last_norms = self.norms
        for layer, norm, update in zip(self.convs, norms, self.updates, strict=True):
            normed = each(norm, state)
            received: States = {}
            for conv, route, adjacency, features in zip(
                layer.values(), self._routes, reading.adjacencies, edges, strict=True
            ):
                inputs = [normed[route.source], normed[route.target], adjacency, features]
                if conv.takes_batch:
                    inputs.append(graphs.batch[route.target])
                message = conv(*inputs)
                if route.target in received:
                    message = message + received[route.target]
                received[route.target] = message
            activate = torch.relu_ if all(map(_gives_spare_memory, layer.values())) else torch.relu
            activated = {
                name: activate(received[name]) if name in received else normed[name].relu()
                for name in state
            }
            state = updated(state, update, activated)
        return each(last_norms, state)

    def _edge_features(self, reading: Reading, number: int) -> EdgeColumns | Columns | None:
        """What the layers of one route get."""
        if not (self.convs and (first := self.convs[0][number]).takes_edges):
            return None
        if isinstance(first, CustomConv):
            return join(reading.columns(self._edge_fields[number], lookups=False))
        return reading.edge_columns(self._routes[number], self._edge_fields[number])

    def _types_behind(self, types: set[str]) -> set[str]:
        """The node types whose fields reach the embeddings of ``types``."""
        if self.dynamic is not None:
            return set(self._schema.nodes)
        for _ in self.convs:
            types = types | {route.source for route in self._routes if route.target in types}
        fields = [field for name in types for field in self._schema.nodes[name]]
        for route in self._routes:
            if self.convs and route.target in types:
                fields += self._schema.edges[route.edge_type]
        return types | {field.target for field in fields + self._schema.context if field.target}


def _gives_spare_memory(conv: Any) -> bool:
    """Whether nothing else needs the layer's output, as a hook or a gradient might."""
    return conv.ends_in_a_sum and not is_watched(conv)


def _descendants(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Several times as fast as ``modules()``, which also builds their names."""
    found = list(modules)
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found
