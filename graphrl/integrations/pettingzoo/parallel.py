"""A PettingZoo env whose agents act at once."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.python.adapter import BareStep
from graphrl.integrations.pettingzoo.adapter import PettingZooAdapter


class ParallelAdapter(PettingZooAdapter):
    def new_episode(self) -> None:
        seen, self._infos = self._reset_inner()
        self._begin(seen, self.env.agents)

    def observe(self) -> Observation:
        return self._observation(list(self._seen))

    def act(self, action: dict[str, dict[Any, Any]]) -> Outcome:
        stepped = self._step_inner(self._bare_actions(action))
        seen, rewards, terminated, truncated, self._infos = stepped
        named = {"rewards": rewards, "terminations": terminated, "truncations": truncated}
        for name, value in named.items():
            if not isinstance(value, Mapping):
                raise ValueError(
                    f"step() must return its {name} as a dict by agent: {value!r:.60}."
                )
        cut = [a for a in self._alive if truncated.get(a) and not terminated.get(a)]
        alive = [a for a in self.env.agents if not (terminated.get(a) or truncated.get(a))]
        self._keep(seen, alive + cut)
        return self._outcome(rewards, alive, cut)

    def read_bare(self, given: BareStep, hidden: Collection[str]) -> Observation:
        seen, terminated, truncated = given.seen, given.terminated or {}, given.truncated or {}
        if not all(isinstance(own, Mapping) for own in (seen, terminated, truncated)):
            raise TypeError(
                "Expected the dicts by agent that the env's reset() or step() returns, each as an "
                "argument of its own."
            )
        # An env that was never reset only describes the spaces, and lists no agents.
        listed = getattr(self.env, "agents", None)
        present = [a for a in listed if a in seen] if listed else list(seen)
        alive = [a for a in present if not (terminated.get(a) or truncated.get(a))]
        before = () if given.first else self._alive
        cut = [a for a in before if truncated.get(a) and not terminated.get(a)]
        ended = {a for a in seen if terminated.get(a) or truncated.get(a)}
        if ignored := seen.keys() - {*present, *before, *ended}:
            warnings.warn(
                f"{list(ignored)[:5]} have observations, but get no action, as the wrapped env's "
                "agents lacks them. Is that the env that you step?",
                stacklevel=3,
            )
        self._keep(seen, alive + cut)
        self._infos, self._alive = given.info, alive
        if given.info is None and all(mask is None for mask in self._masks(alive).values()):
            self._ask_for_info()
        return self._observation(alive, hidden=hidden)

    def bare_action(self, action: dict[str, dict[Any, Any]]) -> dict[Any, Any]:
        return self._bare_actions(action)
