"""Reads the observations of a PettingZoo env as groups of agents on a graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeVar

import networkx as nx
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from graphrl.batching.graphs import Graphs
from graphrl.integrations.spaces import MASK, GraphSpace, Space, leaf_spaces, pick, refuse_old_gym
from graphrl.settings import require_function
from graphrl.specs.convert import empty_graph, to_arrays
from graphrl.specs.fields import NODE, EdgeType, RowType
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.leaves import AgentId
from graphrl.specs.validation import GraphError

PettingZooEnv: TypeAlias = AECEnv | ParallelEnv
Observations = dict[Any, Any]
"""By agent, as the env gives them."""
NodeOf = Callable[[Any, Any], int]
"""From an agent and its observation to its node."""
Edges = Iterable[Sequence[Any]] | np.ndarray | torch.Tensor
NamedEdge = tuple[Any, ...]
"""The names of the source and the target, and then the features if there are any."""
Value = TypeVar("Value")


# Groups


class AgentSpaces(NamedTuple):
    observation: Space  # without the mask
    action: Space


class Members:
    """The ``agents`` of each group of an env, and the ``group`` and ``spaces`` of each agent."""

    def __init__(
        self, env: PettingZooEnv, groups: Mapping[str, Collection[AgentId]] | None
    ) -> None:
        self.spaces = {agent: _spaces_of(env, agent) for agent in env.possible_agents}
        self.agents = _by_spaces(self.spaces) if groups is None else _as_named(groups, self.spaces)
        self.group = {agent: name for name, agents in self.agents.items() for agent in agents}

    def width(self, group: str) -> int:
        space = self.spaces[self.agents[group][0]].observation
        if not space.is_np_flattenable:
            raise ValueError(f"{space} is no vector. For a Graph space, pass node=.")
        return int(spaces.flatdim(space))

    def vector(self, agent: AgentId, observation: object) -> object:
        return spaces.flatten(self.spaces[agent].observation, observation)

    def split(self, by_agent: Mapping[AgentId, Value]) -> dict[str, dict[AgentId, Value]]:
        by_group: dict[str, dict[AgentId, Value]] = {name: {} for name in self.agents}
        for agent, value in by_agent.items():
            by_group[self.group[agent]][agent] = value
        return by_group


def _spaces_of(env: PettingZooEnv, agent: AgentId) -> AgentSpaces:
    seen, action = env.observation_space(agent), env.action_space(agent)
    refuse_old_gym(seen)
    refuse_old_gym(action)
    if isinstance(seen, spaces.Dict):
        seen = spaces.Dict({key: space for key, space in seen.items() if key != MASK})
    return AgentSpaces(seen, action)


def _by_spaces(spaces_of: Mapping[AgentId, AgentSpaces]) -> dict[str, list[AgentId]]:
    """Agents with equal spaces form a group, named after its first agent without the number."""
    kinds: list[AgentSpaces] = []
    lists: list[list[AgentId]] = []
    for agent, kind in spaces_of.items():
        if kind not in kinds:
            kinds.append(kind)
            lists.append([])
        lists[kinds.index(kind)].append(agent)
    names = [re.sub(r"[\W_]*\d*$", "", str(agents[0])) for agents in lists]
    if len(set(names)) < len(names) or not all(n.isidentifier() and "__" not in n for n in names):
        names = [f"group_{number}" for number in range(len(lists))]
    return dict(zip(names if len(names) > 1 else ["agents"], lists, strict=True))


def _as_named(
    groups: Mapping[str, Collection[AgentId]], spaces_of: Mapping[AgentId, AgentSpaces]
) -> dict[str, list[AgentId]]:
    if not isinstance(groups, Mapping) or not all(
        isinstance(agents, Collection) and not isinstance(agents, str) and len(agents)
        for agents in groups.values()
    ):
        raise TypeError(
            "groups must list the agents of each group, as in {'red': ['red_0', 'red_1']}; got "
            f"{groups!r:.80}."
        )
    listed = [agent for agents in groups.values() for agent in agents]
    if strangers := [agent for agent in listed if agent not in spaces_of]:
        raise ValueError(
            f"groups names {strangers[0]!r}, and possible_agents are {list(spaces_of)[:20]}."
        )
    for agent in spaces_of:
        if listed.count(agent) != 1:
            raise ValueError(f"groups must list {agent!r} once, not {listed.count(agent)} times.")
    ordered = {name: [a for a in spaces_of if a in agents] for name, agents in groups.items()}
    for name, (first, *others) in ordered.items():
        for other in others:
            if spaces_of[other] != spaces_of[first]:
                raise ValueError(
                    f"The agents of group {name!r} share a policy, so they need equal spaces. "
                    f"{first!r} has {spaces_of[first]}, and {other!r} has {spaces_of[other]}."
                )
    return ordered


# Graphs


class EdgeReader:
    """Turns edges into ``(source, target)`` names, followed by the features if ``width`` is not 0.

    An array of ints is always ``[2, E]``, as its shape would not tell for two edges. It holds
    places in ``agents``. So do pairs of ints, unless the agents' names are ints themselves.
    """

    def __init__(self, agents: list[AgentId], width: int, undirected: bool) -> None:
        self.agents, self.width, self.undirected = agents, width, undirected
        self.known = set(agents)
        self.int_names = any(isinstance(agent, Integral) for agent in agents)

    def __call__(self, edges: Edges) -> list[NamedEdge]:
        if isinstance(edges, str):
            raise TypeError(
                f"edges must be pairs of agents, got {edges!r}. To join all agents, pass "
                "itertools.permutations(env.possible_agents, 2)."
            )
        if isinstance(edges, nx.Graph):
            raise TypeError("Pass graph.edges, with undirected=True if they go both ways.")
        if isinstance(edges, nx.reportviews.OutMultiEdgeView) and not self.width:
            edges = edges(keys=False)
        if isinstance(edges, torch.Tensor):
            edges = edges.numpy(force=True)
        if isinstance(edges, np.ndarray) and not edges.size:  # [2, 0] would be two empty pairs
            return []
        if isinstance(edges, np.ndarray) and edges.dtype.kind in "iu" and not self.width:
            named = self._from_edge_index(edges)
        else:
            named = [self._named(tuple(edge)) for edge in edges]
        if not self.undirected:
            return named
        listed = {edge[:2] for edge in named}
        return named + [(b, a, *rest) for a, b, *rest in named if (b, a) not in listed]

    def _from_edge_index(self, edge_index: np.ndarray) -> list[NamedEdge]:
        if edge_index.ndim != 2 or len(edge_index) != 2:
            raise ValueError(
                f"An array of ints is an edge_index of shape [2, E]; got {list(edge_index.shape)}. "
                "If each row is an edge, pass edges.tolist()."
            )
        return [(self._at(a), self._at(b)) for a, b in edge_index.T.tolist()]

    def _named(self, edge: tuple[Any, ...]) -> NamedEdge:
        if len(edge) != (3 if self.width else 2):
            form = "(source, target, features)" if self.width else "(source, target)"
            hint = "" if self.width else " An edge_index must be an array or tensor of ints."
            raise ValueError(
                f"With edge_features={self.width}, an edge is {form}; got {edge!r:.80}.{hint}"
            )
        ends = [end.item() if isinstance(end, torch.Tensor) else end for end in edge[:2]]
        if not self.int_names and all(isinstance(end, Integral) for end in ends):
            ends = [self._at(int(end)) for end in ends]
        if not self.known.issuperset(ends):
            raise ValueError(f"The edge {tuple(ends)} must join two of {self.agents[:20]}.")
        return (*ends, *edge[2:])

    def _at(self, place: int) -> AgentId:
        if not 0 <= place < len(self.agents):
            raise ValueError(
                f"The edges' numbers are places in possible_agents, from 0 to "
                f"{len(self.agents) - 1}; got {place}."
            )
        return self.agents[place]


class AgentGraph:
    """A node per agent, and the user's edges."""

    has_features = False

    def __init__(
        self,
        members: Members,
        edges: Edges | Callable[[Observations], Edges],
        width: int,
        undirected: bool,
        context: Mapping[str, int],
    ) -> None:
        self.members, self.read = members, EdgeReader(list(members.spaces), width, undirected)
        # NetworkX's edge views can be called too, but not with observations.
        self.edges = self.read(edges) if isinstance(edges, Iterable) else edges
        if not isinstance(edges, Iterable):
            require_function("edges", edges, "observations")
        nodes = {name: {"x": members.width(name)} for name in members.agents}
        self.fields = {"edge_attr": width} if width else {}
        self.pairs = [(a, "to", b) for a in nodes for b in nodes]
        self.spec: BaseGraphSpec = GraphSpec(next(iter(nodes.values())), self.fields, context)
        if len(nodes) > 1:
            self.spec = HeteroGraphSpec(nodes, dict.fromkeys(self.pairs, self.fields), context)

    def __call__(self, seen: Observations) -> tuple[Any, dict[AgentId, int]]:
        if not seen:
            return empty_graph(schema_of(self.spec)), {}
        members = self.members
        graph: dict[RowType, dict[str, object]] = {}
        row: dict[AgentId, int] = {}
        for name, of_group in members.split(seen).items():
            graph[name] = {"x": [members.vector(*item) for item in of_group.items()]}
            row |= {agent: place for place, agent in enumerate(of_group)}
        found: dict[EdgeType, list[tuple[object, ...]]] = {pair: [] for pair in self.pairs}
        for a, b, *rest in self.read(self.edges(seen)) if callable(self.edges) else self.edges:
            if a in row and b in row:
                found[members.group[a], "to", members.group[b]].append((row[a], row[b], *rest))
        for pair, edges in found.items():
            graph[pair] = {"edge_index": np.array([e[:2] for e in edges], int).reshape(-1, 2).T}
            graph[pair] |= {name: [edge[2] for edge in edges] for name in self.fields}
        if len(members.agents) == 1:
            return graph[self.pairs[0][0]] | graph[self.pairs[0]], row
        return graph, row


class SpaceGraph:
    """The ``Graph`` space of the env's state, or those of its agents' observations side by side."""

    def __init__(
        self, env: PettingZooEnv, members: Members, node: NodeOf, context: Mapping[str, int]
    ) -> None:
        self.env, self.node = env, node
        self.has_features = isinstance(getattr(env, "state_space", None), spaces.Graph)
        observed = [members.spaces[agents[0]].observation for agents in members.agents.values()]
        holders = [env.state_space] if self.has_features else observed
        found = [list(leaf_spaces(holder)) for holder in holders]
        (self.path, space), *others = found[0]
        if others or not isinstance(space, spaces.Graph) or any(f != found[0] for f in found):
            raise ValueError(
                "node= needs a Graph as the env's state_space, or the same Graph space, with at "
                "most an action_mask beside it, as every agent's observation. Else pass edges=."
            )
        self.space = GraphSpace(space)
        self.spec, self.schema = self.space.spec(context), schema_of(self.space.spec())

    def __call__(self, seen: Observations) -> tuple[Any, dict[AgentId, int]]:
        rows = {agent: self.node(agent, observation) for agent, observation in seen.items()}
        state = self.env.state() if self.has_features else None
        if state is None and not seen:
            return empty_graph(schema_of(self.spec)), {}
        if self.has_features:
            return self.space.read(state), rows
        instances = {agent: pick(observation, self.path) for agent, observation in seen.items()}
        # Agents that see the very same graph share it.
        distinct = {id(instance): instance for instance in instances.values()}
        arrays = [to_arrays(self.schema, self.space.read(graph)) for graph in distinct.values()]
        try:
            joined = Graphs.from_arrays(arrays, self.schema)
        except GraphError as error:  # a vector env would take its number for that of an env
            raise ValueError(f"In the agents' observations: {error}") from None
        spans = dict(zip(distinct, pairwise(joined.segments[NODE].ptr.tolist()), strict=True))
        for agent, instance in instances.items():
            start, end = spans[id(instance)]
            if not 0 <= (row := rows[agent]) < end - start:
                raise ValueError(f"node= put {agent!r} at row {row} of its {end - start} nodes.")
            rows[agent] += start
        return {key[0]: values for key, values in joined.values.items()}, rows


class BuiltGraph:
    """What the user's function makes of the observations."""

    has_features = False

    def __init__(
        self, spec: BaseGraphSpec, build: Callable[[Observations], object], node: NodeOf
    ) -> None:
        self.spec, self.schema, self.build, self.node = spec, schema_of(spec), build, node

    def __call__(self, seen: Observations) -> tuple[Any, dict[AgentId, int]]:
        if not seen:
            return empty_graph(self.schema), {}
        if (graph := self.build(dict(seen))) is None:
            raise TypeError("The function in graph= returned None.")
        return graph, {agent: self.node(agent, observation) for agent, observation in seen.items()}


GraphSource = AgentGraph | SpaceGraph | BuiltGraph
"""Gives a graph and each agent's node. With ``has_features``, an agent's observation is no part of
the graph, and becomes its features."""
