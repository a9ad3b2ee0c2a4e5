"""Step a PettingZoo env whose agents take turns."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress

from graphrl.envs.adapter import BareStep
from graphrl.envs.declaration import read_reward
from graphrl.envs.protocol import Observation, Outcome
from graphrl.integrations.pettingzoo.adapter import GroupActions, PettingZooAdapter
from graphrl.integrations.pettingzoo.observations import Observations
from graphrl.integrations.spaces import filler
from graphrl.specs.leaves import AgentId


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
