"""The graph of a PettingZoo env: of its agents, its own, or one that the user builds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphrl.integrations import spaces as bridge
from graphrl.integrations.pettingzoo.edges import EdgeReader
from graphrl.integrations.pettingzoo.members import Members
from graphrl.integrations.spaces import GraphSpace, spaces
from graphrl.specs.convert import empty_graph, to_arrays
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.validation import check_graph


class AgentGraph:
    """A node per agent, and the user's edges."""

    has_features = False

    def __init__(
        self, members: Members, edges: Any, width: int, undirected: bool, context: Mapping[str, Any]
    ) -> None:
        self.members, self.read = members, EdgeReader(members.possible, width, undirected)
        # NetworkX's edge views can be called too, but not with observations.
        dynamic = callable(edges) and not isinstance(edges, Iterable)
        self.edges = edges if dynamic else self.read(edges)
        nodes = {name: {"x": members.width(name)} for name in members.agents}
        self.fields = {"edge_attr": width} if width else {}
        self.pairs = [(a, "to", b) for a in nodes for b in nodes]
        self.spec: BaseGraphSpec = GraphSpec(next(iter(nodes.values())), self.fields, context)
        if len(nodes) > 1:
            self.spec = HeteroGraphSpec(nodes, dict.fromkeys(self.pairs, self.fields), context)

    def __call__(self, seen: dict[Any, Any]) -> tuple[Any, dict[Any, int]]:
        if not seen:
            return empty_graph(schema_of(self.spec)), {}
        members = self.members
        graph: dict[Any, Any] = {}
        row: dict[Any, int] = {}
        for name, own in members.split(seen).items():
            graph[name] = {"x": [members.vector(*item) for item in own.items()]}
            row |= {agent: place for place, agent in enumerate(own)}
        found: dict[Any, list[Any]] = {pair: [] for pair in self.pairs}
        for a, b, *rest in self.read(self.edges(seen)) if callable(self.edges) else self.edges:
            if a in row and b in row:
                found[members.group[a], "to", members.group[b]].append((row[a], row[b], *rest))
        for pair, edges in found.items():
            graph[pair] = {"edge_index": np.array([e[:2] for e in edges], int).reshape(-1, 2).T}
            graph[pair] |= {name: [edge[2] for edge in edges] for name in self.fields}
        if len(members.agents) == 1:
            return graph[self.pairs[0][0]] | graph[self.pairs[0]], row
        return graph, row


class OwnGraph:
    """The env's state, or its agents' graphs side by side."""

    def __init__(
        self,
        env: Any,
        members: Members,
        node: Callable[[Any, Any], int],
        context: Mapping[str, Any],
    ) -> None:
        self.env, self.node = env, node
        self.has_features = isinstance(getattr(env, "state_space", None), spaces.Graph)
        found: list[Any]  # the leaves of each space that may be the graph's, with their paths
        if self.has_features:
            found = [[((), env.state_space)]]
        else:
            found = [list(bridge.leaf_spaces(seen)) for seen, _ in members.spaces.values()]
        (self.path, space), *others = found[0]
        if others or not isinstance(space, spaces.Graph) or any(f != found[0] for f in found):
            raise ValueError(
                "node= needs a Graph as the env's state_space, or the same Graph space, with at "
                "most an action_mask beside it, as every agent's observation. Else pass edges=."
            )
        self.space = GraphSpace(space)
        self.spec, self.schema = self.space.spec(context), schema_of(self.space.spec())

    def __call__(self, seen: dict[Any, Any]) -> tuple[Any, dict[Any, int]]:
        rows = {agent: self.node(agent, observation) for agent, observation in seen.items()}
        state = self.env.state() if self.has_features else None
        if state is None and not seen:
            return empty_graph(schema_of(self.spec)), {}
        if self.has_features:
            return self.space.read(state), rows
        graphs, starts, total = [], {}, 0
        for agent, observation in seen.items():
            instance = bridge.pick(observation, self.path)
            if id(instance) not in starts:  # agents that see the very same graph share it
                graphs.append(to_arrays(self.schema, self.space.read(instance)))
                size = check_graph(self.schema, graphs[-1])["node"]
                graphs[-1]["edge_index",] += total
                starts[id(instance)], total = (total, size), total + size
            start, size = starts[id(instance)]
            if not 0 <= rows[agent] < size:
                raise ValueError(f"node= put {agent!r} at row {rows[agent]} of its {size} nodes.")
            rows[agent] += start
        joined = {
            field.key[0]: np.concatenate([graph[field.key] for graph in graphs], field.dim)
            for field in self.schema.fields
        }
        return joined, rows


class BuiltGraph:
    """What the user's function makes of the observations."""

    has_features = False

    def __init__(
        self, spec: BaseGraphSpec, build: Callable[[Any], Any], node: Callable[[Any, Any], int]
    ) -> None:
        self.spec, self.schema, self.build, self.node = spec, schema_of(spec), build, node

    def __call__(self, seen: dict[Any, Any]) -> tuple[Any, dict[Any, int]]:
        if not seen:
            return empty_graph(self.schema), {}
        if (graph := self.build(dict(seen))) is None:
            raise TypeError("The function in graph= returned None.")
        return graph, {agent: self.node(agent, own) for agent, own in seen.items()}


GraphSource = AgentGraph | OwnGraph | BuiltGraph
