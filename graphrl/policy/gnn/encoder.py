"""The default GNN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, ParamSpec, cast

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import FieldFactory, FieldReader, linear
from graphrl.policy.gnn.convs import WHOLES, ConvFactory, CustomConv, explanation_mask, make_conv
from graphrl.policy.gnn.derived import DERIVED, DerivedFields
from graphrl.policy.gnn.embedding import GraphInputs, NodeEmbedding, Route, States, by_type
from graphrl.policy.gnn.static import DynamicNetwork, EncodeOnce, Snapshot
from graphrl.policy.probing import descendants, is_batch_norm, require_by_name
from graphrl.settings import as_names, parameters_of, require_known
from graphrl.specs.fields import NODE, EdgeType, GraphSchema, Key
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.specs.leaves import NodeIndex

P = ParamSpec("P")

_LOCAL = {"reverse": False, "whole": None, "derived": ["differences", "polar"]}
_BUILT_IN_WIDTH = 48
"""That of an encoder which one of our networks makes. It learns more in a minute than one of 64."""
_defaults: ContextVar[Mapping[str, Any] | None] = ContextVar("encoder_defaults", default=None)


@contextmanager
def encoder_defaults(settings: Mapping[str, Any]) -> Iterator[None]:
    """Within this block, an encoder has a run's defaults, whatever code makes it."""
    token = _defaults.set(settings)
    try:
        yield
    finally:
        _defaults.reset(token)


def current_defaults(private: bool = False) -> dict[str, Any]:
    """Those of the block above, or else today's. ``private`` fields go only along the edges."""
    if (of_run := _defaults.get()) is not None:
        return dict(of_run)
    parameters = parameters_of(GraphEncoder).items()
    today = {name: p.default for name, p in parameters if p.default not in (None, p.empty)}
    today |= {"hidden": _BUILT_IN_WIDTH, "derived": list(DERIVED)}  # as it comes back from a file
    return today | _LOCAL if private else today


def _with_current_defaults(init: Callable[P, None]) -> Callable[P, None]:
    @wraps(init)
    def with_defaults(*args: P.args, **passed: P.kwargs) -> None:
        defaults = current_defaults()
        del defaults["hidden"]  # the caller's next layer relies on the width in the signature
        init(*args, **{**defaults, **passed})

    return with_defaults


class _Layer(nn.ModuleDict):
    """The convs of one depth, a numbered one per route.

    PyG's ``set_hetero_masks`` looks for a ``ModuleDict`` that it can index by edge type.
    """

    def __init__(self, routes: list[Route], convs: list[nn.Module]) -> None:
        super().__init__({str(number): conv for number, conv in enumerate(convs)})
        self._edge_types = [route.edge_type for route in routes]

    def __contains__(self, key: str | EdgeType) -> bool:
        return key in self._edge_types or super().__contains__(str(key))

    def __getitem__(self, key: str | EdgeType) -> nn.Module:
        if key not in self._edge_types:
            return super().__getitem__(str(key))
        pairs = zip(self.values(), self._edge_types, strict=True)
        return nn.ModuleList(conv for conv, edge_type in pairs if edge_type == key)


class GraphEncoder(nn.Module):
    """A residual GNN from a PyG batch to node embeddings.

    It reads every field of ``spec``: categorical ones one-hot, edge fields in the messages,
    context at every node, and a ``NodeIndex`` as the node pointed at. Each node also sees the
    logarithm of its degree, and the ``derived`` features. A graph's output does not depend on the
    rest of its batch.

    Args:
        spec: the graph's spec.
        hidden: the width of the embeddings. Where ``train`` or one of our networks makes the
            encoder, it is 48 unless you pass another.
        depth: the number of message-passing layers.
        conv: ``"balanced"``, ``"sage"``, ``"gin"``, ``"gatv2"``, ``"gcn"``, or a PyG layer class or
            function, called with ``(hidden, hidden)`` and with ``edge_dim`` if it has that
            parameter. A layer that does not fit is refused, with the reason.
        reverse: also pass messages against the edges, with weights of their own.
        whole: what each layer adds of the whole graph: the ``"mean"`` of its nodes, ``"attention"``
            to all of them, or None.
        derived: the features to work out from the fields. ``"differences"`` are those along the
            edges. ``"relative"`` are a node's values less those of its graph, and of flagged and
            pointed-at nodes. ``"distances"`` go to those nodes, by hops and by edge lengths.
            ``"shape"`` is the hops to the ends of the graph. ``"polar"`` is the length and
            direction of each two numbers of a wide field. ``"pairs"`` relate an agent's options to
            its own node, to those that it points at, and to its earlier choice.
        fields: gives a field its own module, such as a CNN or an embedding. Each entry is a
            function from the spec of one row to a module from ``[rows, *shape]`` to
            ``[rows, width]``. Name a field ``"image"``, or ``"camera.image"`` in a heterogeneous
            graph. An agent's own features are ``"observation"`` or ``"observation.image"``.
        static: the names of the fields that stay the same in an episode. Only these and the edges
            go through message passing, once for each distinct graph. A light network then adds the
            other fields. If a static field does change, that costs time and nothing else.

    Attributes:
        settings: the arguments that build it again; None if one of them was code.
        defaults: the values that arguments got if they were left out.

    Examples:
        >>> from tensordict import TensorDict
        >>> spec = gr.GraphSpec(nodes={"x": 4}, edges={"length": 1})
        >>> data = gr.GraphBatcher(spec)(TensorDict(graph=spec.rand())).data
        >>> GraphEncoder(spec, hidden=32)(data).shape == (data.num_nodes, 32)
        True
    """

    @_with_current_defaults
    def __init__(
        self,
        spec: BaseGraphSpec,
        *,
        hidden: int = 64,
        depth: int = 2,
        conv: str | ConvFactory = "balanced",
        reverse: bool = True,
        whole: Literal["mean", "attention"] | None = "mean",
        derived: Sequence[str] = DERIVED,
        fields: Mapping[str, FieldFactory] | None = None,
        static: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if hidden < 1 or depth < 0:
            raise ValueError(f"hidden must be positive and depth not negative: {hidden}, {depth}.")
        if whole is not None:
            require_known(whole, WHOLES, "whole")
        require_by_name(fields, "fields", "{'image': MyCNN}")
        static, self.derived = as_names(static or (), "static"), as_names(derived, "derived")
        for kind in self.derived:
            require_known(kind, DERIVED, "kind in derived:")
        self.defaults = current_defaults()
        self.settings: dict[str, object] | None = None
        if isinstance(conv, str) and not fields:
            self.settings = {"hidden": hidden, "depth": depth, "conv": conv, "reverse": reverse}
            self.settings |= {"whole": whole, "derived": list(self.derived)}
            self.settings["static"] = list(static) or None
        self.schema = schema_of(spec)
        self.field_factories = dict(fields or {})
        passed = _keys_of(static, self.schema) if static else self.schema.keys
        self.derivations = self._make_derivations(passed, bool(static))
        passed = passed | {field.key for field in self.derivations[0].fields}
        added = [field for derivation in self.derivations for field in derivation.fields]
        schema = GraphSchema(self.schema.fields + added, self.schema.heterogeneous)
        self.fields = _field_reader(schema, self.field_factories)

        self._routes = [Route(edge, edge[0], edge[2], False) for edge in schema.edges]
        if reverse:
            self._routes += [Route(edge, edge[2], edge[0], True) for edge in schema.edges]
        # A user's layer may take its edge fields for weights, so it gets only the declared ones.
        sent = passed if isinstance(conv, str) else passed & self.schema.keys
        self._edge_fields = [
            [field for field in schema.edges[route.edge_type] if field.key in sent]
            for route in self._routes
        ]
        layers = nn.ModuleList(self._make_layer(conv, hidden) for _ in range(depth))
        self.convs = cast(list[_Layer], layers)
        self.updates = _for_each_type(schema, depth, lambda: linear(hidden, hidden))
        self.norms = _for_each_type(schema, depth + 1, lambda: nn.LayerNorm(hidden))

        rooted = depth if conv == "balanced" else 0  # any other layer has that term itself
        self.roots = _for_each_type(schema, rooted, lambda: linear(hidden, hidden))
        self.wholes = nn.ModuleList(
            WHOLES[whole](len(schema.nodes), hidden) for _ in range(depth) if whole is not None
        )

        unsent = []  # the routes whose layers may not pass on all that their edges hold
        for number, layer in enumerate(self.convs[0].values() if depth else ()):
            on_edges, edge_type = self._edge_fields[number], self._routes[number].edge_type
            is_cut = any(field.key in passed - sent for field in schema.edges[edge_type])
            if is_cut or any(field.target or not layer.sends_edges for field in on_edges):
                unsent.append(number)
            if isinstance(layer, CustomConv) and layer.takes_edges:  # perhaps for weights
                self.fields.for_users_code |= {field.key for field in on_edges}
        widths = {key: width for key, width in self.fields.widths.items() if key in passed}
        self.embedding = NodeEmbedding(schema, widths, self._routes, unsent, hidden)
        changing = {key: width for key, width in self.fields.widths.items() if key not in passed}
        self.dynamic = DynamicNetwork(schema, changing, self._routes, hidden) if static else None
        self._encode_once = EncodeOnce(passed)

    def _make_derivations(self, passed: set[Key], is_static: bool) -> list[DerivedFields]:
        """That for message passing and, with ``static``, that for the network after it."""
        keys = {field.key for field in self.schema.fields if field.name not in self.field_factories}
        derivations = [DerivedFields(self.schema, self.derived, keys & passed)]
        if is_static:
            of_nodes = {*self.derived} & {"relative", "distances"} if keys - passed else set()
            derivations.append(DerivedFields(self.schema, of_nodes, keys))
        return derivations

    def _make_layer(self, conv: str | ConvFactory, hidden: int) -> _Layer:
        convs = []
        for route, fields in zip(self._routes, self._edge_fields, strict=True):
            edge_width = sum(self.fields.widths[field.key] for field in fields)
            convs.append(make_conv(conv, hidden, edge_width, route.source != route.target))
        return _Layer(self._routes, convs)

    def forward(self, data: Data | HeteroData) -> Tensor | dict[str, Tensor]:
        """``[nodes, hidden]`` embeddings; for a heterogeneous graph, a dict of them by type."""
        states = self.encode(Graphs.from_pyg(data, self.schema))
        return states if self.schema.heterogeneous else states[NODE]

    def encode(self, graphs: Graphs) -> States:
        if self.dynamic is None:
            return self._pass_messages(graphs)
        modules = descendants(child for child in self.children() if child is not self.dynamic)
        if any(map(self._tells_equal_graphs_apart, modules)):
            static = self._pass_messages(graphs)
        else:
            is_cast = torch.is_autocast_enabled(graphs.device.type)
            is_acting = not (torch.is_grad_enabled() or is_cast)
            snapshot = Snapshot.of(modules) if is_acting and self.settings is not None else None
            static = self._encode_once(graphs, self._pass_messages, snapshot)
        graphs = graphs.with_values(self.derivations[1](graphs))
        return self.dynamic(self._inputs(graphs, self.dynamic.embedding.routes), static)

    def _tells_equal_graphs_apart(self, module: nn.Module) -> bool:
        """Whether equal graphs may get unequal outputs, by an explanation's mask or batch norm."""
        mixes = self.settings is None and module.training and is_batch_norm(module)
        return bool(mixes or vars(module).get("_explain"))

    def _inputs(self, graphs: Graphs, routes: Sequence[Route]) -> GraphInputs:
        like = cast(Tensor, self.norms[0][0].weight)
        inputs = GraphInputs(graphs, self.fields, routes, like)
        if self.convs:
            convs = dict(zip(self._routes, self.convs[0].values(), strict=True))
            inputs.masks = [
                explanation_mask(convs[route].conv, adjacency, like)
                for route, adjacency in zip(routes, inputs.adjacencies, strict=True)
            ]
        return inputs

    def _pass_messages(self, graphs: Graphs) -> States:
        """Each layer adds ``update(relu(messages + whole graph))``, both of the normed state."""
        inputs = self._inputs(graphs.with_values(self.derivations[0](graphs)), self._routes)
        state = self.embedding(inputs)
        routes = list(zip(self._routes, inputs.adjacencies, self._edge_fields, strict=True))
        for depth, layer in enumerate(self.convs):
            normed = by_type(self.norms[depth], state)
            received = by_type(self.roots[depth], normed) if self.roots else {}
            for conv, (route, adjacency, fields) in zip(layer.values(), routes, strict=True):
                edges = inputs.edge_columns(route, fields)
                message = conv(normed[route.source], normed[route.target], adjacency, edges)
                if route.target in received:
                    message = message + received[route.target]
                received[route.target] = message
            received = normed | received
            if self.wholes:
                of_graph = self.wholes[depth](graphs, normed)
                received = {name: x + of_graph[name] for name, x in received.items()}
            changes = by_type(self.updates[depth], {name: x.relu() for name, x in received.items()})
            state = {name: state[name] + changes[name] for name in state}
        return by_type(self.norms[-1], state)


def _for_each_type(
    schema: GraphSchema, depth: int, make: Callable[[], nn.Module]
) -> list[nn.ModuleList]:
    layers = (nn.ModuleList(make() for _ in schema.nodes) for _ in range(depth))
    return cast(list[nn.ModuleList], nn.ModuleList(layers))


def types_behind(encoder: GraphEncoder, types: set[str]) -> set[str]:
    """The node types whose fields reach the embeddings of ``types``."""
    if encoder.dynamic is not None or encoder.wholes:
        return set(encoder.schema.nodes)
    for _ in encoder.convs:
        types = types | {route.source for route in encoder._routes if route.target in types}
    fields = [field for name in types for field in encoder.schema.nodes[name]]
    for route in encoder._routes:
        if encoder.convs and route.target in types:
            fields += encoder.schema.edges[route.edge_type]
    return types | {field.target for field in fields + encoder.schema.context if field.target}


def _field_reader(schema: GraphSchema, factories: Mapping[str, FieldFactory]) -> FieldReader:
    rows = {field.key: field.row for field in schema.fields if field.role != "edge_index"}
    names = [".".join(key) for key, row in rows.items() if not isinstance(row, NodeIndex)]
    for name in factories:
        if name not in names and name.split(".")[0] != "observation":
            raise ValueError(f"fields names {name!r}, which is not one of {names}.")
    return FieldReader(rows, factories)


def _keys_of(static: Sequence[str], schema: GraphSchema) -> set[Key]:
    keys = {field.name: field.key for field in schema.fields}
    for name in static:
        require_known(name, sorted({*keys, "edge_index"}), "field in static:")
    return {key for name, key in keys.items() if name in static}
