"""Instance files as numbered lines of fields."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graphrl.errors import InputError

MAX_COUNT = 10**7
"""This stops the header of a small file from asking for all memory."""

COMMENT_MARKS = ("#", "%", "//")
_DECIMAL_COMMA = "Write numbers with a decimal point, and without commas."

_WORD = re.compile(r'[^\s,;"]+')
_TRAILING_COMMENT = re.compile(r"\s#.*")


@dataclass(slots=True)
class Line:
    """A line that is split into fields. Its errors name the file and the line."""

    path: Path
    number: int
    text: str
    fields: list[str]

    def error(self, fault: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {fault}")

    def unlike(self, form: str, advice: str = "") -> InputError:
        if re.search(r"\d[\s;]+-?\d+,\d|[\s;]-?\d+,\d+$", self.text):
            advice = f"{_DECIMAL_COMMA} {advice}"
        return self.error(f"expected {form}, got {self.text!r:.80}. {advice}".strip())

    def expect(self, form: str, *sizes: int) -> None:
        if len(self.fields) not in sizes:
            raise self.unlike(form)

    def real(self, column: int, name: str) -> float:
        field = self.fields[column]
        value = as_number(field)
        if value is None:
            advice = f" {_DECIMAL_COMMA}" if "," in field else ""
            raise self.error(f"{name} must be a finite number, got {field!r:.40}.{advice}")
        return value

    def integer(self, column: int, name: str, low: int = 0, high: int = MAX_COUNT) -> int:
        value = as_number(self.fields[column])
        if value is None or value % 1 or not low <= value <= high:
            raise self.error(
                f"{name} must be a whole number from {low} to {high}, "
                f"got {self.fields[column]!r:.40}."
            )
        return int(value)

    @property
    def all_numbers(self) -> bool:
        return all(as_number(field) is not None for field in self.fields)

    @property
    def all_words(self) -> bool:
        return all(as_number(field) is None for field in self.fields)


def as_number(text: str) -> float | None:
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in text else None  # float("1_2") is 12


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold something, without Excel's note of the separator."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip().strip('\t,;" ') and not (number == 1 and line.startswith("sep=")):
            yield number, line.strip(" \n")


def without_comment(line: str) -> str:
    return _TRAILING_COMMENT.sub("", line) if "#" in line else line


def split_words(path: Path, text: str) -> Iterator[Line]:
    """For formats without labels: comments are dropped, and any mix of separators parts fields."""
    for number, line in numbered_lines(text):
        fields = _WORD.findall(without_comment(line))
        if fields and not fields[0].startswith(COMMENT_MARKS):
            yield Line(path, number, line, fields)
