"""Shops whose schedule is partly kept, from its start or from its end."""

from __future__ import annotations

import numpy as np

from graphrl.tasks.job_shop.instances import Jobs


class Begun(list[list[tuple[int, int]]]):
    """The jobs of a shop, with the first decisions.

    Attributes:
        backwards: whether the shop is scheduled from its end, with each job reversed.
        order: the job of each operation that is dispatched before the policy's turn.
    """

    def __init__(self, jobs: Jobs, backwards: bool, order: list[int]) -> None:
        super().__init__(jobs)
        self.backwards, self.order = backwards, order


def keep_a_part(jobs: Jobs, starts: list[list[int]], rng: np.random.Generator) -> Begun:
    """Keep the order of the first or the last operations, and leave at least one."""
    backwards = bool(rng.integers(2))
    if backwards:
        starts = mirrored(jobs, starts)
    in_order = sorted((start, job) for job, own in enumerate(starts) for start in own)
    return Begun(jobs, backwards, [job for _, job in in_order[: rng.integers(len(in_order))]])


def reversed_jobs(jobs: Jobs) -> Jobs:
    return [job[::-1] for job in jobs]


def mirrored(jobs: Jobs, starts: list[list[int]]) -> list[list[int]]:
    """The same schedule with time reversed, which is one for ``reversed_jobs(jobs)``."""
    ends = [
        [start + duration for start, (_, duration) in zip(own, job, strict=True)]
        for own, job in zip(starts, jobs, strict=True)
    ]
    makespan = max(end for own in ends for end in own)
    return [[makespan - end for end in reversed(own)] for own in ends]
