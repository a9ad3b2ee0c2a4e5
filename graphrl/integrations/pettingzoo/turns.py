"""A PettingZoo env whose agents take turns (an AEC env). Each turn is one step."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.python.adapter import BareStep
from graphrl.integrations.pettingzoo.adapter import PettingZooAdapter


class TurnsAdapter(PettingZooAdapter):
    def new_episode(self) -> None:
        self.env.reset(seed=self._take_seed())
        self._infos = dict(self.env.infos)
        self._dismiss_ended()
        self._seen, self._turn = {}, [self.env.agent_selection]
        self._begin(self._look(self._living()), self._living())

    def observe(self) -> Observation:
        return self._observation(list(self._seen), self._turn)

    def act(self, action: dict[str, dict[Any, Any]]) -> Outcome:
        env = self.env
        env.step(self.bare_action(action))
        rewards, self._infos = dict(env.rewards), dict(env.infos)
        cut = [a for a in self._alive if env.truncations.get(a) and not env.terminations.get(a)]
        last_seen = self._look(cut)  # while the env still knows them
        self._dismiss_ended()
        alive = self._living()
        # Also at a time limit, whose values stand for a game that goes on with that turn.
        self._turn = [env.agent_selection] if env.agent_selection in alive + cut else []
        self._infos |= env.infos
        self._keep(last_seen | self._look(alive), alive + cut)
        return self._outcome(rewards, alive, cut)

    def _has_ended(self, agent: Any) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def _living(self) -> list[Any]:
        return [agent for agent in self.env.agents if not self._has_ended(agent)]

    def _dismiss_ended(self) -> None:
        """An agent that has ended gets a last turn, without an action, in which it leaves."""
        for _ in range(len(self.env.agents)):
            if self._living() and self._has_ended(self.env.agent_selection):
                self.env.step(None)

    def _look(self, agents: Collection[Any]) -> dict[Any, Any]:
        """An env may give a waiting agent no observation. It then keeps its last, or has zeros."""
        seen = {}
        for agent in agents:
            seen[agent] = self.env.observe(agent)
            if seen[agent] is None and agent != self.env.agent_selection:
                seen[agent] = self._seen.get(agent, self._members.blank(agent))
        return seen

    def read_bare(self, given: BareStep, hidden: Collection[str]) -> Observation | None:
        env = self.env
        if not getattr(env, "agents", None):
            raise ValueError(
                "A controller reads whose turn it is from the turn-based env that you wrapped, and "
                "that has no agents. Reset and step that very env."
            )
        if self._has_ended(env.agent_selection):
            return None
        if given.first:
            self._seen = {}
        self._alive, self._infos = self._living(), dict(env.infos)
        self._keep(self._look(self._alive) | {env.agent_selection: given.seen}, self._alive)
        return self._observation(self._alive, [env.agent_selection], hidden)

    def bare_action(self, action: dict[str, dict[Any, Any]]) -> Any:
        """None on the turn of a group that has no action."""
        return self._bare_actions(action).get(self.env.agent_selection)
