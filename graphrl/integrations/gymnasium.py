"""A Gymnasium env as a graph env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
import torch
from torchrl.data import Binary

from graphrl.data.actions import SelectEdge, Selection, SelectNode
from graphrl.data.convert import flatten_graph
from graphrl.data.graph_spec import BaseGraphSpec, GraphSpec, schema_of
from graphrl.data.schema import Schema
from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Observation, Outcome
from graphrl.integrations import spaces as bridge
from graphrl.integrations.spaces import MASK, GraphSpace, spaces
from graphrl.integrations.wrapper import Wrapper

_LEGAL = "legal"


def from_gymnasium(env: Any, *, spec: BaseGraphSpec | None = None, action: Any = None) -> GraphEnv:
    """Wrap a Gymnasium env that observes a graph.

    A ``spaces.Graph`` gives the fields ``x`` and ``edge_attr``. Other entries of a ``Dict`` or
    ``Tuple`` around it become context, and text becomes extras. An ``"action_mask"`` in the
    observation or in ``info`` is obeyed.

    Args:
        env: the env. ``set_seed`` seeds its next reset.
        spec: the graph's spec, for an env that returns PyG or NetworkX graphs. NetworkX
            attributes are read by the spec's names, and undirected edges go both ways.
        action: ``SelectNode()`` or ``SelectEdge()`` if the env's action is a row of the graph,
            or ``PerNode`` or ``PerEdge``. On a NetworkX graph the env gets the node's label, or
            the pair of labels. By default the action follows ``action_space``.
    """
    if isinstance(env, type | str):
        raise TypeError(f"Expected an instance of a Gymnasium env, got {env!r}.")
    return _Gymnasium(env, spec, action)


class _Gymnasium(Wrapper):
    def __init__(self, env: Any, spec: BaseGraphSpec | None, action: Any) -> None:
        self._follows_space = action is None
        self._selection = action if isinstance(action, Selection) else None
        # The env's mask reaches a selection as a field of the graph.
        self._adds_mask = isinstance(action, Selection) and action.mask_field is None
        self._adds_mask &= spec is None or isinstance(spec, GraphSpec)
        flag = {_LEGAL: Binary(1, dtype=torch.bool)} if self._adds_mask else {}
        added = ({}, flag) if isinstance(action, SelectEdge) else (flag, {})
        self._others: dict[str, tuple[bridge.Path, Any]] = {}
        self._space: tuple[bridge.Path, GraphSpace] | None = None
        if spec is None:
            spec = self._read_space(env.observation_space, added)
        else:
            self._given = schema = schema_of(spec)
            if self._adds_mask:
                kinds = (*schema.nodes.values(), *schema.edges.values(), schema.context)
                nodes, edges, context = ({f.key[0]: f.row for f in own} for own in kinds)
                spec = GraphSpec(nodes | added[0], edges | added[1], context)
        if self._adds_mask:
            action = (SelectEdge if added[1] else SelectNode)(mask=_LEGAL)
        elif action is None:
            action = bridge.to_spec(env.action_space, action=True)
        texts = {n: str for n, (_, s) in self._others.items() if isinstance(s, spaces.Text)}
        super().__init__(spec, action=action, extras=texts)
        self.env = env

    def _read_space(self, space: Any, added: tuple[Any, Any]) -> GraphSpec:
        found = {p: s for p, s in bridge.leaf_spaces(space) if p[:1] != (MASK,)}
        graphs = [path for path, leaf in found.items() if isinstance(leaf, spaces.Graph)]
        if len(graphs) != 1:
            raise ValueError(
                f"observation_space must hold one spaces.Graph, and has {len(graphs)}. For an env "
                "that returns PyG or NetworkX graphs, pass spec=GraphSpec(...)."
            )
        self._space = graphs[0], GraphSpace(found.pop(graphs[0]))
        self._others = {bridge.name_of(p, "context"): (p, s) for p, s in found.items()}
        numbers = {n: s for n, (_, s) in self._others.items() if not isinstance(s, spaces.Text)}
        return self._space[1].spec(*added, {n: bridge.to_spec(s) for n, s in numbers.items()})

    def new_episode(self) -> None:
        self._seen, self._info = self._reset_inner()

    def observe(self) -> Observation:
        seen, self._labels = self._seen, None
        others = {n: bridge.from_env(s, bridge.pick(seen, p)) for n, (p, s) in self._others.items()}
        texts = {name: others.pop(name) for name in self._declared.extras}
        mask = bridge.mask_of(self.env.action_space, seen, self._info)
        if self._space is not None:
            graph = self._space[1].read(bridge.pick(seen, self._space[0])) | others
        elif isinstance(seen, nx.Graph):
            graph, self._labels = _from_networkx(seen, self._given)
        else:
            graph = (
                {k: v for k, v in seen.items() if k != MASK} if isinstance(seen, Mapping) else seen
            )
        if self._adds_mask:
            graph = {key[0]: value for key, value in flatten_graph(graph).items()}
            graph[_LEGAL], mask = self._legal(graph, mask), None
        return Observation(graph, action_mask=mask, extras=texts)

    def _legal(self, graph: dict[str, Any], mask: Any) -> np.ndarray:
        edges = isinstance(self._selection, SelectEdge)
        first = self._declared.layout.schema.fields[0].key[0]
        rows = np.size(np.asarray(graph["edge_index"])) // 2 if edges else len(graph[first])
        space, places = self.env.action_space, np.arange(rows)
        if not isinstance(space, spaces.Discrete) and mask is None:
            return np.ones(rows, bool)
        if self._labels is not None:
            if edges or not isinstance(space, spaces.Discrete):
                raise ValueError(
                    "On a NetworkX graph, a Discrete action or an action_mask must be about nodes "
                    "with int labels. Name a boolean attribute instead: SelectEdge(mask=...)."
                )
            places = np.array(self._labels[0], int) - space.start
        allowed = np.ones(space.n, bool) if mask is None else np.asarray(mask, bool).reshape(-1)
        inside = (places >= 0) & (places < len(allowed))
        return inside & np.append(allowed, False)[np.where(inside, places, -1)]

    def act(self, action: Any) -> Outcome:
        space = self.env.action_space
        if self._selection is not None and self._labels is not None:
            action = self._labels[isinstance(self._selection, SelectEdge)][action]
        elif self._follows_space or (
            self._selection is not None and isinstance(space, spaces.Discrete)
        ):
            action = bridge.to_env(space, action)
        self._seen, reward, terminated, truncated, self._info = self.env.step(action)
        return Outcome(reward, bool(terminated), bool(truncated))


def _from_networkx(graph: nx.Graph, schema: Schema) -> tuple[dict[str, Any], tuple[list[Any], ...]]:
    """The fields, and the label of each node and edge."""
    if schema.typed:
        raise ValueError(
            "A NetworkX graph needs a GraphSpec. For a typed graph, return HeteroData."
        )
    edges = list(graph.edges(data=True))
    if not graph.is_directed():
        edges += [(v, u, attributes) for u, v, attributes in edges if u != v]
    row = {node: place for place, node in enumerate(graph)}
    out: dict[str, Any] = {}
    owners = {
        "node": list(graph.nodes(data=True)),
        "edge": [((u, v), attributes) for u, v, attributes in edges],
        "context": [("graph", graph.graph)],
    }
    for field in schema.fields:
        name = field.key[0]
        if field.role == "edge_index":
            out[name] = np.array([(row[u], row[v]) for u, v, _ in edges], int).reshape(-1, 2).T
            continue
        for label in [label for label, own in owners[field.role] if name not in own][:1]:
            raise ValueError(f"The NetworkX {field.role} {label!r} has no attribute {name!r}.")
        values = [attributes[name] for _, attributes in owners[field.role]]
        if field.target is not None:  # a NodeIndex holds a label here
            values = [-1 if value is None else row[value] for value in values]
        out[name] = values[0] if field.role == "context" else values
    return out, (list(graph), [label for label, _ in owners["edge"]])
