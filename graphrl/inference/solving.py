"""Run a policy on one given instance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.seeding import seeded
from graphrl.inference.play import Policy, device_of, play

Env = TypeVar("Env", bound=BatchedGraphEnv)

_ROWS_AT_ONCE = 200_000


def finished(
    make_env: Callable[[int], Env],
    policy: Policy,
    samples: int | None,
    seed: int,
    rows: int,
    *,
    greedy: bool = False,
) -> Iterator[tuple[Env, int]]:
    """Play one greedy episode, or ``samples`` of them, on graphs of about ``rows`` rows.

    Yields the env and the number of an instance while that instance is in its final state.
    """
    if samples is not None and samples < 1:
        raise ValueError(f"samples must be positive, got {samples}.")
    episodes = torch.arange(samples or 1)
    count = min(len(episodes), max(_ROWS_AT_ONCE // max(rows, 1), 1))
    with seeded(seed, device_of(policy)):
        env = make_env(count)
        env.set_seed(seed)
        shares = (episodes % count).bincount()
        for step, counted in play(env, policy, shares, greedy=greedy or samples is None):
            for number in (step["next", "done"].reshape(-1).cpu() & counted).nonzero()[:, 0]:
                yield env, int(number)
