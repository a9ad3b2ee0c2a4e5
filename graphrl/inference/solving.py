"""Run a policy on one instance."""

from __future__ import annotations

import copy
import os
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from numbers import Integral
from pathlib import Path

import numpy as np
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.envs.hooks import Problem, has_solutions, objective_of, rebuilds
from graphrl.envs.instances import require_takes_instances
from graphrl.envs.seeding import SEED_LIMIT, seeded
from graphrl.envs.vectorize import bare_envs, step_limit, vectorized
from graphrl.errors import InputError
from graphrl.inference.play import (
    DEFAULT_MAX_STEPS,
    MakeEnv,
    device_of,
    require_playable,
    require_policy_fits,
)
from graphrl.inference.search import BestEpisode, Search
from graphrl.policy.steps import PolicyLike
from graphrl.settings import require_seconds

_EPISODES_AT_ONCE = 32
_MOST_TIMED_EPISODES = 256
_ROWS_AT_ONCE = 200_000
_MARGIN = 0.8
_SHARE_OF_SAMPLES = 0.4
"""Rebuilding mends details, so samples first look for a good solution to start from."""
_WITHOUT_END = 2**62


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
    _require_one_budget(samples, seconds)
    if instance is None:
        raise ValueError("solve needs an instance, got None. gr.evaluate plays generated ones.")
    with seeded(seed, device_of(policy)), vectorized(env, 1) as single:
        require_policy_fits(policy, EnvSchema.of(single))
        bare = bare_envs(single)[0]
        require_takes_instances(bare)
        if seconds is not None and rebuilds(bare):
            _require_whole_cost(bare)
        if isinstance(bare, Problem) and isinstance(instance, str | os.PathLike):
            instance = bare.read_instance(Path(instance))
        size = bare.instance_size(instance) if has_solutions(bare) else None
        if size == 0:  # there is nothing to decide
            found = BestEpisode([], 0.0, {}, instance=instance)
            found.solution = bare.baseline_solution(instance, samples, seed)
        else:
            if max_steps is None and step_limit(single) is None and not has_solutions(bare):
                max_steps = DEFAULT_MAX_STEPS
            at_once = _EPISODES_AT_ONCE if size is None else max(_ROWS_AT_ONCE // size, 1)
            search, count = Search(policy, max_steps), min(samples or 1, at_once)
            with nullcontext(single) if count == 1 else vectorized(env, count) as vector:
                greedy = samples is None or _samples_greedily(bare)
                search.play(vector, lambda: instance, samples or 1, seed, greedy)
            if seconds is not None:
                _search_on(search, env, bare, instance, at_once, seed, started, seconds)
            found = search.best
        if has_solutions(bare):
            found.objective = objective_of(bare, instance, found.solution)
            found._baseline = partial(_baseline_objective, env, instance, samples, seed)
    found.seconds = time.monotonic() - started
    return found


def _samples_greedily(env: EnvBase) -> bool:
    return has_solutions(env) and env.random_starts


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


def _require_one_budget(samples: int | None, seconds: float | None) -> None:
    if not isinstance(samples, Integral | None):
        raise InputError(f"samples must be an int, got {samples!r}.")
    if seconds is None:
        return
    if samples is not None:
        raise InputError("Give samples or seconds, and not both.")
    require_seconds(seconds)


def _search_on(
    search: Search,
    env: MakeEnv,
    bare: EnvBase,
    instance: object,
    at_once: int,
    seed: int,
    started: float,
    seconds: float,
) -> None:
    """Spend the rest of the time on samples, and then on rebuilding if the env can."""
    rng = np.random.default_rng([seed, 1])
    search.deadline = started + seconds * (_SHARE_OF_SAMPLES if rebuilds(bare) else 1)
    _sample(search, env, instance, at_once, rng, _samples_greedily(bare))
    if rebuilds(bare):
        search.deadline = started + seconds
        _rebuild(search, env, bare, instance, at_once, rng)


def _rebuild(
    search: Search,
    env: MakeEnv,
    problem: Problem,
    instance: object,
    at_once: int,
    rng: np.random.Generator,
) -> None:
    """Each new episode starts from the best solution at that moment."""
    if search.seconds_left <= 0:
        return

    def partial_instance() -> object:
        made = problem.partial_instance(instance, copy.deepcopy(search.best.solution), rng)
        if made is None:
            raise TypeError(f"{type(problem).__name__}.partial_instance returned None.")
        return made

    search.accepts_ties, seed = True, int(rng.integers(SEED_LIMIT))
    with vectorized(env, min(at_once, _EPISODES_AT_ONCE)) as vector:
        try:
            search.play(vector, partial_instance, _WITHOUT_END, seed, problem.random_starts)
        except Exception as error:
            error.add_note("The episodes started from partial_instance, which must leave a choice.")
            raise


def _require_whole_cost(problem: Problem) -> None:
    if type(problem).episode_cost is Problem.episode_cost:
        raise TypeError(
            f"{type(problem).__name__} has partial_instance, so it also needs an episode_cost of "
            "the whole solution. The return of a partial episode is that of its own steps alone."
        )


def _sample(
    search: Search,
    env: MakeEnv,
    instance: object,
    at_once: int,
    rng: np.random.Generator,
    greedy: bool,
) -> None:
    """Rounds of as many episodes as can end in time, if each is as long as the first."""
    alone, steps = search.seconds_a_step, len(search.best.actions)
    most = count = min(at_once, _MOST_TIMED_EPISODES)
    vector: EnvBase | None = None
    with ExitStack() as cleanup:
        while search.seconds_left > steps * alone:
            if vector is None or vector.numel() != count:
                cleanup.close()
                vector = cleanup.enter_context(vectorized(env, count))
            seed, expected = int(rng.integers(SEED_LIMIT)), steps if count > 1 else 0
            search.play(vector, lambda: instance, count, seed, greedy, expected)
            allowed = _MARGIN * search.seconds_left / steps
            count = min(_episodes_that_fit(allowed, alone, search.seconds_a_step, count), most)


def _episodes_that_fit(allowed: float, alone: float, together: float, count: int) -> int:
    """From the seconds that a step may take, took with one episode, and took with ``count``."""
    each_further = max(together - alone, alone / 10, 1e-6) / max(count - 1, 1)
    return 1 + int(max(allowed - alone, 0) / each_further)
