"""A PettingZoo env as a graph env."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium import spaces
from pettingzoo import AECEnv

from graphrl.envs.adapter import BareStep
from graphrl.envs.declaration import read_reward
from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.integrations.masks import find_mask, mask_method, read_mask
from graphrl.integrations.pettingzoo.observations import (
    AgentGraph,
    BuiltGraph,
    Edges,
    GraphSource,
    Members,
    NodeOf,
    Observations,
    PettingZooEnv,
    SpaceGraph,
)
from graphrl.integrations.spaces import categories, filler, leaf_spaces, to_env, to_spec
from graphrl.integrations.wrapper import Info, MissingInfo, Wrapper
from graphrl.settings import require_function
from graphrl.specs.graph import BaseGraphSpec, HeteroGraphSpec
from graphrl.specs.leaves import AgentId

STATE = "state"

MaskOf = Callable[[Any, Any, Info], object]
"""From an agent, its observation and its ``info`` to its mask."""
GroupActions = dict[str, dict[AgentId, object]]


def from_pettingzoo(
    env: PettingZooEnv,
    edges: Edges | Callable[[Observations], Edges] | None = None,
    *,
    edge_features: int = 0,
    undirected: bool = False,
    node: NodeOf | None = None,
    extras: Sequence[str] = (),
    costs: Sequence[str] = (),
    groups: Mapping[str, Collection[AgentId]] | None = None,
    state: bool = False,
    spec: BaseGraphSpec | None = None,
    graph: Callable[[Observations], object] | None = None,
    mask: MaskOf | None = None,
) -> GraphEnv:
    """Wrap a PettingZoo env. Agents may leave and join, and keep their names as ids.

    An ``"action_mask"`` in an observation or an ``info`` is obeyed. It has the form that the
    action space's ``sample`` takes, or is one row of flags. In a turn-based (AEC) env each turn is
    a step, on which the other agents wait.

    Args:
        env: the env. ``set_seed`` seeds its next reset, modulo 2**31.
        edges: ``(source, target)`` pairs of names or of places in ``possible_agents``, a
            ``[2, E]`` array or tensor of places, or a function from the observations to one of
            these. Each agent is a node whose ``x`` is its flattened observation, which only edges
            pass on. An edge with an absent end is left out. Several groups become node types,
            joined by ``"to"`` edges.
        edge_features: if not 0, each edge is ``(source, target, features)`` of this width.
        undirected: each edge also goes the other way.
        node: instead of ``edges``, for an env whose ``state_space``, or else each observation
            space, is a ``spaces.Graph``: a function from an agent and its observation to its row.
        extras: keys of the agents' ``info`` to log and evaluate. Each is one number. An episode's
            value is the mean over the agents of the last that each reported, or else NaN.
        costs: keys of ``info`` that hold a step's cost, as in :class:`Outcome`. It is the sum over
            the agents, or in a turn-based env that of the agent that has just acted.
        groups: the agents of each group, which share a policy. By default, agents with equal spaces
            form a group: ``"agents"`` if there is one, else named after the agents
            (``"adversary"`` for ``adversary_0``).
        state: add the env's flattened ``state()`` as the context field ``"state"``. To keep it from
            the actors, train with ``critic_only=["state"]``.
        spec: the spec of what ``graph`` returns. In a heterogeneous one, each group sits on the
            node type of its name.
        graph: instead of ``edges``, a function from the observations by agent to a dict of arrays,
            a PyG graph or a NetworkX graph. ``node`` then gives each agent's row or label there.
        mask: for a mask in another place or form, a function from an agent, its observation and its
            ``info`` to the mask, or to None if all is allowed.

    Returns:
        A :class:`GraphEnv` with groups of agents, which steps ``env``.

    Examples:
        >>> from mpe2 import simple_spread_v4
        >>> edges = [("agent_0", "agent_1"), ("agent_1", "agent_2")]
        >>> env = gr.from_pettingzoo(simple_spread_v4.parallel_env(), edges, undirected=True)
        >>> env.reset()["graph", "edge_index"].shape
        torch.Size([2, 4])
    """
    _require_pettingzoo_env(env)
    require_function("graph", graph, "observations")
    require_function("node", node, "agent", "observation")
    members = Members(env, groups)
    context = {STATE: _state_width(env)} if state and graph is None else {}
    source: GraphSource
    if graph is not None or spec is not None:
        has_other_graph = edges is not None or edge_features or undirected or state
        if graph is None or spec is None or node is None or has_other_graph:
            raise ValueError(
                "graph= is a function of the observations, and needs spec= and node=. It does not "
                "go with edges=, edge_features=, undirected= or state=."
            )
        source = BuiltGraph(spec, graph, node)
    elif edges is not None and node is None:
        source = AgentGraph(members, edges, edge_features, undirected, context)
    elif node is not None and edges is None:
        source = SpaceGraph(env, members, node, context)
    else:
        raise ValueError(
            "Pass either edges= (pairs of names, or a function of the observations) or, if the env "
            "has a Graph space, node= (a function from an agent and its observation to its row). "
            "For any other graph, pass spec=, graph= and node=."
        )
    adapter = TurnsAdapter if isinstance(env, AECEnv) else ParallelAdapter
    return adapter(env, members, source, extras, costs, state, mask)


def _require_pettingzoo_env(env: PettingZooEnv) -> None:
    if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
        raise TypeError(
            "This is a Gymnasium env. Use from_gymnasium, with edges= if it has several agents."
        )
    if isinstance(env, type) or not hasattr(env, "step"):
        raise TypeError(f"Expected an instance of a PettingZoo env, got {env!r}.")
    if len(getattr(env, "possible_agents", ())) == 0:
        raise TypeError(
            f"{type(env).__name__} has no possible_agents. Set it in the constructor, to a list of "
            "every agent that can appear: the groups and their capacities come from it."
        )


def _state_width(env: PettingZooEnv) -> int:
    space = getattr(env, "state_space", None)
    if not isinstance(space, spaces.Space) or not space.is_np_flattenable:
        raise ValueError(
            f"state=True needs a state_space of numbers, such as a Box, and the env has {space}."
        )
    return int(spaces.flatdim(space))


class PettingZooAdapter(Wrapper):
    """What parallel and turn-based envs share.

    It keeps the latest observation of each agent that is alive or was just truncated.
    """

    _advice_on_old_api = "graphrl needs the API of PettingZoo 1.25 or later."

    def __init__(
        self,
        env: PettingZooEnv,
        members: Members,
        graph: GraphSource,
        extras: Sequence[str],
        costs: Sequence[str],
        state: bool,
        mask: MaskOf | None,
    ) -> None:
        require_function("mask", mask, "agent", "observation", "info")
        heterogeneous = isinstance(graph.spec, HeteroGraphSpec)
        agents = {
            name: Agents(
                to_spec(members.spaces[ids[0]].action, action=True),
                len(ids),
                node_type=name if heterogeneous else None,
                observation=members.width(name) if graph.has_features else None,
                private=isinstance(graph, AgentGraph),
            )
            for name, ids in members.agents.items()
        }
        super().__init__(env, graph.spec, extras, costs, agents=agents)
        self.members, self._graph, self._has_state, self._users_mask = members, graph, state, mask
        self._has_mask_method = mask_method(env) is not None

        self._seen: Observations = {}
        self._infos: Info = {}
        self._alive: list[AgentId] = []
        self._turn: list[AgentId] | None = None  # None if all act
        self._owed: dict[AgentId, float] = {}

    def observe(self) -> Observation:
        acting = list(self._seen) if self._turn is None else self._turn
        return self._observation(list(self._seen), self._masks(acting))

    def _begin(self, seen: Observations, alive: Sequence[AgentId]) -> None:
        self._alive = list(alive)
        self._keep(seen, alive)
        self._note_infos()

    def _note_infos(self) -> None:
        self._note_extras(self._infos)  # some envs put what is common beside the agents
        for agent, info in self._infos.items():
            self._note_extras(info, agent)

    def _unknown_agent(self, name: object, what: str) -> ValueError:
        return ValueError(
            f"The env gave {what} for {name!r}, and possible_agents are "
            f"{list(self.members.spaces)[:5]}. Use the agents' names as the keys."
        )

    def _keep(self, seen: Observations | None, present: Sequence[AgentId]) -> None:
        self._seen = {}
        for agent in present:
            if agent not in self.members.group:
                raise ValueError(f"Agent {agent!r} is not in possible_agents.")
            if seen is None or seen.get(agent) is None:
                raise ValueError(
                    f"Agent {agent!r} has no observation, and only a terminated agent may lack "
                    "one. A truncated agent needs one, because its value stands for the rest of "
                    "the episode."
                )
            self._seen[agent] = seen[agent]

    def _masks(self, agents: Collection[AgentId]) -> dict[AgentId, object]:
        if self._users_mask is None:
            masks = self._standard_masks(agents)
        else:
            masks = {a: self._users_mask(a, self._seen[a], self._info_of(a)) for a in agents}
        return {a: read_mask(self.members.spaces[a].action, masks[a]) for a in agents}

    def _info_of(self, agent: AgentId) -> Info:
        return self._infos.get(agent, {})

    def _standard_masks(self, agents: Collection[AgentId]) -> dict[AgentId, object]:
        """Those in each agent's observation or ``info``. One in another place is refused."""
        for name in self._infos.keys() - self.members.group.keys():
            if find_mask(self._infos[name]) is not None:
                raise self._unknown_agent(name, "an action mask")
        masks = {agent: find_mask(self._seen[agent], self._infos.get(agent)) for agent in agents}
        lacking = [agent for agent in self._alive if agent in masks and masks[agent] is None]
        if lacking and (self._has_mask_method or find_mask(self._infos) is not None):
            raise ValueError(
                f"The env has action masks, but not in the observation or info of {lacking[0]!r}. "
                "Pass a function for them, such as "
                "mask=lambda agent, observation, info: env.action_masks(agent)."
            )
        return masks

    def _observation(
        self, agents: list[AgentId], masks: Mapping[AgentId, object], hidden: Collection[str] = ()
    ) -> Observation:
        """The graph of all who were seen, with the entries of ``agents``."""
        members, seen = self.members, self._seen
        graph, rows = self._graph(seen)
        if self._has_state and seen and STATE not in hidden:
            graph = {**graph, STATE: spaces.flatten(self.env.state_space, self.env.state())}
        features = {a: members.vector(a, seen[a]) for a in agents if self._graph.has_features}
        return Observation(
            graph,
            members.split({agent: rows[agent] for agent in agents}),
            features=members.split(features),
            action_mask=members.split(masks),
            extras=self._latest_extras(),
            acting=None if self._turn is None else self._by_group(self._turn),
        )

    def _by_group(self, agents: Collection[AgentId]) -> dict[str, set[AgentId]]:
        return {name: set(ids) for name, ids in self.members.split(dict.fromkeys(agents)).items()}

    def bare_action(self, action: GroupActions) -> Any:
        return {
            agent: to_env(self.members.spaces[agent].action, value)
            for by_agent in action.values()
            for agent, value in by_agent.items()
        }

    def _outcome(
        self,
        rewards: Mapping[AgentId, float],
        alive: list[AgentId],
        cut: list[AgentId],
        costs: dict[str, float] | None,
    ) -> Outcome:
        """``alive`` go on after this step, and ``cut`` were truncated by it."""
        owed = self._owed
        for agent, reward in rewards.items():
            if agent not in self.members.group:
                raise self._unknown_agent(agent, "a reward")
            owed[agent] = owed[agent] + reward if owed.get(agent) else reward
        # Only those who took part in the step are paid, so a newcomer gets its own a step later.
        earned = self.members.split({a: owed.pop(a) for a in self._alive if a in owed})
        self._alive = alive
        self._note_infos()
        if alive:
            return Outcome(earned, truncated=self._by_group(cut), costs=costs)
        self._warn_of_missing_extras()
        if unpaid := [agent for agent in owed if owed[agent]]:
            raise ValueError(
                f"{unpaid[:5]} got rewards while they were not in the env, and did not act again, "
                "so no action earned those. Reward an agent at the latest on the step that ends it."
            )
        return Outcome(earned, terminated=not cut, truncated=bool(cut), costs=costs)


class ParallelAdapter(PettingZooAdapter):
    """For an env whose agents act at once."""

    def new_episode(self) -> None:
        seen, self._infos = self._first_observation()
        self._owed = {}
        self._begin(seen, self.env.agents)

    def act(self, action: GroupActions) -> Outcome:
        stepped = self._step_inner(self.bare_action(action))
        seen, rewards, terminated, truncated, self._infos = stepped
        named = {"rewards": rewards, "terminations": terminated, "truncations": truncated}
        for name, value in named.items():
            if not isinstance(value, Mapping):
                raise ValueError(
                    f"step() must return its {name} as a dict by agent: {value!r:.60}."
                )
        for what, flags in (("a termination", terminated), ("a truncation", truncated)):
            # Beside the agents' own flags, one such as RLlib's "__all__" only repeats them.
            ended = [agent for agent in flags if flags[agent]]
            if ended and self.members.group.keys().isdisjoint(ended):
                raise self._unknown_agent(ended[0], what)
        cut = [a for a in self._alive if truncated.get(a) and not terminated.get(a)]
        alive = [a for a in self.env.agents if not (terminated.get(a) or truncated.get(a))]
        self._keep(seen, alive + cut)
        return self._outcome(
            rewards, alive, cut, self._costs_in(self._infos, *self._infos.values())
        )

    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation:
        seen, terminated, truncated = step.seen, step.terminated or {}, step.truncated or {}
        if not all(isinstance(value, Mapping) for value in (seen, terminated, truncated)):
            raise TypeError(
                "Expected the dicts by agent that the env's reset() or step() returns, each as an "
                "argument of its own."
            )
        # An env that was never reset only describes the spaces, and lists no agents.
        listed = getattr(self.env, "agents", None)
        present = [a for a in listed if a in seen] if listed else list(seen)
        alive = [a for a in present if not (terminated.get(a) or truncated.get(a))]
        before = () if step.first else self._alive
        cut = [a for a in before if truncated.get(a) and not terminated.get(a)]
        ended = {a for a in seen if terminated.get(a) or truncated.get(a)}
        if ignored := seen.keys() - {*present, *before, *ended}:
            raise ValueError(
                f"{list(ignored)[:5]} have observations, but the wrapped env's agents lacks them. "
                "Step the very env that you wrapped. If they are not to act, leave them out."
            )
        self._keep(seen, alive + cut)
        self._infos, self._alive = step.info or {}, alive
        if step.info is None:
            self._infos = {agent: MissingInfo() for agent in alive if self._takes_mask(agent)}
        masks = self._masks(alive)
        return self._observation(alive, masks, hidden)

    def _takes_mask(self, agent: AgentId) -> bool:
        parts = leaf_spaces(self.members.spaces[agent].action)
        return any(categories(space) is not None for _, space in parts)


class TurnsAdapter(PettingZooAdapter):
    """For an AEC env, whose agents take turns. Each turn is one step.

    ``rewards`` says on which step a reward comes, and ``last()`` what an agent has earned since it
    acted. Some envs fill in only one of the two.
    """

    _earned: dict[AgentId, float]
    """By agent, what has been counted since its last action."""

    def new_episode(self) -> None:
        self._reset_inner()
        self._infos, self._owed, self._earned = dict(self.env.infos), {}, {}
        self._dismiss_ended()
        self._seen, self._turn = {}, [self.env.agent_selection]
        self._begin(self._look(self._living()), self._living())

    def act(self, action: GroupActions) -> Outcome:
        env = self.env
        self._earned.pop(mover := env.agent_selection, None)
        env.step(self.bare_action(action))
        rewards, self._infos = dict(env.rewards), dict(env.infos)
        costs = self._costs_in(self._infos.get(mover))  # the others' are from their own turns
        for agent, reward in rewards.items():
            self._earned[agent] = self._earned.get(agent, 0.0) + read_reward(reward)
        cut = [a for a in self._alive if env.truncations.get(a) and not env.terminations.get(a)]
        last_seen = self._look(cut)  # while the env still knows them
        self._dismiss_ended()
        alive = self._living()
        # A truncated agent keeps its turn, as its value stands for a game that goes on from there.
        self._turn = [env.agent_selection] if env.agent_selection in alive + cut else []
        self._infos = {**self._infos, **env.infos}
        self._keep(last_seen | self._look(alive), alive + cut)
        return self._outcome(rewards, alive, cut, costs)

    def _settle(self) -> None:
        """Pay what only ``last()`` has, to the agent whose turn it is and those that have ended."""
        env = self.env
        for agent, total in getattr(env, "_cumulative_rewards", {}).items():
            if agent != env.agent_selection and not self._has_ended(agent):
                continue
            total, counted = read_reward(total), self._earned.get(agent, 0.0)
            if not total or math.isclose(total, counted, rel_tol=1e-4, abs_tol=1e-4):
                continue
            if counted:
                raise ValueError(
                    f"last() pays {agent!r} {total}, and its rewards since its last action add up "
                    f"to {counted}. In step(), set the acting agent's _cumulative_rewards to 0, "
                    "write all rewards anew, and call _accumulate_rewards()."
                )
            self._owed[agent] = self._owed.get(agent, 0.0) + total
            self._earned[agent] = total

    def _has_ended(self, agent: AgentId) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def _living(self) -> list[AgentId]:
        return [agent for agent in self.env.agents if not self._has_ended(agent)]

    def _dismiss_ended(self) -> None:
        """An agent that has ended gets a last turn, without an action, in which it leaves."""
        self._settle()
        for _ in range(len(self.env.agents)):
            if self._living() and self._has_ended(self.env.agent_selection):
                self.env.step(None)
                self._settle()

    def _look(self, agents: Collection[AgentId]) -> Observations:
        """An env may give a waiting agent no observation. It then keeps its last, or has zeros."""
        seen: Observations = {}
        for agent in agents:
            if agent == self.env.agent_selection:
                seen[agent] = self.env.observe(agent)
                continue
            with suppress(LookupError):  # PettingZoo's own loop never asks for a waiting agent's
                seen[agent] = self.env.observe(agent)
            if seen.get(agent) is None:
                seen[agent] = self._seen.get(agent, filler(self.members.spaces[agent].observation))
        return seen

    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation | None:
        env = self.env
        if not getattr(env, "agents", None):
            raise ValueError(
                "A controller reads whose turn it is from the turn-based env that you wrapped, and "
                "that has no agents. Reset and step that very env."
            )
        if self._has_ended(env.agent_selection):
            return None
        if step.first:
            self._seen = {}
        self._alive, self._infos = self._living(), dict(env.infos)
        self._keep(self._look(self._alive) | {env.agent_selection: step.seen}, self._alive)
        self._turn = [env.agent_selection]
        return self._observation(self._alive, self._masks(self._turn), hidden)

    def bare_action(self, action: GroupActions) -> object:
        """None on the turn of a group that has no action."""
        return super().bare_action(action).get(self.env.agent_selection)
