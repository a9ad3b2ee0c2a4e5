"""Which agents of a PettingZoo env form a group."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from graphrl.integrations import spaces as bridge
from graphrl.integrations.spaces import MASK, filler, spaces


class Members:
    """The groups of an env.

    Attributes:
        agents: the agents of each group.
        spaces: each group's observation space, without the mask, and its action space.
        group: the group of each agent.
    """

    def __init__(self, env: Any, groups: Mapping[str, Iterable[Any]] | None) -> None:
        self.possible = list(env.possible_agents)
        spaces_of = {agent: _spaces_of(env, agent) for agent in self.possible}
        self.agents = _by_spaces(spaces_of) if groups is None else _as_given(groups, spaces_of)
        self.spaces = {name: spaces_of[agents[0]] for name, agents in self.agents.items()}
        self.group = {agent: name for name, agents in self.agents.items() for agent in agents}

    def width(self, group: str) -> int:
        if not self.spaces[group][0].is_np_flattenable:
            raise ValueError(
                f"{self.spaces[group][0]} is no vector. For a Graph space, pass node=."
            )
        return int(spaces.flatdim(self.spaces[group][0]))

    def vector(self, agent: Any, observation: Any) -> Any:
        return spaces.flatten(self.spaces[self.group[agent]][0], observation)

    def blank(self, agent: Any) -> Any:
        """An observation that stands for none."""
        return filler(self.spaces[self.group[agent]][0])

    def split(self, by_agent: Mapping[Any, Any]) -> dict[str, dict[Any, Any]]:
        out: dict[str, dict[Any, Any]] = {name: {} for name in self.agents}
        for agent, value in by_agent.items():
            out[self.group[agent]][agent] = value
        return out


def _spaces_of(env: Any, agent: Any) -> tuple[Any, Any]:
    seen, action = env.observation_space(agent), env.action_space(agent)
    bridge.require_gymnasium(seen, action)
    if isinstance(seen, spaces.Dict):
        seen = spaces.Dict({key: space for key, space in seen.items() if key != MASK})
    return seen, action


def _by_spaces(spaces_of: Mapping[Any, tuple[Any, Any]]) -> dict[str, list[Any]]:
    kinds: list[tuple[Any, Any]] = []
    lists: list[list[Any]] = []
    for agent, kind in spaces_of.items():
        if kind not in kinds:
            kinds.append(kind)
            lists.append([])
        lists[kinds.index(kind)].append(agent)
    names = [re.sub(r"[\W_]*\d*$", "", str(agents[0])) for agents in lists]
    if len(set(names)) < len(names) or not all(n.isidentifier() and "__" not in n for n in names):
        names = [f"group_{number}" for number in range(len(lists))]
    return dict(zip(names if len(names) > 1 else ["agents"], lists, strict=True))


def _as_given(groups: Any, spaces_of: Mapping[Any, tuple[Any, Any]]) -> dict[str, list[Any]]:
    if not isinstance(groups, Mapping) or not all(
        isinstance(own, Collection) and not isinstance(own, str) and len(own)
        for own in groups.values()
    ):
        raise TypeError(
            "groups must list the agents of each group, as in {'red': ['red_0', 'red_1']}; got "
            f"{groups!r:.80}."
        )
    listed = [agent for own in groups.values() for agent in own]
    if strangers := [agent for agent in listed if agent not in spaces_of]:
        raise ValueError(
            f"groups names {strangers[0]!r}, and possible_agents are {list(spaces_of)[:20]}."
        )
    for agent in spaces_of:
        if listed.count(agent) != 1:
            raise ValueError(f"groups must list {agent!r} once, not {listed.count(agent)} times.")
    ordered = {name: [a for a in spaces_of if a in own] for name, own in groups.items()}
    for name, (first, *others) in ordered.items():
        for other in others:
            if spaces_of[other] != spaces_of[first]:
                raise ValueError(
                    f"The agents of group {name!r} share a policy, so they need equal spaces. "
                    f"{first!r} has {spaces_of[first]}, and {other!r} has {spaces_of[other]}."
                )
    return ordered
