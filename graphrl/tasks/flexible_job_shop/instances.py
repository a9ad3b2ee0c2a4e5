"""Random flexible shops, and Brandimarte's layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.lines import Line, read_shop_lines

Jobs = list[list[dict[int, int]]]
"""For each job and operation, the duration on each machine that can run it. These count from 0."""

Schedule = list[list[list[int]]]
"""For each job and operation, ``[machine, start]``."""

MAX_CELLS = 10**7
"""The most jobs times operations of the longest times machines, as the env keeps that table."""
_LONGEST = 10**9


def generate(rng: np.random.Generator, jobs: int, machines: int) -> Jobs:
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


def checked(shop: Iterable[Iterable[object]]) -> Jobs:
    """A user's shop, in plain ints."""
    try:
        jobs = [[_checked_operation(operation) for operation in job] for job in shop]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            "A flexible shop has a list of operations for each job. Each is a dict "
            f"{{machine: duration}} with an entry or more, in whole numbers from 0 to {_LONGEST}: "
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
    if any(int(n) != n or not 0 <= n <= _LONGEST for pair in operation.items() for n in pair):
        raise ValueError(f"got {operation!r:.60}")
    return {int(machine): int(duration) for machine, duration in operation.items()}


def shape_of(jobs: Jobs) -> tuple[int, int, int]:
    """The number of jobs, of operations in the longest, and of machines."""
    last_machine = max(max(operation) for job in jobs for operation in job)
    return len(jobs), max(map(len, jobs)), last_machine + 1


def read(path: Path) -> Jobs:
    header, *rows = read_shop_lines(path)
    # The mean number of machines may follow, which a decimal comma parts into two fields.
    header.expect("'JOBS MACHINES'", 2, 3, 4)
    count = header.integer(0, "the number of jobs", 1)
    machines = header.integer(1, "the number of machines", 1)
    jobs = [_read_job(row, machines) for row in rows[:count]]
    if len(rows) > count and not rows[count].all_numbers:
        raise rows[count].unlike(f"the end of the file after {count} jobs")
    if len(rows) != count:
        raise header.error(
            f"the header says {count} jobs, but {len(rows)} lines follow. A file holds one whole "
            "instance, with a line for each job."
        )
    used = {machine for job in jobs for operation in job for machine in operation}
    if {0, machines} <= used:
        raise header.error(f"the header says {machines} machines, but 0 and {machines} are used.")
    first = 0 if 0 in used else 1
    return checked([[{m - first: time for m, time in op.items()} for op in job] for job in jobs])


def _read_job(row: Line, machines: int) -> list[dict[int, int]]:
    columns = iter(range(len(row.fields)))
    layout = (
        "A line has a job's number of operations, and for each its number of machines and so many "
        "pairs of machine and duration."
    )

    def take(name: str, low: int, high: int) -> int:
        if (column := next(columns, None)) is None:
            raise row.error(f"the line ends where {name} should follow. {layout}")
        return row.integer(column, name, low, high)

    job = []
    for _ in range(take("the number of operations", 0, MAX_CELLS)):
        operation: dict[int, int] = {}
        for _ in range(take("an operation's number of machines", 1, machines)):
            if (machine := take("a machine", 0, machines)) in operation:
                raise row.error(f"an operation lists machine {machine} twice.")
            operation[machine] = take("a duration", 0, _LONGEST)
        job.append(operation)
    if next(columns, None) is not None:
        raise row.error(f"numbers follow the job's {len(job)} operations. {layout}")
    return job
