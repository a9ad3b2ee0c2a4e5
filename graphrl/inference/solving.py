"""Run a policy on one given instance."""

from __future__ import annotations

import os
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.envs.hooks import Problem, has_solutions
from graphrl.envs.instances import actions_taken, give, require_takes_instances
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import bare_envs, step_limit, vectorized
from graphrl.inference.episode_stats import EpisodeStats, extras_of
from graphrl.inference.play import (
    DEFAULT_MAX_STEPS,
    MakeEnv,
    Policy,
    device_of,
    in_keys_of,
    play,
    require_playable,
    with_init,
)
from graphrl.specs.fields import as_array

_EPISODES_AT_ONCE = 32
_ROWS_AT_ONCE = 200_000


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
    """

    actions: list[Any]
    episode_return: float
    extras: dict[str, Any]
    solution: Any = None
    objective: float | None = None


def solve(
    policy: Policy,
    env: MakeEnv,
    instance: Any,
    *,
    samples: int | None = None,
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
        seed: seeds the env and the policy's draws. The global generators are left as they were.
        max_steps: raise an error if an episode goes on for longer, as a greedy policy may loop.
            By default that is 10,000, unless the env has a limit or checks solutions.
    """
    require_playable(policy, samples=samples, max_steps=max_steps)
    if instance is None:
        raise ValueError("solve needs an instance, got None. gr.evaluate plays generated ones.")
    with seeded(seed, device_of(policy)), vectorized(env, 1) as single:
        bare = bare_envs(single)[0]
        require_takes_instances(bare)
        size, greedy = None, samples is None
        if isinstance(bare, Problem) and isinstance(instance, str | os.PathLike):
            instance = bare.read_instance(Path(instance))
        if has_solutions(bare):
            size, greedy = bare.instance_size(instance), greedy or bare.random_starts
            if size == 0:
                solution = bare.baseline_solution(instance, samples, seed)
                return BestEpisode([], 0.0, {}, solution, bare.check_solution(instance, solution))
        elif max_steps is None and step_limit(single) is None:
            max_steps = DEFAULT_MAX_STEPS
        at_once = _EPISODES_AT_ONCE if size is None else max(_ROWS_AT_ONCE // size, 1)
        count = min(samples or 1, at_once)
        with nullcontext(single) if count == 1 else vectorized(env, count) as vector:
            best = _play_best(policy, vector, instance, samples or 1, seed, max_steps, greedy)
        if has_solutions(bare):
            best.objective = bare.check_solution(instance, best.solution)
    return best


def _play_best(
    policy: Policy,
    vector: EnvBase,
    instance: Any,
    samples: int,
    seed: int,
    max_steps: int | None,
    greedy: bool,
) -> BestEpisode:
    # For each episode of the batch, its bare env and its index there.
    places = [(env, index) for env in bare_envs(vector) for index in range(env.numel())]
    shares = (torch.arange(samples) % len(places)).bincount(minlength=len(places))
    played = with_init(vector, in_keys_of(policy))
    played.set_seed(seed)
    stats, best, lowest = EpisodeStats(played), None, None
    steps = play(played, policy, shares, greedy=greedy)
    give(vector, lambda place: instance, keep_actions=True)
    with closing(steps):
        for step, counted in steps:
            stats.add(step, counted)
            if max_steps is not None and (counted & (stats.lengths >= max_steps)).any():
                raise RuntimeError(
                    f"An episode had not ended after {max_steps:,} steps. A greedy policy may loop "
                    "for ever, so give the env a step limit. For longer episodes, raise max_steps."
                )
            ended = (step["next", "done"].reshape(-1).cpu() & counted).nonzero()[:, 0].tolist()
            for number, episode_return in zip(ended, stats.take().returns, strict=True):
                env, index = places[number]
                cost = -episode_return
                if isinstance(env, Problem):
                    cost = env.episode_cost(index, episode_return)
                if lowest is None or cost < lowest:
                    lowest = cost
                    extras = _extras(played, step["next"], number)
                    best = BestEpisode(actions_taken(env, index), episode_return, extras)
                    if has_solutions(env):
                        best.solution = env.current_solution(index)
    assert best is not None
    return best


def _extras(env: EnvBase, following: TensorDictBase, number: int) -> dict[str, Any]:
    extras = {}
    for name in extras_of(env):
        value = following[name][number]
        if isinstance(value, torch.Tensor):
            value = float(value) if value.shape in ((), (1,)) else as_array(value).copy()
        extras[name] = value
    return extras
