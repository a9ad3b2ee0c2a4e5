"""Files of plain and flexible job shops. A file may hold several, each below a caption."""

from __future__ import annotations

import abc
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from graphrl.envs.protocol import Problem
from graphrl.errors import InputError
from graphrl.settings import require_known
from graphrl.storage.files import StrPath
from graphrl.tasks.lines import Line, as_number, numbered_lines, split_words
from graphrl.tasks.shops import LONGEST, MAX_CELLS, FlexibleJobs, Jobs, checked_flexible
from graphrl.text import read_text, suffix_of

Shop = TypeVar("Shop")
_NAME = re.compile(r'[\s#"]*instance[\s,;]+([^\s,;"]+)[\s,;"]*', re.IGNORECASE)


class ShopProblem(Problem, Generic[Shop]):
    """A problem whose instances are shops."""

    @staticmethod
    @abc.abstractmethod
    def _take_shop(header: Line, lines: deque[Line]) -> Shop:
        """Read the shop below a header, and remove its lines."""

    def read_instance(self, path: StrPath, name: str | int | None = None) -> Shop:
        """The shop in a file.

        Args:
            path: the file, which may be gzipped.
            name: picks one of several shops. It is the name in a line such as ``instance la01``,
                or in a file without these, the shop's number from 1.
        """
        shops = self._read_shops(Path(path))
        first = next(iter(shops))
        if name is None and len(shops) > 1:
            raise InputError(
                f"{path} holds {len(shops)} instances. Pick one, as with "
                f"{type(self).__name__}().read_instance(path, name={first!r}), or play them all "
                "with instances= or graphrl eval."
            )
        chosen = first if name is None else str(name)
        require_known(chosen, shops, f"instance of {path}")
        return shops[chosen]

    def read_instances(self, path: StrPath, **options: Any) -> Mapping[str, Shop]:
        """All shops in a file, by name."""
        if type(self).read_instance is not ShopProblem.read_instance:  # it has its own format
            return super().read_instances(Path(path), **options)
        return self._read_shops(Path(path), **options)

    def _read_shops(self, path: Path) -> dict[str, Shop]:
        text = read_text(path)
        lines, shops = deque(split_words(path, text)), list[Shop]()
        while any(map(_is_data, lines)):
            if _is_data(line := lines.popleft()):
                shops.append(self._take_shop(line, lines))
            while lines and shops and lines[0].all_words:
                lines.popleft()
        if not shops:
            raise InputError(f"{path} has no line with the numbers of jobs and machines.")
        if lines:
            raise lines[0].unlike("another shop or the end of the file")
        names = [found[1] for _, line in numbered_lines(text) if (found := _NAME.fullmatch(line))]
        if not len(names) == len(set(names)) == len(shops):
            names = [str(number) for number in range(1, len(shops) + 1)]
        return dict(zip(names, shops, strict=True))


def _is_data(line: Line) -> bool:
    """A caption may have a year or a page on a line of its own."""
    return len(line.fields) > 1 and line.all_numbers


def take_plain_shop(header: Line, lines: deque[Line]) -> Jobs:
    taillard = _take_title(lines, "times")
    header_widths = range(2, 7) if taillard else range(2, 3)
    if suffix_of(header.path) == ".fjs" or len(header.fields) not in header_widths:
        raise header.unlike("'JOBS MACHINES'", "Tables and flexible job shops are not read.")
    jobs = header.integer(0, "the number of jobs", 1)
    machines = header.integer(1, "the number of machines", 1, LONGEST)
    if taillard:
        times = _take_rows(header, lines, jobs)
        if not _take_title(lines, "machines"):
            raise times[-1].error(f"the 'Machines' section must follow the times of {jobs} jobs.")
        places = _take_rows(header, lines, jobs)
        for row in times + places:
            row.expect(f"{machines} numbers", machines)
    else:
        rows = _take_rows(header, lines, jobs)
        for row in rows:
            if row.fields[-2:] == ["-1", "-1"]:  # some collections end each job so
                del row.fields[-2:]
            if len(row.fields) % 2:
                raise row.unlike("pairs of machine and duration")
        places = [replace(row, fields=row.fields[0::2]) for row in rows]
        times = [replace(row, fields=row.fields[1::2]) for row in rows]
    _require_no_further_job(header, lines, jobs, header_widths)
    used = {
        place.integer(step, "a machine", 0, machines)
        for place in places
        for step in range(len(place.fields))
    }
    first = 1 if 0 not in used and (taillard or machines in used) else 0
    return [
        [
            (
                place.integer(step, "a machine", first, machines - 1 + first) - first,
                time.integer(step, "a duration", 0, LONGEST),
            )
            for step in range(len(place.fields))
        ]
        for place, time in zip(places, times, strict=True)
    ]


def _take_title(lines: deque[Line], title: str) -> bool:
    if found := bool(lines) and lines[0].fields[0].lower().rstrip(":") == title:
        lines.popleft()
    return found


def _take_rows(header: Line, lines: deque[Line], jobs: int) -> list[Line]:
    """A line for each job, which may be below the titles of the columns."""
    if lines and lines[0].all_words:
        titles = lines.popleft()
        if re.match(r"(dur|time|proc)\S* mach", " ".join(titles.fields), re.IGNORECASE):
            raise titles.error("each machine must come before its duration.")
    rows: list[Line] = []
    while lines and len(rows) < jobs and not lines[0].all_words:
        rows.append(lines.popleft())
    if len(rows) < jobs:
        raise header.error(f"the header says {jobs} jobs, but {len(rows)} lines follow.")
    return rows


def _require_no_further_job(header: Line, lines: deque[Line], jobs: int, widths: range) -> None:
    """A line that starts with a number is the next header, which has one of these ``widths``."""
    if not lines or as_number(lines[0].fields[0]) is None:
        return
    if len(lines) == 1 or len(lines[0].fields) not in widths or not lines[0].all_numbers:
        raise header.error(f"the header says {jobs} jobs, but more lines of numbers follow.")


def take_flexible_shop(header: Line, lines: deque[Line]) -> FlexibleJobs:
    # The mean number of machines may follow, which a decimal comma parts into two fields.
    header.expect("'JOBS MACHINES'", 2, 3, 4)
    count = header.integer(0, "the number of jobs", 1)
    machines = header.integer(1, "the number of machines", 1)
    jobs = [_read_job(row, machines) for row in _take_rows(header, lines, count)]
    _require_no_further_job(header, lines, count, range(2, 5))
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
            operation[machine] = take("a duration", 0, LONGEST)
        job.append(operation)
    if next(columns, None) is not None:
        raise row.error(f"numbers follow the job's {len(job)} operations. {layout}")
    return job
