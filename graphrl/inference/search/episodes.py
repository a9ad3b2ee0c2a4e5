"""Play episodes for a search, and turn each that ends into a candidate."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.envs.instances import actions_taken, give
from graphrl.envs.protocol import Instance, Problem, has_solutions, overrides
from graphrl.envs.vectors import episode_places
from graphrl.inference.episode_stats import EpisodeStats, extras_of
from graphrl.inference.evaluation import play, with_init
from graphrl.inference.search.ranking import CUT_OFF, BestEpisode, Candidate, Ranking
from graphrl.policy.inputs import InputWatch
from graphrl.policy.steps import PolicyLike, in_keys_of
from graphrl.specs.fields import as_array

Ended = dict[int, Candidate]
"""The episodes that one step has ended, by their place in the batch."""


class Episodes:
    """Those that a policy plays in one vectorized env.

    Args:
        pick: gives the instance of a new episode, from its place.
        source: what its candidates say that they come from.
        max_steps: an episode that goes on for longer is given up.

    Attributes:
        env: the vector, with the entries that the policy reads.
    """

    def __init__(
        self,
        policy: PolicyLike,
        vector: EnvBase,
        pick: Callable[[int], Instance],
        ranking: Ranking,
        source: str,
        seed: int,
        max_steps: int | None,
    ) -> None:
        self.policy, self.vector, self._ranking = policy, vector, ranking
        self._source, self._max_steps = source, max_steps
        self.env = with_init(vector, in_keys_of(policy))
        self.env.set_seed(seed)
        self.stats = EpisodeStats(self.env)
        self._started_from: dict[int, Instance] = {}

        def pick_and_note(place: int) -> Instance:
            self._started_from[place] = pick(place)
            return self._started_from[place]

        give(vector, pick_and_note, keep_actions=True)

    def play(self, count: int, greedy: bool, watch: InputWatch | None = None) -> Iterator[Ended]:
        """Share out so many episodes among the envs, and yield after each step."""
        each, spare = divmod(count, self.env.numel())
        shares = torch.full((self.env.numel(),), each, dtype=torch.int64)
        shares[:spare] += 1
        for step, counted in play(self.env, self.policy, shares, greedy=greedy):
            if watch is not None:
                watch.check(step)
            yield self.ended_by(step, counted)

    def ended_by(self, step: TensorDictBase, counted: Tensor) -> Ended:
        """An episode that is given up is marked as done in ``step``, so that its env is reset."""
        following = step["next"]
        done = following["done"].reshape(-1).cpu()
        is_endless = ~done & (self.stats.lengths + 1 >= (self._max_steps or torch.inf))
        if is_endless.any():
            following["done"] = (done | is_endless).to(following["done"]).unsqueeze(-1)
        self.stats.add(step, counted & ~is_endless)
        for _ in range(int((is_endless & counted).sum())):
            self._ranking.reject(
                f"the episode had not ended after {self._max_steps:,} steps. A greedy policy may "
                "loop for ever, so give the env a step limit. For longer episodes, raise max_steps"
            )
        places = (done & counted).nonzero()[:, 0].tolist()
        return dict(self._candidates(following, places)) if places else {}

    def _candidates(
        self, following: TensorDictBase, places: list[int]
    ) -> Iterable[tuple[int, Candidate]]:
        envs, terminated = episode_places(self.vector), following["terminated"].reshape(-1).tolist()
        for place, episode_return in zip(places, self.stats.take().returns, strict=True):
            env, index = envs[place]
            extras = _extras(self.env, following, place)
            found = BestEpisode(actions_taken(env, index), episode_return, extras)
            found.instance, found.source = self._started_from[place], self._source
            try:
                if has_solutions(env):
                    found.solution = copy.deepcopy(env.current_solution(index))
                    if not terminated[place]:
                        env.check_solution(found.instance, found.solution)
                cost = self._cost(env, index, episode_return)
            except Exception:
                if terminated[place]:
                    raise
                self._ranking.reject(CUT_OFF)  # the hooks need not expect an unfinished episode
            else:
                yield place, Candidate(found, cost, is_cut_off=not terminated[place])

    def _cost(self, env: EnvBase, index: int, episode_return: float) -> Any:
        """The return says nothing of a rebuilt solution, and is not needed beside ``minimize``."""
        if isinstance(env, Problem) and overrides(env, "episode_cost"):
            if (cost := env.episode_cost(index, episode_return)) is None:
                raise TypeError(f"{type(env).__name__}.episode_cost returned None.")
            return cost
        if has_solutions(env) and (env.minimize is not None or self._source == "rebuild"):
            return None
        return -episode_return


def _extras(env: EnvBase, following: TensorDictBase, place: int) -> dict[str, Any]:
    extras = {}
    for name in extras_of(env):
        value = following[name][place]
        if isinstance(value, Tensor):
            value = float(value) if value.shape in ((), (1,)) else as_array(value).copy()
        extras[name] = value
    return extras
