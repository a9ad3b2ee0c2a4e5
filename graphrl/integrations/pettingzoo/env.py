"""A PettingZoo parallel env as a graph env."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.envs.python.env import GraphEnv
from graphrl.extras import needs
from graphrl.specs.convert import empty_graph, to_arrays
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.validation import check_graph

with needs("pettingzoo"):
    from pettingzoo import AECEnv

from graphrl.integrations import spaces as bridge
from graphrl.integrations.infos import InfoExtras
from graphrl.integrations.masks import find_mask, mask_method, to_mask
from graphrl.integrations.pettingzoo.edges import EdgeReader, Edges
from graphrl.integrations.spaces import MASK, GraphSpace, spaces
from graphrl.integrations.wrapper import Wrapper


def from_pettingzoo(
    env: Any,
    edges: Edges | Callable[[dict[Any, Any]], Edges] | None = None,
    *,
    edge_features: int = 0,
    undirected: bool = False,
    node: Callable[[Any, Any], int] | None = None,
    extras: Sequence[str] = (),
) -> GraphEnv:
    """Wrap a PettingZoo parallel env. Agents may leave and join, and keep their names as ids.

    Agents with equal spaces form a group: ``"agents"`` if there is one, else named after the
    agents (``"adversary"`` for ``adversary_0``). An ``"action_mask"`` in an observation or an
    ``info`` is obeyed, and so is a method ``action_masks()`` or ``action_masks(agent)``. Only
    agents that acted on a step get its reward.

    Args:
        env: the env. ``set_seed`` seeds its next reset, modulo 2**31.
        edges: ``(source, target)`` pairs of names or of places in ``possible_agents``, a
            ``[2, E]`` array or tensor of places, or a function from the observations to one of
            these. Each agent is a node whose ``x`` is its flattened observation. An edge with an
            absent end is left out. Several groups become node types, joined by ``"to"`` edges.
        edge_features: if not 0, each edge is ``(source, target, features)`` of this width.
        undirected: each edge also goes the other way.
        node: instead of ``edges``, for an env whose ``state_space``, or else each observation
            space, is a ``spaces.Graph``: a function from an agent and its observation to its row.
        extras: keys of the agents' ``info`` to log and evaluate. Each is one number. An episode's
            value is the mean over the agents of the last that each reported.
    """
    _require_parallel_env(env)
    if (edges is None) == (node is None):
        raise ValueError(
            "Pass either edges= (pairs of names, or a function of the observations) or, if the env "
            "has a Graph space, node= (a function from an agent and its observation to its row)."
        )
    members, logged = _Members(env), InfoExtras(extras)
    if node is not None:
        return _PettingZoo(env, members, _OwnGraph(env, members, node), logged)
    return _PettingZoo(env, members, _AgentGraph(members, edges, edge_features, undirected), logged)


def _require_parallel_env(env: Any) -> None:
    bridge.require_gymnasium()
    if isinstance(env, AECEnv):
        raise TypeError("Expected a parallel env, got an AEC env. Call parallel_env(), not env().")
    if isinstance(env, bridge.gymnasium.Env) and not hasattr(env, "possible_agents"):
        raise TypeError("This is a Gymnasium env. Use from_gymnasium.")
    if isinstance(env, type) or not hasattr(env, "step"):
        raise TypeError(f"Expected an instance of a PettingZoo parallel env, got {env!r}.")
    if len(getattr(env, "possible_agents", ())) == 0:
        raise TypeError(
            f"{type(env).__name__} has no possible_agents. Set it in the constructor, to a list of "
            "every agent that can appear: the groups and their capacities come from it."
        )


class _Members:
    """The groups of an env: each agent's, and each group's spaces without the mask."""

    def __init__(self, env: Any) -> None:
        self.possible = list(env.possible_agents)
        kinds: list[tuple[Any, Any]] = []
        lists: list[list[Any]] = []
        for agent in self.possible:
            seen = env.observation_space(agent)
            bridge.require_gymnasium(seen, env.action_space(agent))
            if isinstance(seen, spaces.Dict):
                seen = spaces.Dict({key: space for key, space in seen.items() if key != MASK})
            if (kind := (seen, env.action_space(agent))) not in kinds:
                kinds.append(kind)
                lists.append([])
            lists[kinds.index(kind)].append(agent)
        names = [re.sub(r"[\W_]*\d*$", "", str(agents[0])) for agents in lists]
        if len(set(names)) < len(names) or not all(
            n.isidentifier() and "__" not in n for n in names
        ):
            names = [f"group_{number}" for number in range(len(lists))]
        self.agents = dict(zip(names if len(names) > 1 else ["agents"], lists, strict=True))
        self.spaces = dict(zip(self.agents, kinds, strict=True))
        self.group = {agent: name for name, agents in self.agents.items() for agent in agents}

    def width(self, group: str) -> int:
        if not self.spaces[group][0].is_np_flattenable:
            raise ValueError(
                f"{self.spaces[group][0]} is no vector. For a Graph space, pass node=."
            )
        return int(spaces.flatdim(self.spaces[group][0]))

    def vector(self, agent: Any, observation: Any) -> Any:
        return spaces.flatten(self.spaces[self.group[agent]][0], observation)

    def split(self, by_agent: Mapping[Any, Any]) -> dict[str, dict[Any, Any]]:
        out: dict[str, dict[Any, Any]] = {name: {} for name in self.agents}
        for agent, value in by_agent.items():
            out[self.group[agent]][agent] = value
        return out


class _AgentGraph:
    """A node per agent, and the user's edges."""

    has_features = False

    def __init__(self, members: _Members, edges: Any, width: int, undirected: bool) -> None:
        self.members, self.read = members, EdgeReader(members.possible, width, undirected)
        # NetworkX's edge views can be called too, but not with observations.
        dynamic = callable(edges) and not isinstance(edges, Iterable)
        self.edges = edges if dynamic else self.read(edges)
        nodes = {name: {"x": members.width(name)} for name in members.agents}
        self.fields = {"edge_attr": width} if width else {}
        self.pairs = [(a, "to", b) for a in nodes for b in nodes]
        self.spec: BaseGraphSpec = GraphSpec(next(iter(nodes.values())), self.fields)
        if len(nodes) > 1:
            self.spec = HeteroGraphSpec(nodes, dict.fromkeys(self.pairs, self.fields))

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
            return graph["agents"] | graph[self.pairs[0]], row
        return graph, row


class _OwnGraph:
    """The env's state, or its agents' graphs side by side."""

    def __init__(self, env: Any, members: _Members, node: Callable[[Any, Any], int]) -> None:
        self.env, self.node = env, node
        self.has_features = isinstance(getattr(env, "state_space", None), spaces.Graph)
        found: Any = (
            [[((), env.state_space)]]
            if self.has_features
            else [list(bridge.leaf_spaces(seen)) for seen, _ in members.spaces.values()]
        )
        (self.path, space), *others = found[0]
        if others or not isinstance(space, spaces.Graph) or any(f != found[0] for f in found):
            raise ValueError(
                "node= needs a Graph as the env's state_space, or the same Graph space, with at "
                "most an action_mask beside it, as every agent's observation. Else pass edges=."
            )
        self.space = GraphSpace(space)
        self.spec = self.space.spec()
        self.schema = schema_of(self.spec)

    def __call__(self, seen: dict[Any, Any]) -> tuple[Any, dict[Any, int]]:
        rows = {agent: self.node(agent, observation) for agent, observation in seen.items()}
        state = self.env.state() if self.has_features else None
        if state is None and not seen:
            return empty_graph(self.schema), {}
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
        return {
            f.key[0]: np.concatenate([graph[f.key] for graph in graphs], f.dim)
            for f in self.schema.fields
        }, rows


class _PettingZoo(Wrapper):
    _advice_on_old_api = "graphrl needs the parallel API of PettingZoo 1.25 or later."

    def __init__(
        self, env: Any, members: _Members, graph: _AgentGraph | _OwnGraph, logged: InfoExtras
    ) -> None:
        heterogeneous = isinstance(graph.spec, HeteroGraphSpec)
        agents = {
            name: Agents(
                bridge.to_spec(action, action=True),
                len(members.agents[name]),
                node_type=name if heterogeneous else None,
                observation=members.width(name) if graph.has_features else None,
            )
            for name, (_, action) in members.spaces.items()
        }
        super().__init__(graph.spec, agents=agents, extras=logged.widths)
        self.env, self._members, self._graph, self._logged = env, members, graph, logged

    def new_episode(self) -> None:
        seen, self._infos = self._reset_inner()
        self._keep(seen, self.env.agents)
        self._logged.clear()
        self._log_infos()

    def _log_infos(self) -> None:
        self._logged.read(self._infos)  # some envs put what is common beside the agents
        for agent, info in (self._infos or {}).items():
            self._logged.read(info, agent)

    def read_bare(
        self, seen: Any, info: Any, terminated: Any, truncated: Any, first: bool
    ) -> Observation:
        terminated, truncated = terminated or {}, truncated or {}
        if not all(isinstance(own, Mapping) for own in (seen, terminated, truncated)):
            raise TypeError(
                "Expected the dicts by agent that the env's reset() or step() returns, each as an "
                "argument of its own."
            )
        # An env that was never reset only describes the spaces, and lists no agents.
        listed = getattr(self.env, "agents", None)
        present = [a for a in listed if a in seen] if listed else list(seen)
        alive = [a for a in present if not (terminated.get(a) or truncated.get(a))]
        before = () if first else self._acted
        cut = [a for a in before if truncated.get(a) and not terminated.get(a)]
        ended = {a for a in seen if terminated.get(a) or truncated.get(a)}
        if ignored := seen.keys() - {*present, *before, *ended}:
            warnings.warn(
                f"{list(ignored)[:5]} have observations, but get no action, as the wrapped env's "
                "agents lacks them. Is that the env that you step?",
                stacklevel=3,
            )
        self._keep(seen, alive + cut)
        self._infos = info
        if info is None and all(mask is None for mask in self._masks().values()):
            self._ask_for_info()
        return self._observation(alive)

    def bare_action(self, action: dict[str, dict[Any, Any]]) -> dict[Any, Any]:
        self._acted = {
            agent: bridge.to_env(self._members.spaces[name][1], value)
            for name, own in action.items()
            for agent, value in own.items()
        }
        return dict(self._acted)

    def _keep(self, seen: Mapping[Any, Any] | None, present: Sequence[Any]) -> None:
        self._seen = {}
        for agent in present:
            if agent not in self._members.group:
                raise ValueError(f"Agent {agent!r} is not in possible_agents.")
            if seen is None or seen.get(agent) is None:
                raise ValueError(
                    f"Agent {agent!r} has no observation, and only a terminated agent may lack "
                    "one. A truncated agent needs one, because its value stands for the rest of "
                    "the episode."
                )
            self._seen[agent] = seen[agent]

    def _masks(self) -> dict[Any, Any]:
        members, infos = self._members, self._infos or {}
        masks = {agent: find_mask(seen, infos.get(agent)) for agent, seen in self._seen.items()}
        if lacking := [agent for agent, mask in masks.items() if mask is None]:
            masks |= _ask_for_masks(self.env, lacking)
        return {a: to_mask(members.spaces[members.group[a]][1], mask) for a, mask in masks.items()}

    def observe(self) -> Observation:
        return self._observation(list(self._seen))

    def _observation(self, agents: list[Any]) -> Observation:
        """The graph of all who were seen, with the entries of ``agents``."""
        members, seen, masks = self._members, self._seen, self._masks()
        graph, rows = self._graph(seen)
        features = {a: members.vector(a, seen[a]) for a in agents if self._graph.has_features}
        return Observation(
            graph,
            members.split({agent: rows[agent] for agent in agents}),
            features=members.split(features),
            action_mask=members.split({agent: masks[agent] for agent in agents}),
            extras=self._logged.values(),
        )

    def act(self, action: dict[str, dict[Any, Any]]) -> Outcome:
        members, taken = self._members, self.bare_action(action)
        seen, rewards, terminated, truncated, self._infos = self._step_inner(taken)
        cut = [agent for agent in taken if truncated.get(agent) and not terminated.get(agent)]
        alive = [a for a in self.env.agents if not (terminated.get(a) or truncated.get(a))]
        self._keep(seen, alive + cut)
        self._log_infos()
        earned = members.split({agent: rewards[agent] for agent in taken if agent in rewards})
        if not alive:
            self._logged.end_episode()
            return Outcome(earned, terminated=not cut, truncated=bool(cut))
        by_group = members.split(dict.fromkeys(cut))
        return Outcome(earned, truncated={name: set(own) for name, own in by_group.items()})


def _ask_for_masks(env: Any, agents: list[Any]) -> dict[Any, Any]:
    """What ``action_masks(agent)`` gives, or ``action_masks()`` as a dict by agent."""
    method = mask_method(env)
    if callable(method) and inspect.signature(method).parameters:
        return {agent: method(agent) for agent in agents}
    masks = method() if callable(method) else method
    if masks is None:
        return {}
    if not isinstance(masks, Mapping) or not masks.keys() <= set(env.possible_agents):
        raise ValueError(f"action_masks() must return a dict by agent, got {masks!r:.80}.")
    return {agent: masks.get(agent) for agent in agents}
