"""Tables for the terminal, and ``graphrl list``."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphrl.errors import printable
from graphrl.runs.config import shipped


def list_configs(arguments: object) -> None:
    """``graphrl list``. A config's first line is a comment that says what it trains."""
    rows = [
        [name, path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")]
        for name, path in shipped().items()
    ]
    print_table(["config", "task"], rows)


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    out = Table(box=box.SIMPLE_HEAD)
    for place, name in enumerate(columns):
        is_text = all(isinstance(row[place], str) for row in rows)
        out.add_column(_cell(name), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        out.add_row(*map(_cell, row))
    Console().print(out)


def _cell(value: object) -> Text:
    if value is None:
        return Text()
    if isinstance(value, float):
        value = _number(value)
    # A name from a user's file is never markup or a terminal escape.
    return Text(printable(value))


def _number(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}".removesuffix(".0")


def with_error(mean: float, error: float) -> str:
    """``mean ± error``. The error of a single sample is NaN, and is left out."""
    if math.isnan(error):
        return _number(mean)
    rounded = float(f"{error:.2g}")
    return f"{_number(mean)} ± {_number(rounded)}"
