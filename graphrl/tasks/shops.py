"""Instances of the plain and the flexible job shop: random ones, a user's, and their files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.lines import Line, split_words
from graphrl.text import read_text

Jobs = list[list[tuple[int, int]]]
"""For each job, the ``(machine, duration)`` of its operations in order. Machines count from 0."""
FlexibleJobs = list[list[dict[int, int]]]
"""For each job and operation, the duration on each machine that can run it."""
Schedule = list[list[list[int]]]
"""For each job and operation of a flexible shop, ``[machine, start]``."""

ON, RUNS, AFTER = ("op", "on", "machine"), ("machine", "runs", "op"), ("op", "after", "op")
MAX_OPERATIONS = 10**6
MAX_CELLS = 10**7  # of the flexible env's table, which is jobs by operations by machines
_MOST_WORK = 2**60  # the plain env takes this time for "never"
_LONGEST = 10**9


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
    if sum(duration for job in plain for _, duration in job) >= _MOST_WORK:
        raise InputError(f"The durations must add up to less than {_MOST_WORK}. Use a larger unit.")
    return plain


def _whole(number: float) -> int:
    if int(number) != number or number < 0:
        raise ValueError(f"got {number!r}")
    return int(number)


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


def _lines(path: Path) -> list[Line]:
    """The lines of a shop from its header on. What comes before that is a caption."""
    lines = split_words(path, read_text(path))
    if from_header := list(dropwhile(lambda line: not line.all_numbers, lines)):
        return from_header
    raise InputError(f"{path} has no line with the numbers of jobs and machines.")


def read(path: Path) -> Jobs:
    header, *body = _lines(path)
    titles = [line.fields[0].lower().rstrip(":") for line in body]
    taillard = titles[:1] == ["times"]
    if len(header.fields) not in (range(2, 7) if taillard else [2]):
        raise header.unlike("'JOBS MACHINES'", "Tables and flexible job shops are not read.")
    jobs = header.integer(0, "the number of jobs", 1, MAX_OPERATIONS)
    machines = header.integer(1, "the number of machines", 1, MAX_OPERATIONS // jobs)
    if not taillard:
        rows = _rows(header, body, jobs, 2 * machines, "pairs of machine and duration")
        places = [replace(row, fields=row.fields[0::2]) for row in rows]
        times = [replace(row, fields=row.fields[1::2]) for row in rows]
    elif "machines" not in titles:
        raise body[-1].error("the file ends before its 'Machines' section.")
    else:
        split = titles.index("machines")
        times = _rows(header, body[1:split], jobs, machines, "durations")
        places = _rows(header, body[split + 1 :], jobs, machines, "machines")
    steps = range(machines)
    used = {place.integer(step, "a machine", 0, machines) for place in places for step in steps}
    first = 1 if 0 not in used and (taillard or machines in used) else 0
    return [
        [
            (
                place.integer(step, "a machine", first, machines - 1 + first) - first,
                time.integer(step, "a duration", 0, _LONGEST),
            )
            for step in steps
        ]
        for place, time in zip(places, times, strict=True)
    ]


def _rows(header: Line, rows: list[Line], jobs: int, width: int, content: str) -> list[Line]:
    if rows and rows[0].all_words:
        titles, *rows = rows
        if re.match(r"(dur|time|proc)\S* mach", " ".join(titles.fields), re.IGNORECASE):
            raise titles.error("each machine must come before its duration.")
    for row in rows[:jobs]:
        row.expect(f"{width} numbers ({content})", width)
    _require_jobs(header, rows, jobs)
    return rows


def _require_jobs(header: Line, rows: list[Line], jobs: int) -> None:
    if len(rows) != jobs:
        raise header.error(
            f"the header says {jobs} jobs, but {len(rows)} lines follow. A file holds one whole "
            "instance, with a line for each job."
        )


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
    if max(*operation, *operation.values()) > _LONGEST:
        raise ValueError(f"got {operation!r:.60}")
    return {_whole(machine): _whole(duration) for machine, duration in operation.items()}


def shape_of(jobs: FlexibleJobs) -> tuple[int, int, int]:
    """The number of jobs, of operations in the longest, and of machines."""
    last_machine = max(max(operation) for job in jobs for operation in job)
    return len(jobs), max(map(len, jobs)), last_machine + 1


def read_flexible(path: Path) -> FlexibleJobs:
    header, *rows = _lines(path)
    # The mean number of machines may follow, which a decimal comma parts into two fields.
    header.expect("'JOBS MACHINES'", 2, 3, 4)
    count = header.integer(0, "the number of jobs", 1)
    machines = header.integer(1, "the number of machines", 1)
    jobs = [_read_job(row, machines) for row in rows[:count]]
    if len(rows) > count and not rows[count].all_numbers:
        raise rows[count].unlike(f"the end of the file after {count} jobs")
    _require_jobs(header, rows, count)
    used = {machine for job in jobs for operation in job for machine in operation}
    if {0, machines} <= used:
        raise header.error(f"the header says {machines} machines, but 0 and {machines} are used.")
    first = 0 if 0 in used else 1
    return checked_flexible(
        [[{m - first: time for m, time in op.items()} for op in job] for job in jobs]
    )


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
