"""What the adapters of parallel and turn-based PettingZoo envs share."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.integrations import spaces as bridge
from graphrl.integrations.infos import InfoExtras
from graphrl.integrations.masks import MASK, find_mask, mask_method, to_mask
from graphrl.integrations.pettingzoo.graphs import GraphSource
from graphrl.integrations.pettingzoo.members import Members
from graphrl.integrations.wrapper import Wrapper
from graphrl.specs.graph import HeteroGraphSpec

STATE = "state"


class PettingZooAdapter(Wrapper):
    """Keeps the latest observation of each agent that is alive or was just truncated."""

    _advice_on_old_api = "graphrl needs the API of PettingZoo 1.25 or later."
    _seen: dict[Any, Any]
    _infos: Any

    def __init__(
        self,
        env: Any,
        members: Members,
        graph: GraphSource,
        logged: InfoExtras,
        state: bool,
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
        self._has_state, self._warned_of_rewards = state, False

    def _begin(self, seen: Mapping[Any, Any], alive: Sequence[Any]) -> None:
        self._alive, self._owed = list(alive), dict[Any, float]()
        self._keep(seen, alive)
        self._logged.clear()
        self._log_infos()

    def _log_infos(self) -> None:
        self._logged.read(self._infos)  # some envs put what is common beside the agents
        for agent, info in (self._infos or {}).items():
            self._logged.read(info, agent)
            if agent not in self._members.group and isinstance(info, Mapping) and MASK in info:
                self._warn_of_stranger(agent, "an action mask")

    def _warn_of_stranger(self, name: Any, what: str) -> None:
        warnings.warn(
            f"The env gave {what} for {name!r}, and that is ignored, as possible_agents are "
            f"{self._members.possible[:5]}. Use the agents' names as the keys.",
            stacklevel=2,
        )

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

    def _masks(self, agents: Collection[Any]) -> dict[Any, Any]:
        members, infos = self._members, self._infos or {}
        masks = {agent: find_mask(self._seen[agent], infos.get(agent)) for agent in agents}
        if lacking := [agent for agent, mask in masks.items() if mask is None]:
            masks |= _ask_for_masks(self.env, lacking)
        return {a: to_mask(members.spaces[members.group[a]][1], mask) for a, mask in masks.items()}

    def _observation(
        self, agents: list[Any], turn: list[Any] | None = None, hidden: Collection[str] = ()
    ) -> Observation:
        """The graph of all who were seen, with the entries of ``agents``."""
        members, seen = self._members, self._seen
        graph, rows = self._graph(seen)
        if self._has_state and seen and STATE not in hidden:
            graph = {**graph, STATE: bridge.spaces.flatten(self.env.state_space, self.env.state())}
        features = {a: members.vector(a, seen[a]) for a in agents if self._graph.has_features}
        return Observation(
            graph,
            members.split({agent: rows[agent] for agent in agents}),
            features=members.split(features),
            action_mask=members.split(self._masks(agents if turn is None else turn)),
            extras=self._logged.values(),
            acting=None if turn is None else self._by_group(turn),
        )

    def _by_group(self, agents: Collection[Any]) -> dict[str, set[Any]]:
        return {name: set(own) for name, own in self._members.split(dict.fromkeys(agents)).items()}

    def _bare_actions(self, action: dict[str, dict[Any, Any]]) -> dict[Any, Any]:
        return {
            agent: bridge.to_env(self._members.spaces[name][1], value)
            for name, own in action.items()
            for agent, value in own.items()
        }

    def _outcome(self, rewards: Mapping[Any, Any], alive: list[Any], cut: list[Any]) -> Outcome:
        """``alive`` go on after this step, and ``cut`` were truncated by it."""
        earned = self._members.split(self._pay(rewards))
        self._alive = alive
        self._log_infos()
        if alive:
            return Outcome(earned, truncated=self._by_group(cut))
        self._logged.end_episode()
        if self._owed and not self._warned_of_rewards:
            self._warned_of_rewards = True
            warnings.warn(
                f"{list(self._owed)[:5]} got rewards while they were not in the env, and did not "
                "come back, so those count for nothing. Reward an agent by the step that ends it.",
                stacklevel=2,
            )
        return Outcome(earned, terminated=not cut, truncated=bool(cut))

    def _pay(self, rewards: Mapping[Any, Any]) -> dict[Any, Any]:
        """The rewards of those who took part in a step. A newcomer gets its own a step later."""
        paid = {agent: rewards[agent] for agent in self._alive if agent in rewards}
        for agent in self._alive:
            if agent in self._owed:
                paid[agent] = paid.get(agent, 0.0) + self._owed.pop(agent)
        for agent, reward in rewards.items():
            if agent not in self._members.group:
                self._warn_of_stranger(agent, "a reward")
            elif agent not in paid and reward:
                self._owed[agent] = self._owed.get(agent, 0.0) + reward
        return paid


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
