"""Step a PettingZoo env whose agents act at once. ``turns.py`` shares the base class."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gymnasium import spaces

from graphrl.envs.adapter import BareStep
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.integrations.masks import find_mask, mask_method, read_mask
from graphrl.integrations.pettingzoo.observations import (
    AgentGraph,
    GraphSource,
    Members,
    Observations,
    PettingZooEnv,
)
from graphrl.integrations.spaces import categories, leaf_spaces, to_env, to_spec
from graphrl.integrations.wrapper import Info, MissingInfo, Wrapper
from graphrl.settings import require_function
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.specs.leaves import AgentId

STATE = "state"

MaskOf = Callable[[Any, Any, Info], object]
"""From an agent, its observation and its ``info`` to its mask."""
GroupActions = dict[str, dict[AgentId, object]]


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
