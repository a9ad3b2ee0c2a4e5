"""The ways to search one instance, and how a timed search shares its time among them."""

from __future__ import annotations

import copy
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torchrl.envs import EnvBase
from tqdm import tqdm

from graphrl.envs.base import RandomPolicy
from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import Instance, has_solutions, objective_of, overrides
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.vectors import bare_envs, step_limit, vectorized
from graphrl.inference.evaluation import DEFAULT_MAX_STEPS, MakeEnv
from graphrl.inference.search.beam import beam_search
from graphrl.inference.search.episodes import Ended, Episodes
from graphrl.inference.search.ranking import Candidate, Ranking
from graphrl.inference.search.rebuilding import Rebuilder
from graphrl.policy.inputs import InputWatch
from graphrl.policy.steps import PolicyLike

_EPISODES_AT_ONCE, _MOST_TIMED_EPISODES, _PARTS_AT_ONCE = 64, 256, 32
_ROWS_AT_ONCE = 200_000
_RANDOM_EPISODES = 8


@dataclass
class _Way:
    """One way to look for a better solution.

    Attributes:
        turns: does a short piece of work for each item.
        patience: its share of the time while no way gains, relative to that of the others.
        fruitless: the seconds that it has taken since it last found a new best.
    """

    turns: Iterator[object]
    patience: float
    fruitless: float = 0.0


class Search:
    """Offers all that it finds to its ``ranking``. ``single`` is one env of ``make_env``."""

    def __init__(
        self,
        policy: PolicyLike,
        make_env: MakeEnv,
        single: EnvBase,
        instance: Instance,
        seed: int,
        max_steps: int | None,
        bar: tqdm[Any],
        cleanup: ExitStack,
    ) -> None:
        self._policy, self._make_env, self._single = policy, make_env, single
        self._instance, self._seed, self._bar, self._cleanup = instance, seed, bar, cleanup
        self._rng, bare = np.random.default_rng([seed, 1]), bare_envs(single)[0]
        self._problem = problem = bare if has_solutions(bare) else None
        if max_steps is None and step_limit(single) is None and problem is None:
            max_steps = DEFAULT_MAX_STEPS
        self._max_steps = max_steps
        size = None if problem is None else problem.instance_size(instance)
        self._at_once = max(_ROWS_AT_ONCE // size, 1) if size else _EPISODES_AT_ONCE
        self._samples_greedily = problem is not None and problem.random_starts
        self.ranking = Ranking(problem, instance, self._play_at_random)
        self._greedy_steps, self._greedy_seconds = 0, 0.0
        self._started, self._seconds = 0.0, math.inf
        self._polishing_seconds = self._fruitless_polishing = 0.0
        self._missed_ctrl_c, self._report_unraisable = False, sys.unraisablehook
        sys.unraisablehook = self._note_unraisable
        cleanup.callback(setattr, sys, "unraisablehook", self._report_unraisable)

    def _note_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Python drops a Ctrl-C that arrives in a ``__del__``, and a beam deletes many envs."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._missed_ctrl_c = True
        else:
            self._report_unraisable(unraisable)

    def _episodes(self, vector: EnvBase, source: str, seed: int | None = None) -> Episodes:
        """Of the whole instance."""
        seed = int(self._rng.integers(SEED_LIMIT)) if seed is None else seed
        arguments = self.ranking, source, seed, self._max_steps
        return Episodes(self._policy, vector, lambda place: self._instance, *arguments)

    def _offer(self, ended: Ended, share_done: float) -> None:
        for candidate in ended.values():
            self.ranking.offer(self._polished(self._instance, candidate))
        self._show(share_done)

    def _show(self, share_done: float) -> None:
        if self._missed_ctrl_c:
            raise KeyboardInterrupt
        if (best := self.ranking.best) is not None and not self._bar.disable:
            value = best.found.episode_return if self._problem is None else best.objective
            self._bar.set_postfix_str(f"best {float(value or 0):.6g}", refresh=False)
        self._bar.update(min(share_done, 1) - self._bar.n)

    def play_greedily(self) -> None:
        episodes, started = self._episodes(self._single, "greedy", self._seed), time.monotonic()
        for ended in episodes.play(1, greedy=True, watch=InputWatch(self._policy)):
            self._greedy_steps += 1
            self._offer(ended, 0)
        self._greedy_seconds = time.monotonic() - started

    def sample(self, count: int) -> None:
        with vectorized(self._make_env, min(count, self._at_once)) as vector:
            episodes, done = self._episodes(vector, "sample", self._seed), 0
            for ended in episodes.play(count, self._samples_greedily):
                done += len(ended)
                self._offer(ended, done / count)

    def follow_beam(self, width: int) -> None:
        with vectorized(self._make_env, width) as vector:
            steps = beam_search(self._episodes(vector, "beam", self._seed))
            for number, ended in enumerate(islice(steps, self._max_steps or self._far_too_long)):
                self._offer(ended, number / self._greedy_steps)

    @property
    def _far_too_long(self) -> int:
        """For episodes that may never end, though the greedy one did."""
        return max(10 * self._greedy_steps, 100)

    def _play_at_random(self) -> None:
        """These episodes only show how the objective goes with the cost. None can win."""
        with vectorized(self._make_env, min(_RANDOM_EPISODES, self._at_once)) as vector:
            arguments = self.ranking, "sample", self._seed, self._far_too_long
            episodes = Episodes(RandomPolicy(vector), vector, lambda _: self._instance, *arguments)
            for ended in episodes.play(_RANDOM_EPISODES, greedy=False):
                for candidate in ended.values():
                    self.ranking.check(candidate)

    # The timed search

    @property
    def _seconds_left(self) -> float:
        return self._started + self._seconds - time.monotonic()

    def go_on_until(self, started: float, seconds: float) -> None:
        """A way that gains goes on. While none does, they share the time by their patience."""
        self._started, self._seconds = started, seconds
        rebuilds = overrides(self._problem, "partial_instance", "cut_part")
        sampling = _Way(self._sample_rounds(0.25 if rebuilds else 0.8), 0.1, self._greedy_seconds)
        ways = [sampling]
        if overrides(self._problem, "improve_solution"):
            ways.append(_Way(self._improve_best(), 0.02))
        if rebuilds:
            ways.append(_Way(self._rebuild(), 1))
        while self._seconds_left > 0:
            best, before = self.ranking.best, time.monotonic()
            usable = [way for way in ways if best is not None or way is sampling]
            if not usable:
                return
            way = min(usable, key=lambda way: way.fruitless / way.patience)
            try:
                next(way.turns)
            except StopIteration:
                ways.remove(way)
            way.fruitless += time.monotonic() - before + 1e-6
            if self.ranking.best is not best:
                way.fruitless = 0
            self._show(1 - self._seconds_left / seconds)

    def _sample_rounds(self, share: float) -> Iterator[None]:
        """Each has as many episodes as fit in that ``share`` of the time that is left."""
        alone = further = max(self._greedy_seconds, 1e-6)  # one episode, and each one beside it
        cleanup, vector = self._cleanup.enter_context(ExitStack()), None
        while self._seconds_left > alone:
            spare = max(share * self._seconds_left - alone, 0)
            count = min(1 + int(spare / further), self._at_once, _MOST_TIMED_EPISODES)
            if vector is None or vector.numel() != count:
                cleanup.close()
                vector = cleanup.enter_context(vectorized(self._make_env, count))
            before = time.monotonic()
            for ended in self._episodes(vector, "sample").play(count, self._samples_greedily):
                self._offer(ended, 1 - self._seconds_left / self._seconds)
                if self._seconds_left <= 0:
                    return
            if count > 1:
                further = max((time.monotonic() - before - alone) / (count - 1), alone / 100)
            yield

    def _rebuild(self) -> Iterator[None]:
        """A turn is one step of a batch, in which each env starts a new part when its own ends."""
        assert self._problem is not None
        parts = Rebuilder(self._problem, self._instance, self.ranking, self._rng, self._polished)
        is_whole = overrides(self._problem, "partial_instance")
        count = min(self._at_once, _PARTS_AT_ONCE) if is_whole else _PARTS_AT_ONCE
        if not is_whole and isinstance(self._problem, BatchedGraphEnv):
            count *= 3  # a further part costs it little, and the gains of parts add up
        vector = self._cleanup.enter_context(vectorized(self._make_env, count))
        seed = int(self._rng.integers(SEED_LIMIT))
        episodes = Episodes(
            self._policy, vector, parts.cut, self.ranking, "rebuild", seed, self._max_steps
        )
        steps = episodes.play(2**62, self._samples_greedily)
        while True:
            try:
                ended = next(steps)
            except Exception as error:
                hook = "partial_instance" if is_whole else "cut_part"
                error.add_note(f"The episodes started from {hook}, which must leave a choice.")
                raise
            for place, rebuilt in ended.items():
                parts.take(place, rebuilt, max(self._seconds_left / self._seconds, 0))
            yield

    def _improve_best(self) -> Iterator[None]:
        while True:
            assert self.ranking.best is not None
            self.ranking.offer(self._improved(self._instance, self.ranking.best))
            yield

    def _polished(self, instance: Instance, candidate: Candidate) -> Candidate:
        """In a timed search, improve what an episode gave, while that gains and is not too slow."""
        if self._seconds == math.inf or not overrides(self._problem, "improve_solution"):
            return candidate
        before = time.monotonic()
        is_slow = self._polishing_seconds > (before - self._started) / 2
        if is_slow or self._fruitless_polishing > self._seconds / 20 or candidate.is_cut_off:
            return candidate
        improved = self._improved(instance, candidate)
        self._polishing_seconds += (spent := time.monotonic() - before)
        self._fruitless_polishing += spent
        if improved is not candidate:
            self._fruitless_polishing = 0
        return improved

    def _improved(self, instance: Instance, candidate: Candidate) -> Candidate:
        """What ``improve_solution`` makes of it if that is better, and else the same candidate."""
        problem, solution = self._problem, candidate.found.solution
        assert problem is not None
        try:
            before = objective_of(problem, instance, solution)
        except ValueError:
            return candidate
        improved = problem.improve_solution(instance, copy.deepcopy(solution), self._rng)
        hook = f"{type(problem).__name__}.improve_solution"
        if improved is None:
            raise TypeError(f"{hook} returned None. It must return a solution.")
        try:
            after = objective_of(problem, instance, improved)
        except ValueError as error:
            warnings.warn(
                f"{hook} gave an infeasible solution, which is dropped: {error}", stacklevel=2
            )
            return candidate
        if self.ranking.loss(after, before) >= 0 or math.isclose(after, before):
            return candidate
        return Candidate.without_episode(instance, copy.deepcopy(improved), "improve")
