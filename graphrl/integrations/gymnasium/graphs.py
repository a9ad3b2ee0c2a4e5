"""Reads the observations of a Gymnasium env as graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np
from torch_geometric.data import Data, HeteroData

from graphrl.integrations import spaces as bridge
from graphrl.integrations.masks import find_mask
from graphrl.integrations.spaces import MASK, GraphSpace, spaces
from graphrl.specs.convert import flatten_graph
from graphrl.specs.fields import EdgeType, Key
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, schema_of
from graphrl.specs.networkx_graphs import Labels, read_networkx

_GRAPHS = Data | HeteroData | nx.Graph
_PASS_SPEC = (
    "For an env that returns PyG or NetworkX graphs, or a dict with an 'edge_index', pass "
    "spec=GraphSpec(...). To build the graph from the observation, also pass graph=."
)


@dataclass
class Reading:
    """One observation: its graph's fields by key, and what came with them."""

    fields: dict[Key, Any]
    mask: Any = None
    texts: dict[str, str] = field(default_factory=dict)
    labels: dict[str | EdgeType, Labels] = field(default_factory=dict)


class SpaceReader:
    """Follows ``observation_space``. Without a ``Graph`` in it, one node holds all the numbers."""

    def __init__(self, space: Any) -> None:
        found = {path: leaf for path, leaf in bridge.leaf_spaces(space) if path[:1] != (MASK,)}
        paths = [path for path, leaf in found.items() if isinstance(leaf, spaces.Graph)]
        if len(paths) > 1:
            raise ValueError(f"observation_space may hold one spaces.Graph, and has {len(paths)}.")
        self.graph = (paths[0], GraphSpace(found.pop(paths[0]))) if paths else None
        if self.graph is None and any(path[-1:] == ("edge_index",) for path in found):
            raise ValueError(f"observation_space has an 'edge_index'. {_PASS_SPEC}")
        self.entries = bridge.named(found.items(), "x" if self.graph is None else "context")
        self.texts = [n for n, (_, leaf) in self.entries.items() if isinstance(leaf, spaces.Text)]
        numbers = {n: leaf for n, (_, leaf) in self.entries.items() if n not in self.texts}
        try:
            fields = {name: bridge.to_spec(leaf) for name, leaf in numbers.items()}
        except ValueError as error:
            raise ValueError(f"In observation_space: {error} {_PASS_SPEC}") from None
        self.spec = GraphSpec(fields) if self.graph is None else self.graph[1].spec(fields)

    def __call__(self, seen: Any, hidden: Collection[str]) -> Reading:
        if isinstance(seen, _GRAPHS):
            raise ValueError(f"The observation is a {type(seen).__name__}. {_PASS_SPEC}")
        values = {
            name: bridge.from_env(space, bridge.pick(seen, path))
            for name, (path, space) in self.entries.items()
            if name not in hidden
        }
        texts = {name: values.pop(name) for name in self.texts}
        if self.graph is None:
            graph = {name: np.asarray(value)[None] for name, value in values.items()}
            graph["edge_index"] = np.zeros((2, 0), np.int64)
        else:
            path, space = self.graph
            graph = space.read(bridge.pick(seen, path), hidden) | values
        return Reading({(name,): value for name, value in graph.items()}, find_mask(seen), texts)


class SpecReader:
    """Reads a dict of arrays, a PyG graph or a NetworkX graph by the user's spec."""

    def __init__(self, spec: BaseGraphSpec, to_graph: Callable[[Any], Any] | None) -> None:
        self.spec, self.schema, self._to_graph = spec, schema_of(spec), to_graph
        self.texts: list[str] = []

    def __call__(self, seen: Any, hidden: Collection[str]) -> Reading:
        given = seen if self._to_graph is None else self._to_graph(seen)
        if given is None:
            raise TypeError("The function in graph= returned None.")
        graph, beside = self._unpack(given)
        if isinstance(graph, nx.Graph):
            fields, labels = read_networkx(graph, self.schema.without(hidden), beside)
            reading = Reading(fields, find_mask(given, graph.graph, seen), labels=labels)
        else:
            reading = Reading(flatten_graph(graph))
            reading.mask = find_mask(given, {MASK: reading.fields.get((MASK,))}, seen)
        reading.fields = flatten_graph(beside) | reading.fields
        if (MASK,) not in self.schema.keys:
            reading.fields = {key: own for key, own in reading.fields.items() if key[0] != MASK}
        return reading

    def _unpack(self, seen: Any) -> tuple[Any, dict[str, Any]]:
        """The graph and what is beside it, as in ``{"graph": ..., "action_mask": ...}``."""
        if isinstance(seen, Mapping):
            declared = {key[0] for key in self.schema.keys} | {MASK}
            for name, value in seen.items():
                if isinstance(name, str) and name not in declared:
                    if isinstance(value, _GRAPHS | Mapping):
                        return value, {key: own for key, own in seen.items() if key != name}
        return seen, {}
