"""A Gymnasium env with a tuple of agents, read as a PettingZoo env whose agents are numbers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from graphrl.envs.adapter import BareStep
from graphrl.envs.protocol import Observation
from graphrl.integrations.pettingzoo.adapter import GroupActions, ParallelAdapter
from graphrl.integrations.pettingzoo.observations import AgentGraph, Members
from graphrl.integrations.spaces import Space, filler
from graphrl.integrations.wrapper import Info
from graphrl.specs.leaves import AgentId


def from_tuples(
    env: gymnasium.Env[Any, Any], edges: Any, extras: Sequence[str], costs: Sequence[str], mask: Any
) -> TuplesAdapter:
    both: tuple[Any, Any] = env.observation_space, env.action_space
    if not all(isinstance(space, spaces.Tuple) for space in both) or len(set(map(len, both))) > 1:
        raise ValueError(
            "edges= is for an env whose observation_space and action_space are each a Tuple with "
            f"an entry for each agent. This one has {both[0]!s:.80} and {both[1]!s:.80}."
        )
    numbered = _Numbered(env)
    if isinstance(edges, str):
        if edges != "all":
            raise ValueError(f"edges must be 'all', pairs of numbers or a function, got {edges!r}.")
        edges = list(permutations(numbered.possible_agents, 2))
    members = Members(numbered, None)
    graph = AgentGraph(members, edges, 0, False, {})
    return TuplesAdapter(numbered, members, graph, extras, costs, False, mask)


class _Numbered(ParallelEnv):
    def __init__(self, env: Any) -> None:
        self.env, self.possible_agents = env, list(range(len(env.action_space)))

    def observation_space(self, agent: int) -> Space:
        return self.env.observation_space[agent]

    def action_space(self, agent: int) -> Space:
        return self.env.action_space[agent]

    def by_agent(self, values: Any, name: str) -> dict[int, Any]:
        """A single value is everyone's."""
        count = len(self.possible_agents)
        if not isinstance(values, Sequence) and np.ndim(values) == 0:
            values = [values] * count
        if len(values) != count:
            raise ValueError(f"The env has {count} agents, and gave {len(values)} {name}.")
        return dict(enumerate(values))

    def as_tuple(self, actions: dict[int, Any]) -> tuple[Any, ...]:
        """An agent that has ended still needs an action."""
        return tuple(
            actions[a] if a in actions else filler(self.action_space(a))
            for a in self.possible_agents
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[int, Any], Any]:
        seen, info = self.env.reset(seed=seed)
        self.agents = list(self.possible_agents)
        return self.by_agent(seen, "observations"), info

    def step(self, actions: tuple[Any, ...]) -> tuple[Any, ...]:
        *values, info = self.env.step(actions)
        if np.ndim(values[1]) == 0:  # a team's reward, which its agents share out
            values[1] = [
                values[1] / len(self.agents) * (a in self.agents) for a in self.possible_agents
            ]
        names = ("observations", "rewards", "terminations", "truncations")
        seen, rewards, terminated, truncated = map(self.by_agent, values, names)
        rewards = {
            agent: reward for agent, reward in rewards.items() if reward or agent in self.agents
        }
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return seen, rewards, terminated, truncated, info

    def close(self) -> None:
        self.env.close()


class TuplesAdapter(ParallelAdapter):
    """A controller of this env takes and returns the Gymnasium env's own tuples."""

    def inner_env(self) -> object:
        return self.env.env

    def _info_of(self, agent: AgentId) -> Info:
        return self._infos

    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation:
        self.env.agents, by_agent = None, self.env.by_agent  # the caller steps the env itself
        ends = [
            by_agent(False if flags is None else flags, "flags")
            for flags in (step.terminated, step.truncated)
        ]
        seen = by_agent(step.seen, "observations")
        return super().read_bare(
            BareStep(seen, step.info or {}, ends[0], ends[1], step.first), hidden
        )

    def bare_action(self, action: GroupActions) -> tuple[Any, ...]:
        return self.env.as_tuple(super().bare_action(action))
