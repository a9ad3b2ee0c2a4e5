"""The table of solved files, with the gaps to a baseline and to the best known values."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from graphrl.cli.output import print_table, with_error
from graphrl.envs.protocol import Problem
from graphrl.errors import InputError
from graphrl.inference.episode_stats import standard_error
from graphrl.inference.search.ranking import BestEpisode
from graphrl.text import read_text

_VALUE_TITLES = ("best", "best_known", "bks", "optimum", "value")


def read_best(path: Path) -> dict[str, float]:
    """Rows of a name and a value. With more columns, the header must say which is the value."""
    lines = read_text(path).splitlines()
    separator = next((mark for mark in "\t;" if any(mark in line for line in lines)), ",")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {
        number: [cell.strip() for cell in row]
        for number, row in enumerate(reader, 1)
        if "".join(row).strip() and not row[0].startswith("#")
    }
    first_line, first = next(iter(rows.items()), (0, []))
    titles = [re.sub(r"\W+", "_", cell.lower()) for cell in first]
    named = [place for place, title in enumerate(titles) if place and title in _VALUE_TITLES]
    column = named[0] if len(named) == 1 else 1
    if len(named) != 1 and any(any(row[2:]) for row in rows.values()):
        raise InputError(
            f"{path} has more than two columns, so its header must call one of them by one of the "
            f"names {', '.join(_VALUE_TITLES)}. The first column has the instances' names."
        )
    values: dict[str, float] = {}
    for number, row in rows.items():
        text = row[column] if column < len(row) else ""
        if number == first_line and not re.search(r"\d", text):
            continue  # the header
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
            raise InputError(
                f"{path}, line {number}: expected a name and a number such as 1234.5, got "
                f"{row!r:.80}."
            )
        if values.setdefault(row[0], float(text)) != float(text):
            raise InputError(f"{path}, line {number}: {row[0]!r} has another value already.")
    if not values:
        raise InputError(f"{path} has no rows of a name and a value.")
    return values


class SolutionTable:
    """A row for each instance. Only percentages are averaged, as objectives have unlike scales."""

    def __init__(self, problem: Problem, best: Mapping[str, float] | None) -> None:
        self._sign, self._best = -1 if problem.minimize is False else 1, best
        self._lines: list[dict[str, Any]] = []

    def best_known(self, name: str, file: Path) -> float | None:
        """Under the name that the table shows, the file's name, or that of one of several in it."""
        if self._best is None:
            return None
        names = [name, name.rpartition(":")[2]] + ([] if ":" in name else [file.name, file.stem])
        return next((self._best[each] for each in names if each in self._best), None)

    def add(self, name: str, found: BestEpisode, best: float | None) -> dict[str, Any]:
        """Returns the row, as ``--json`` prints it."""
        fields = ("objective", "solution", "seconds", "baseline", "used_baseline")
        line = {"instance": name} | {field: getattr(found, field) for field in fields}
        if self._best is not None:
            line |= {"best": best, "gap": self._gap(found.objective, best)}
        self._lines.append(line)
        return line

    def _gap(self, objective: float | None, reference: float | None) -> float | None:
        """In percent. It is positive for a worse one, if the env says which way that is."""
        if objective is None or not reference or not math.isfinite(reference):
            return None
        return 100 * self._sign * float(objective - reference) / abs(float(reference))

    def print(self) -> None:
        if not (lines := self._lines):
            return
        policy = "policy + baseline" if any(line["used_baseline"] for line in lines) else "policy"
        columns = {policy: [line["objective"] for line in lines]}
        columns["baseline"] = [line["baseline"] for line in lines]
        averaged = {"gap to baseline, %": list(map(self._gap, *columns.values()))}
        if self._best is not None:
            columns["best known"] = [line["best"] for line in lines]
            averaged["gap, %"] = [line["gap"] for line in lines]
        averaged["seconds"] = [round(line["seconds"], 2) for line in lines]
        names = [line["instance"] for line in lines]
        rows: list[Sequence[object]] = list(
            zip(names, *columns.values(), *averaged.values(), strict=True)
        )
        if len(rows) > 1:
            rows.append(["mean", *[None] * len(columns), *map(_mean, averaged.values())])
        print_table(["instance", *columns, *averaged], rows)


def _mean(column: Sequence[float | None]) -> str | None:
    if not (values := [value for value in column if value is not None]):
        return None
    mean = with_error(fmean(values), standard_error(np.array(values)))
    return mean if len(values) == len(column) else f"{mean} (of {len(values)})"
