"""Instances of the plain and the flexible job shop: random ones, and a user's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from graphrl.errors import InputError

Jobs = list[list[tuple[int, int]]]
"""For each job, the ``(machine, duration)`` of its operations in order. Machines count from 0."""
FlexibleJobs = list[list[dict[int, int]]]
"""For each job and operation, the duration on each machine that can run it."""
Schedule = list[list[list[int]]]
"""For each job and operation of a flexible shop, ``[machine, start]``."""

ON, RUNS, AFTER = ("op", "on", "machine"), ("machine", "runs", "op"), ("op", "after", "op")
MAX_CELLS = 10**7  # of an env's table: jobs by operations, and in a flexible shop by machines
_MOST_WORK = 2**60  # the plain env takes this time for "never"
LONGEST = 10**9


def generate(rng: np.random.Generator, jobs: int, machines: int) -> Jobs:
    """As Taillard's: each job visits each machine once, for 1 to 99 time units."""
    order = rng.random((jobs, machines)).argsort(1).tolist()
    durations = rng.integers(1, 100, (jobs, machines)).tolist()
    return [list(zip(*job, strict=True)) for job in zip(order, durations, strict=True)]


def checked(jobs: Jobs) -> Jobs:
    """A user's shop, in plain ints."""
    try:
        plain = [[(_whole(machine), _whole(duration)) for machine, duration in job] for job in jobs]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"A shop needs operations, each a pair of whole numbers from 0: {error}."
        ) from None
    if not any(plain):
        raise InputError("A shop needs operations, each a pair of whole numbers from 0.")
    if (cells := len(plain) * max(map(len, plain))) > MAX_CELLS:
        raise InputError(f"Jobs times operations is {cells:,}, and the limit is {MAX_CELLS:,}.")
    if sum(duration for job in plain for _, duration in job) >= _MOST_WORK:
        raise InputError(f"The durations must add up to less than {_MOST_WORK}. Use a larger unit.")
    return plain


def _whole(number: float) -> int:
    if int(number) != number or number < 0:
        raise ValueError(f"got {number!r}")
    return int(number)


def without_unused_machines(jobs: Jobs) -> Jobs:
    """The machines count from 0 without gaps, so that their numbers size no table."""
    used = sorted({machine for job in jobs for machine, _ in job})
    place = {machine: number for number, machine in enumerate(used)}
    return [[(place[machine], duration) for machine, duration in job] for job in jobs]


class PartlyScheduled(list[list[tuple[int, int]]]):
    """The jobs of a shop, with the first decisions.

    Attributes:
        backwards: whether the shop is scheduled from its end, with each job reversed.
        order: the job of each operation that is dispatched before the policy's turn.
    """

    def __init__(self, jobs: Jobs, backwards: bool, order: list[int]) -> None:
        super().__init__(jobs)
        self.backwards, self.order = backwards, order


def keep_a_part(jobs: Jobs, starts: list[list[int]], rng: np.random.Generator) -> PartlyScheduled:
    """Keep the order of the first or the last operations, and leave at least one."""
    backwards = bool(rng.integers(2))
    if backwards:
        starts = mirrored(jobs, starts)
    in_order = sorted((start, job) for job, times in enumerate(starts) for start in times)
    kept = in_order[: rng.integers(len(in_order))]
    return PartlyScheduled(jobs, backwards, [job for _, job in kept])


def mirrored(jobs: Jobs, starts: list[list[int]]) -> list[list[int]]:
    """The same schedule with time reversed, which is one for the reversed jobs."""
    ends = [
        [start + duration for start, (_, duration) in zip(times, job, strict=True)]
        for times, job in zip(starts, jobs, strict=True)
    ]
    makespan = max(end for times in ends for end in times)
    return [[makespan - end for end in reversed(times)] for times in ends]


def generate_flexible(rng: np.random.Generator, jobs: int, machines: int) -> FlexibleJobs:
    """Each shop draws its own job lengths, flexibility, durations and demand for each machine."""
    most_operations, most_options = int(rng.integers(4, 13)), int(rng.integers(2, 7))
    least_operations = rng.integers(most_operations // 2, most_operations + 1)
    longest = int(rng.integers(6, 21))
    shortest = rng.choice([1, 1, longest // 3])
    demand = rng.dirichlet(np.full(machines, rng.choice([2, 6, 30])))

    def operation() -> dict[int, int]:
        count = rng.integers(1, min(most_options, machines) + 1)
        chosen = (rng.exponential(size=machines) / demand).argsort()[:count]
        durations = rng.integers(shortest, longest + 1, count)
        return dict(zip(chosen.tolist(), durations.tolist(), strict=True))

    lengths = rng.integers(least_operations, most_operations + 1, jobs)
    return [[operation() for _ in range(length)] for length in lengths]


def checked_flexible(shop: Iterable[Iterable[object]]) -> FlexibleJobs:
    """A user's shop, in plain ints."""
    try:
        jobs = [[_checked_operation(operation) for operation in job] for job in shop]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            "A flexible shop has a list of operations for each job. Each is a dict "
            f"{{machine: duration}} with an entry or more, in whole numbers from 0 to {LONGEST}: "
            f"{error}."
        ) from None
    if not any(jobs):
        raise InputError("A flexible shop needs an operation.")
    if (cells := np.prod(shape_of(jobs), dtype=float)) > MAX_CELLS:
        raise InputError(
            f"Jobs times operations times machines is {cells:,.0f}, and the limit is {MAX_CELLS:,}."
        )
    return jobs


def _checked_operation(operation: object) -> dict[int, int]:
    if not isinstance(operation, Mapping) or not operation:
        raise TypeError(f"got {operation!r:.60}")
    if max(*operation, *operation.values()) > LONGEST:
        raise ValueError(f"got {operation!r:.60}")
    return {_whole(machine): _whole(duration) for machine, duration in operation.items()}


def shape_of(jobs: FlexibleJobs) -> tuple[int, int, int]:
    """The number of jobs, of operations in the longest, and of machines."""
    return len(jobs), max(map(len, jobs)), len(machines_of(jobs))


def machines_of(jobs: FlexibleJobs) -> list[int]:
    return sorted({machine for job in jobs for operation in job for machine in operation})
