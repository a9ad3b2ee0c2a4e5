"""Run a policy on one given instance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.seeding import seeded
from graphrl.inference.play import Policy, device_of, play

Env = TypeVar("Env", bound=BatchedGraphEnv)

_ROWS_AT_ONCE = 200_000


@dataclass(frozen=True)
class Solution:
    """A policy's answer to one instance, verified by code that is independent of the env.

    Attributes:
        objective: the value of ``solution``.
        solution: the answer, in the instance's own labels.
        seconds: the time that the policy and the env took.
        baseline: the objective of the task's non-learned method.
    """

    objective: float
    solution: list[Any]
    seconds: float
    baseline: float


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
