"""Random shops, and the OR-Library and Taillard layouts."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.text import Line, read_shop_lines

Jobs = list[list[tuple[int, int]]]
"""For each job, the ``(machine, duration)`` of its operations in order. Machines count from 0."""

MAX_OPERATIONS = 10**6


def generate(rng: np.random.Generator, jobs: int, machines: int) -> Jobs:
    """As Taillard's: each job visits each machine once, for 1 to 99 time units."""
    order = rng.random((jobs, machines)).argsort(1).tolist()
    durations = rng.integers(1, 100, (jobs, machines)).tolist()
    return [list(zip(*job, strict=True)) for job in zip(order, durations, strict=True)]


def checked(jobs: Jobs) -> Jobs:
    """A user's shop, in plain ints."""
    numbers = [number for job in jobs for operation in job for number in operation]
    if not numbers or any(int(number) != number or number < 0 for number in numbers):
        raise InputError("A shop needs operations, each a pair of whole numbers from 0.")
    return [[(int(machine), int(duration)) for machine, duration in job] for job in jobs]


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
        cells = [[(row, i, row, i + 1) for i in range(0, 2 * machines, 2)] for row in rows]
    elif "machines" not in titles:
        raise body[-1].error("the file ends before its 'Machines' section.")
    else:
        split = titles.index("machines")
        times = _rows(header, body[1:split], jobs, machines, "durations")
        places = _rows(header, body[split + 1 :], jobs, machines, "machines")
        cells = [
            [(place, i, time, i) for i in range(machines)]
            for place, time in zip(places, times, strict=True)
        ]
    used = {a.integer(i, "a machine", 0, machines) for job in cells for a, i, _, _ in job}
    first = 1 if 0 not in used and (taillard or machines in used) else 0
    return [
        [
            (
                a.integer(i, "a machine", first, machines - 1 + first) - first,
                b.integer(j, "a duration", 0, 10**9),
            )
            for a, i, b, j in job
        ]
        for job in cells
    ]


def _rows(header: Line, rows: list[Line], jobs: int, width: int, content: str) -> list[Line]:
    if rows and rows[0].titles:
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
