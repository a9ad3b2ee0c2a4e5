"""Play episodes of one instance, and keep the best."""

from __future__ import annotations

import copy
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.envs.instances import actions_taken, give, require_takes_instances
from graphrl.envs.protocol import Problem, has_solutions, objective_of, rebuilds
from graphrl.envs.seeding import SEED_LIMIT, seeded
from graphrl.envs.vectors import bare_envs, step_limit, vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats, extras_of
from graphrl.inference.evaluation import (
    DEFAULT_MAX_STEPS,
    MakeEnv,
    play,
    require_playable,
    require_policy_fits,
    with_init,
)
from graphrl.policy.inputs import InputWatch
from graphrl.policy.steps import PolicyLike, device_of, in_keys_of
from graphrl.settings import require_seconds
from graphrl.specs.fields import as_array

_EPISODES_AT_ONCE = 32
_MOST_TIMED_EPISODES = 256
_ROWS_AT_ONCE = 200_000
_MARGIN = 0.8
_SHARE_OF_SAMPLES = 0.4  # rebuilding mends details, so samples first find a good start for it
_TRIAL_STEPS = 10


def solve(
    policy: PolicyLike,
    env: MakeEnv,
    instance: object,
    *,
    samples: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    max_steps: int | None = None,
) -> BestEpisode:
    """Play one instance to its end, with the policy in eval mode.

    Args:
        policy: a function or module that writes actions into a TensorDict.
        env: an env class, or a function that makes an env, perhaps under transforms. It has
            ``new_episode(self, instance=None)`` or ``new_episodes(self, which, instances=None)``.
        instance: whatever the env takes. A :class:`Problem` reads a ``str`` or a path as a file.
        samples: keep the best of this many sampled episodes: the one with the highest return, or
            with the lowest ``Problem.episode_cost``. None plays one, greedily. A policy from
            Q-learning never samples, so its episodes differ only if the env's do.
        seconds: in place of ``samples``, search for this long. The greedy episode comes first and
            is always finished. Samples follow, and then any ``Problem.partial_instance``.
        seed: seeds the env and the policy's draws. The global generators are left as they were.
        max_steps: raise an error if an episode goes on for longer, as a greedy policy may loop.
            By default that is 10,000, unless the env has a limit or checks solutions.

    Returns:
        A :class:`BestEpisode`: the actions and the return, and a :class:`Problem`'s checked
        solution, with its baseline to compare with.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> policy = gr.RandomPolicy(VertexCover())
        >>> gr.solve(policy, VertexCover, nx.path_graph("abc"), samples=32).solution
        ['b']
    """
    started = time.monotonic()
    require_playable(policy, samples=samples, max_steps=max_steps)
    if not isinstance(samples, Integral | None):
        raise InputError(f"samples must be an int, got {samples!r}.")
    if seconds is not None:
        if samples is not None:
            raise InputError("Give samples or seconds, and not both.")
        require_seconds(seconds)
    if instance is None:
        raise ValueError("solve needs an instance, got None. gr.evaluate plays generated ones.")
    with seeded(seed, device_of(policy)), vectorized(env, 1) as single:
        require_policy_fits(policy, EnvSchema.of(single))
        bare = bare_envs(single)[0]
        require_takes_instances(bare)
        if seconds and rebuilds(bare) and type(bare).episode_cost is Problem.episode_cost:
            raise TypeError(
                f"{type(bare).__name__} has partial_instance, so it also needs an episode_cost of "
                "the whole solution. The return of a partial episode is that of its steps alone."
            )
        if isinstance(bare, Problem) and isinstance(instance, str | os.PathLike):
            instance = bare.read_instance(Path(instance).expanduser())
        size = bare.instance_size(instance) if has_solutions(bare) else None
        if size == 0:  # there is nothing to decide
            found = BestEpisode([], 0.0, {}, instance=instance)
            found.solution = bare.baseline_solution(instance, samples, seed)
        else:
            if max_steps is None and step_limit(single) is None and not has_solutions(bare):
                max_steps = DEFAULT_MAX_STEPS
            at_once = _EPISODES_AT_ONCE if size is None else max(_ROWS_AT_ONCE // size, 1)
            search = _Search(policy, env, bare, instance, seed, max_steps)
            count = min(samples or 1, at_once)
            with nullcontext(single) if count == 1 else vectorized(env, count) as vector:
                search.play(vector, samples or 1, seed, greedy=samples is None)
            if seconds is not None and rebuilds(bare):
                search.sample(started + _SHARE_OF_SAMPLES * seconds, at_once)
                search.rebuild(started + seconds, at_once)
            elif seconds is not None:
                search.sample(started + seconds, at_once)
            found = search.best
        if has_solutions(bare):
            found.objective = objective_of(bare, instance, found.solution)
            found._baseline = partial(_baseline_objective, env, instance, samples, seed)
    found.seconds = time.monotonic() - started
    return found


def _baseline_objective(
    env: MakeEnv, instance: object, samples: int | None, seed: int
) -> float | None:
    with seeded(seed), vectorized(env, 1) as single:
        problem = bare_envs(single)[0]
        try:
            solution = problem.baseline_solution(instance, samples, seed)
            return None if solution is None else objective_of(problem, instance, solution)
        except Exception as error:
            error.add_note("This is about baseline_solution(instance, samples, seed).")
            raise


@dataclass
class BestEpisode:
    """What :func:`solve` returns.

    Attributes:
        actions: the action of each step, in the form in which ``GraphEnv.act`` gets it. A
            selection is a row of the graph that the instance showed on that step.
        episode_return: the sum of all rewards. A team's reward counts once.
        extras: each extra on the last step: a float, a text or an array.
        solution: for a :class:`Problem`, its solution.
        objective: for a :class:`Problem`, what ``check_solution`` found.
        instance: what the episode started from. That is the caller's instance, or a
            ``Problem.partial_instance``, and then the actions and the return are of the rest.
        seconds: the time that the search took.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> found = gr.solve(VertexCover.baseline, VertexCover, nx.star_graph(4))
        >>> found.actions, found.episode_return, found.solution, found.objective
        ([0], 4.0, [0], 1)
        >>> found.baseline
        1
    """

    actions: list[Any]
    episode_return: float
    extras: dict[str, Any]
    solution: Any = None
    objective: float | None = None
    instance: object = field(default=None, repr=False, compare=False)
    seconds: float = field(default=0.0, repr=False, compare=False)

    def __post_init__(self) -> None:
        # The figure, or until it is read the function that computes it.
        self._baseline: Callable[[], float | None] | float | None = None

    @property
    def baseline(self) -> float | None:
        """The objective of ``Problem.baseline_solution``, or None if the env has none.

        It is computed when it is first read, as the baseline may take longer than the policy.
        """
        if callable(self._baseline):
            self._baseline = self._baseline()
        return self._baseline

    def __getstate__(self) -> dict[str, object]:
        # The env may be a lambda, which pickle refuses, so a copy holds the figure itself.
        return vars(self) | {"_baseline": self.baseline}


class _Search:
    """Plays rounds of episodes of one instance. ``best`` is the best that has ended."""

    best: BestEpisode

    def __init__(
        self,
        policy: PolicyLike,
        env: MakeEnv,
        bare: EnvBase,
        instance: object,
        seed: int,
        max_steps: int | None,
    ) -> None:
        self._policy, self._env, self._bare, self._instance = policy, env, bare, instance
        self._max_steps, self._rng = max_steps, np.random.default_rng([seed, 1])
        self._watch = InputWatch(policy)
        self._lowest: Any = None  # whatever Problem.episode_cost returns
        self._deadline, self._rebuilding = math.inf, False
        self._seconds_a_step = 0.0  # the mean of the latest round

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def sample(self, deadline: float, at_once: int) -> None:
        """Rounds of as many episodes as can end in time, if each is as long as the first."""
        self._deadline, alone, steps = deadline, self._seconds_a_step, len(self.best.actions)
        most = count = min(at_once, _MOST_TIMED_EPISODES)
        vector: EnvBase | None = None
        with ExitStack() as cleanup:
            while self._seconds_left > steps * alone:
                if vector is None or vector.numel() != count:
                    cleanup.close()
                    vector = cleanup.enter_context(vectorized(self._env, count))
                seed = int(self._rng.integers(SEED_LIMIT))
                self.play(vector, count, seed, expected_steps=steps if count > 1 else 0)
                # The seconds that each further episode adds to a step, and those that a step has.
                further = max(self._seconds_a_step - alone, alone / 10, 1e-6) / max(count - 1, 1)
                spare = max(_MARGIN * self._seconds_left / steps - alone, 0)
                count = min(1 + int(spare / further), most)

    def rebuild(self, deadline: float, at_once: int) -> None:
        """Each new episode starts from the best solution at that moment."""
        self._deadline, self._rebuilding = deadline, True
        if self._seconds_left <= 0:
            return
        with vectorized(self._env, min(at_once, _EPISODES_AT_ONCE)) as vector:
            try:
                self.play(vector, 2**62, int(self._rng.integers(SEED_LIMIT)))
            except Exception as error:
                error.add_note(
                    "The episodes started from partial_instance, which must leave a choice."
                )
                raise

    def _next_instance(self) -> object:
        if not self._rebuilding:
            return self._instance
        solution = copy.deepcopy(self.best.solution)
        if (made := self._bare.partial_instance(self._instance, solution, self._rng)) is None:
            raise TypeError(f"{type(self._bare).__name__}.partial_instance returned None.")
        return made

    def play(
        self,
        vector: EnvBase,
        episodes: int,
        seed: int,
        greedy: bool = False,
        expected_steps: int = 0,
    ) -> None:
        """Share out the episodes among the envs of ``vector``, and play until the deadline.

        It gives up after a few steps if their pace shows that ``expected_steps`` take too long.
        """
        greedy = greedy or (has_solutions(self._bare) and self._bare.random_starts)
        # For each episode of the batch, its bare env and its index there.
        places = [(env, index) for env in bare_envs(vector) for index in range(env.numel())]
        each, spare = divmod(episodes, len(places))
        shares = torch.full((len(places),), each, dtype=torch.int64)
        shares[:spare] += 1
        played = with_init(vector, in_keys_of(self._policy))
        played.set_seed(seed)
        stats, started_from = EpisodeStats(played), {}

        def pick(place: int) -> object:
            started_from[place] = self._next_instance()
            return started_from[place]

        give(vector, pick, keep_actions=True)
        start, started = played.reset(), time.monotonic()
        with closing(play(played, self._policy, shares, greedy=greedy, start=start)) as steps:
            for taken, (step, counted) in enumerate(steps, 1):
                self._watch.check(step)
                stats.add(step, counted)
                self._require_end(stats.lengths[counted])
                ended = (step["next", "done"].reshape(-1).cpu() & counted).nonzero()[:, 0].tolist()
                for number, episode_return in zip(ended, stats.take().returns, strict=True):
                    env, index = places[number]
                    if self._is_best(env, index, episode_return):
                        extras = _extras(played, step["next"], number)
                        self.best = BestEpisode(actions_taken(env, index), episode_return, extras)
                        self.best.instance = started_from[number]
                        if has_solutions(env):
                            self.best.solution = env.current_solution(index)
                self._seconds_a_step = (time.monotonic() - started) / taken
                to_come = max(expected_steps - taken, 0) if taken == _TRIAL_STEPS else 0
                if self._seconds_left <= to_come * self._seconds_a_step:
                    return

    def _require_end(self, lengths: torch.Tensor) -> None:
        if self._max_steps is not None and (lengths >= self._max_steps).any():
            raise RuntimeError(
                f"An episode had not ended after {self._max_steps:,} steps. A greedy policy may "
                "loop for ever, so give the env a step limit. For longer episodes, raise max_steps."
            )

    def _is_best(self, env: EnvBase, index: int, episode_return: float) -> bool:
        cost = -episode_return
        if isinstance(env, Problem):
            cost = env.episode_cost(index, episode_return)
            if cost is None:
                raise TypeError(f"{type(env).__name__}.episode_cost returned None.")
        is_tie = self._rebuilding and cost == self._lowest  # taking it may cross a plateau
        if self._lowest is None or cost < self._lowest or is_tie:
            self._lowest = cost
            return True
        return False


def _extras(env: EnvBase, following: TensorDictBase, number: int) -> dict[str, Any]:
    extras = {}
    for name in extras_of(env):
        value = following[name][number]
        if isinstance(value, torch.Tensor):
            value = float(value) if value.shape in ((), (1,)) else as_array(value).copy()
        extras[name] = value
    return extras
