"""Reads the observations of a Gymnasium env as graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np
from torch_geometric.data import Data, HeteroData

from graphrl.integrations.masks import MASK_NAMES, find_mask
from graphrl.integrations.spaces import (
    MASK,
    GraphSpace,
    Space,
    field_names,
    from_env,
    leaf_spaces,
    pick,
    spaces,
    to_spec,
)
from graphrl.specs.convert import Labels, flatten_graph, read_networkx
from graphrl.specs.fields import Key, RowType
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, schema_of

_GRAPHS = Data | HeteroData | nx.Graph
_PASS_SPEC = (
    "For an env that returns PyG or NetworkX graphs, or a dict with an 'edge_index', pass "
    "spec=GraphSpec(...). To build the graph from the observation, also pass graph=."
)


@dataclass(frozen=True)
class ObservedGraph:
    """The fields of one observation's graph by key, and what came with them.

    Attributes:
        mask: the action mask in the observation, as the env gave it.
        labels: for a NetworkX graph, how the env knows the rows of its nodes and edges.
    """

    fields: Mapping[Key, object]
    mask: object = None
    texts: Mapping[str, object] = field(default_factory=dict)
    labels: Mapping[RowType, Labels] = field(default_factory=dict)


class SpaceReader:
    """Follows ``observation_space``. Without a ``Graph`` in it, one node holds all the numbers.

    Attributes:
        graph: the path and the reader of the ``Graph`` space, if there is one.
        texts: the names of the ``Text`` entries.
    """

    def __init__(self, space: Space) -> None:
        found = {path: leaf for path, leaf in leaf_spaces(space) if path[:1] != (MASK,)}
        graphs = [(path, GraphSpace(s)) for path, s in found.items() if isinstance(s, spaces.Graph)]
        if len(graphs) > 1:
            raise ValueError(f"observation_space may hold one spaces.Graph, and has {len(graphs)}.")
        self.graph = graphs[0] if graphs else None
        if self.graph is not None:
            del found[self.graph[0]]
        elif any(path[-1:] == ("edge_index",) for path in found):
            raise ValueError(f"observation_space has an 'edge_index'. {_PASS_SPEC}")
        self._entries = field_names(found.items(), "x" if self.graph is None else "context")
        by_name = {name: leaf for name, (_, leaf) in self._entries.items()}
        self.texts = [name for name, leaf in by_name.items() if isinstance(leaf, spaces.Text)]
        try:
            fields = {name: to_spec(s) for name, s in by_name.items() if name not in self.texts}
        except ValueError as error:
            raise ValueError(f"In observation_space: {error} {_PASS_SPEC}") from None
        self.spec = GraphSpec(fields) if self.graph is None else self.graph[1].spec(fields)

    def __call__(self, observation: object, hidden: Collection[str]) -> ObservedGraph:
        if isinstance(observation, _GRAPHS):
            raise ValueError(f"The observation is a {type(observation).__name__}. {_PASS_SPEC}")
        values = {
            name: from_env(space, pick(observation, path))
            for name, (path, space) in self._entries.items()
            if name not in hidden
        }
        texts = {name: values.pop(name) for name in self.texts}
        if self.graph is None:
            values = {name: np.asarray(value)[None] for name, value in values.items()}
            values["edge_index"] = np.zeros((2, 0), np.int64)
        else:
            path, space = self.graph
            values = space.read(pick(observation, path), hidden) | values
        fields: dict[Key, object] = {(name,): value for name, value in values.items()}
        return ObservedGraph(fields, find_mask(observation), texts)


class SpecReader:
    """Reads a dict of arrays, a PyG graph or a NetworkX graph by the user's spec."""

    def __init__(self, spec: BaseGraphSpec, to_graph: Callable[[Any], object] | None) -> None:
        self.spec, self._schema, self._to_graph = spec, schema_of(spec), to_graph
        self.texts: list[str] = []
        self._declared = {key[0] for key in self._schema.keys}

    def __call__(self, observation: object, hidden: Collection[str]) -> ObservedGraph:
        built = observation if self._to_graph is None else self._to_graph(observation)
        if built is None:
            raise TypeError("The function in graph= returned None.")
        graph, beside = self._unpack(built)
        if isinstance(graph, nx.Graph):
            fields, labels = read_networkx(graph, self._schema.without(hidden), beside)
            attributes = graph.graph
        else:
            fields, labels = flatten_graph(graph), {}
            attributes = graph
            if not isinstance(graph, Mapping):
                attributes = {name: getattr(graph, name, None) for name in MASK_NAMES}
        fields = {
            key: value
            for key, value in (flatten_graph(beside) | fields).items()
            if key[0] in self._declared or key[0] not in MASK_NAMES
        }
        return ObservedGraph(fields, find_mask(built, attributes, observation), labels=labels)

    def _unpack(self, built: object) -> tuple[Any, dict[str, object]]:
        """The graph and what is beside it, as in ``{"graph": ..., "action_mask": ...}``."""
        if isinstance(built, Mapping):
            for name, value in built.items():
                if isinstance(name, str) and name not in (*self._declared, *MASK_NAMES):
                    if isinstance(value, _GRAPHS | Mapping):
                        return value, {key: entry for key, entry in built.items() if key != name}
        return built, {}
