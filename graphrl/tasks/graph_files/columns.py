"""Find a table's header, and the columns that hold the ends and the weight."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import mode

from graphrl.errors import InputError
from graphrl.tasks.lines import Line, as_number

Columns = Sequence[str | int]
"""The two end columns and perhaps the weight column: titles, or numbers from 1."""

PASS_COLUMNS = "Name the columns with --columns FROM,TO[,WEIGHT] (columns= of read_instance)."

_END_WORDS = [
    ("source", "target"), ("src", "dst"), ("from", "to"), ("src", "dest"),
    ("source", "destination"), ("origin", "destination"),
]  # fmt: skip
_AFFIXES = ("", "id", "node", "nodeid", "vertex", "name")  # as in from_id and to_id
_WORD_PAIRS = [
    *((first + affix, second + affix) for affix in _AFFIXES for first, second in _END_WORDS),
    *((affix + first, affix + second) for affix in _AFFIXES for first, second in _END_WORDS),
]
# These could also be the labels of two nodes.
_LABEL_PAIRS = [("u", "v"), ("node1", "node2"), ("id1", "id2"), ("vertex1", "vertex2")]
_WEIGHT_TITLES = ("weight", "weights", "w", "edgeweight")
_INDEX_TITLES = ("", "id", "edge", "edgeid", "index", "row", "unnamed0")


@dataclass(frozen=True)
class Layout:
    """Where a table's edges are. Columns count from 0.

    Attributes:
        is_named: whether the header or the caller names the ends.
        could_be_edge: whether the header's titles could as well be the labels of two nodes.
    """

    header: Line | None
    ends: tuple[int, int]
    weight: int | None
    is_named: bool = False
    could_be_edge: bool = False


def find_layout(top: list[Line], comment: Line | None, weighted: bool) -> Layout:
    """The layout of a table that starts with the rows ``top``, below a comment without its mark."""
    header = _find_header(top, comment)
    if header is None:
        return Layout(None, (0, 1), 2 if len(top[0].fields) > 2 else None)
    titles = _titles(header)
    ends = _pair_among(titles, _WORD_PAIRS + _LABEL_PAIRS)
    is_named = ends is not None
    if ends is None:
        titled = [place for place, title in enumerate(titles) if title not in ("", *_WEIGHT_TITLES)]
        if len(titled) != 2:
            raise header.error(f"which two of {header.fields!r:.80} are the ends? {PASS_COLUMNS}")
        ends = titled[0], titled[1]
    weight = _weight_column(header, ends)
    if weighted and weight is None:
        _refuse_other_numbers(header, ends, [row for row in top if row.number > header.number])
    return Layout(header, ends, weight, is_named, _could_be_edge(header))


def chosen_layout(top: list[Line], comment: Line | None, columns: Columns) -> Layout:
    """The layout with the caller's columns."""
    if isinstance(columns, str) or len(columns) not in (2, 3) or len({*columns}) < len(columns):
        raise InputError(f"columns must be two or three different columns, got {columns!r}.")
    by_title = all(isinstance(column, str) for column in columns)
    header: Line | None
    if by_title:
        header, places = _header_with([str(column) for column in columns], top, comment)
    elif all(isinstance(column, int) and column > 0 for column in columns):
        header, places = _find_header(top, comment), [int(column) - 1 for column in columns]
    else:
        raise InputError(f"columns must be all titles, or all numbers from 1, got {columns!r}.")
    ends = places[0], places[1]
    weight = places[2] if len(places) == 3 else _weight_column(header, ends) if header else None
    in_doubt = header is not None and not by_title and _could_be_edge(header)
    return Layout(header, ends, weight, is_named=True, could_be_edge=in_doubt)


def _could_be_edge(header: Line) -> bool:
    return header.all_words and _pair_among(_titles(header), _WORD_PAIRS) is None


def _find_header(top: list[Line], comment: Line | None) -> Line | None:
    """The first row that names the ends, or else a first row of words above numbers."""
    for row, following in pairwise(top):
        ends = _pair_among(_titles(row), _WORD_PAIRS + _LABEL_PAIRS)
        if ends and len(following.fields) > ends[1]:  # and so no title such as "from A to B"
            return row
    if comment and len(comment.fields) == len(top[0].fields):  # as NumPy and SNAP write it
        if _pair_among(_titles(comment), _WORD_PAIRS + _LABEL_PAIRS):
            return comment
    width = mode(len(row.fields) for row in reversed(top))
    place, first = next((place, row) for place, row in enumerate(top) if len(row.fields) == width)
    below = top[place + 1 :]
    if not below:
        return first if _pair_among(_titles(first), _WORD_PAIRS) else None  # an empty table
    if first.all_words:
        return first if any(_holds_numbers(column, below) for column in range(width)) else None
    # pandas gives its index no title, and numbers the other columns.
    return first if first.fields[0] == "" and _holds_numbers(0, below) else None


def _header_with(names: list[str], top: list[Line], comment: Line | None) -> tuple[Line, list[int]]:
    wanted = [name.strip().casefold() for name in names]
    for row in [comment, *top] if comment else top:
        titles = [title.casefold() for title in row.fields]
        if {*wanted} <= {*titles} and (row is not comment or len(titles) == len(top[0].fields)):
            if any(titles.count(name) > 1 for name in wanted):
                raise row.error("two columns have the same title. Choose by number.")
            return row, [titles.index(name) for name in wanted]
    raise max(top, key=lambda row: len(row.fields)).unlike(f"a header with the titles {names}")


def _weight_column(header: Line, ends: tuple[int, int]) -> int | None:
    titles = _titles(header)
    named = (titles.index(name) for name in _WEIGHT_TITLES if name in titles)
    return next((column for column in named if column not in ends), None)


def _refuse_other_numbers(header: Line, ends: tuple[int, int], below: list[Line]) -> None:
    for column, title in enumerate(_titles(header)):
        if column in ends or title in _INDEX_TITLES:
            continue
        cells = [row.fields[column] for row in below if column < len(row.fields)]
        if any(as_number(cell.replace(",", "")) is not None for cell in cells):
            raise header.error(f"is {header.fields[column]!r:.40} the weight? {PASS_COLUMNS}")


def _holds_numbers(column: int, rows: list[Line]) -> bool:
    return all(
        column < len(row.fields) and as_number(row.fields[column]) is not None for row in rows
    )


def _titles(header: Line) -> list[str]:
    """Without letter case, spaces and punctuation."""
    return [re.sub(r"[\W_]", "", title.lower()) for title in header.fields]


def _pair_among(titles: list[str], pairs: list[tuple[str, str]]) -> tuple[int, int] | None:
    for first, second in pairs:
        if first in titles and second in titles:
            low, high = sorted([titles.index(first), titles.index(second)])
            return low, high
    return None
