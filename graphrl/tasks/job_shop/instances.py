"""Random shops, shops with a part of their schedule, and the OR-Library and Taillard layouts."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.lines import Line, read_shop_lines

Jobs = list[list[tuple[int, int]]]
"""For each job, the ``(machine, duration)`` of its operations in order. Machines count from 0."""

MAX_OPERATIONS = 10**6
_MOST_WORK = 2**60  # the env takes this time for "never"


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


def reversed_jobs(jobs: Jobs) -> Jobs:
    return [job[::-1] for job in jobs]


def mirrored(jobs: Jobs, starts: list[list[int]]) -> list[list[int]]:
    """The same schedule with time reversed, which is one for ``reversed_jobs(jobs)``."""
    ends = [
        [start + duration for start, (_, duration) in zip(times, job, strict=True)]
        for times, job in zip(starts, jobs, strict=True)
    ]
    makespan = max(end for times in ends for end in times)
    return [[makespan - end for end in reversed(times)] for times in ends]


def read(path: Path) -> Jobs:
    header, *body = read_shop_lines(path)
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
                time.integer(step, "a duration", 0, 10**9),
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
    if len(rows) != jobs:
        raise header.error(
            f"the header says {jobs} jobs, but {len(rows)} lines of {content} follow. "
            "A file holds one whole instance."
        )
    return rows
