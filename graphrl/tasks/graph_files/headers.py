"""Find a table's header, and the columns that hold the ends and the weight."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from graphrl.errors import InputError
from graphrl.tasks.text import Line, as_number

Columns = Sequence[str | int]
"""The two end columns and perhaps the weight column: titles, or numbers from 1."""

NAME_COLUMNS = "Name the columns with --columns FROM,TO[,WEIGHT] (columns= in Python)."

# These also match with one of the affixes, as in from_id and to_id.
_END_WORDS = [
    ("source", "target"), ("src", "dst"), ("from", "to"), ("src", "dest"),
    ("source", "destination"), ("origin", "destination"), ("start", "end"),
]  # fmt: skip
_AFFIXES = ("", "id", "node", "nodeid", "vertex", "name")
_WORD_PAIRS = [
    *((first + affix, second + affix) for affix in _AFFIXES for first, second in _END_WORDS),
    *((affix + first, affix + second) for affix in _AFFIXES for first, second in _END_WORDS),
]
# These could also be the labels of two nodes.
_END_NAMES = [("u", "v"), ("node1", "node2"), ("id1", "id2"), ("vertex1", "vertex2")]
_END_LETTERS = [("a", "b"), ("i", "j"), ("row", "col")]
_WEIGHTS = ("weight", "weights", "w", "edgeweight")
_ROW_NUMBERS = ("", "edge", "edgeid", "index", "row", "unnamed0")
_NOT_ENDS = (
    *_WEIGHTS, *_ROW_NUMBERS, "capacity", "cost", "count", "distance", "label", "length", "rating",
    "score", "time", "timestamp", "type", "value",
)  # fmt: skip


@dataclass(frozen=True)
class Layout:
    """Where a table's edges are. Columns count from 0."""

    header: Line | None
    ends: tuple[int, int] = (0, 1)
    weight: int | None = None
    chosen: bool = False  # by the user


def names_ends(titles: Sequence[str]) -> bool:
    return bool(word_pair(titles) or _name_pair(titles, _END_NAMES))


def find_layout(
    rows: list[Line], comment: Line | None, columns: Columns | None, weighted: bool
) -> Layout:
    """The layout of a table that starts with ``rows``, below a ``comment`` without its mark."""
    if columns is not None:
        return _chosen_layout(rows, comment, columns)
    header = _find_header(rows, comment)
    below = [row for row in rows if header is None or row.number > header.number]
    wide = any(len(row.fields) > 2 for row in below)
    if header is None:
        return Layout(None, weight=2 if wide else None)
    if len(header.fields) <= 2:
        if wide and _starts_with_row_numbers(below):
            raise header.error("the rows seem to start with their numbers. Give that a title.")
        if "" in header.fields or (wide and weighted and header.text.endswith((",", ";", "\t"))):
            raise header.error("a column has no title. Give it one, or remove it.")
        return Layout(header, weight=2 if wide else None)
    titles = [_plain(title) for title in header.fields]
    ends = word_pair(header.fields) or _name_pair(header.fields, _END_NAMES + _END_LETTERS)
    if ends is not None and titles[ends[0]] in ("start", "end") and ends[0] > 1:
        ends = None  # after two other columns, these are likely to be times
    if ends is None and not wide:
        return Layout(header)  # a caption
    if ends is None:
        ends = _ends_without_known_titles(header)
    weight = _weight_column(header, ends)
    if weighted and weight is None:
        for column, title in enumerate(titles):
            cells = [row.fields[column] for row in below if column < len(row.fields)]
            numeric = any(as_number(cell.replace(",", "")) is not None for cell in cells)
            if numeric and column not in ends and title not in (*_ROW_NUMBERS, "id"):
                raise header.error(f"is {header.fields[column]!r:.40} the weight? {NAME_COLUMNS}")
    return Layout(header, ends, weight)


def _ends_without_known_titles(header: Line) -> tuple[int, int]:
    """The two columns that are left beside those such as an index, a weight or a time."""
    columns = [place for place, title in enumerate(header.fields) if _plain(title) not in _NOT_ENDS]
    if len(columns) != 2:
        raise header.error(f"which two of {header.fields!r:.80} are the ends? {NAME_COLUMNS}")
    return columns[0], columns[1]


def _find_header(rows: list[Line], comment: Line | None) -> Line | None:
    for place, row in enumerate(rows[:20]):
        above, below = rows[:place], rows[place + 1 :]
        captions_above = all(len(line.fields) == 1 for line in above)
        numbers_below = bool(below) and all(_starts_with_numbers(line) for line in below)
        if _is_edge_from_u_to_v(row, rows):
            return None
        if names_ends(row.fields):
            over_numbers = numbers_below or _has_title_over_numbers(row, below)
            if captions_above or (over_numbers and not any(line.numeric for line in above)):
                return row
            raise row.error("this looks like a header, but rows stand above it. Put # before them.")
        if captions_above and not any(line.numeric for line in above):
            if row.titles and (numbers_below or _has_title_over_numbers(row, below)):
                return row
            if _has_untitled_index(row, below):
                return row
    if comment and names_ends(comment.fields) and len(comment.fields) == len(rows[0].fields):
        return comment  # as NumPy writes it
    return None


def _has_untitled_index(row: Line, below: list[Line]) -> bool:
    """As pandas and R write it. By default pandas numbers the other columns."""
    titled = row.titles or row.fields[1:3] == ["0", "1"]
    return titled and row.fields[0] == "" and all(line.fields[0] for line in below)


def _starts_with_row_numbers(rows: list[Line]) -> bool:
    """As R's write.table writes them, with one title too few."""
    counts = all(row.fields[0] == str(number) for number, row in enumerate(rows, 1))
    return counts and (
        rows[0].text.startswith('"') or all(row.fields[-1].isdigit() for row in rows)
    )


def _starts_with_numbers(row: Line) -> bool:
    return all(as_number(field) is not None for field in row.fields[:2])


def _is_edge_from_u_to_v(row: Line, rows: list[Line]) -> bool:
    others = {label for line in rows if line.fields != row.fields for label in line.fields[:2]}
    return {*row.fields[:2]} == {"u", "v"} and not others.isdisjoint({"u", "v"})


def _has_title_over_numbers(row: Line, below: list[Line]) -> bool:
    return bool(below) and any(
        all(
            column < len(line.fields) and as_number(line.fields[column]) is not None
            for line in below
        )
        for column in range(2, len(row.fields))
    )


def _chosen_layout(rows: list[Line], comment: Line | None, columns: Columns) -> Layout:
    if isinstance(columns, str) or len(columns) not in (2, 3) or len({*columns}) < len(columns):
        raise InputError(f"columns must be two or three different columns, got {columns!r}.")
    if all(isinstance(column, int) and column > 0 for column in columns):
        header = _find_header(rows, comment)
        places = [int(column) - 1 for column in columns]
    elif all(isinstance(column, str) for column in columns):
        names = [str(column).strip() for column in columns]
        candidates = [*rows[:20], comment] if comment else rows[:20]
        header = next((row for row in candidates if {*names} <= {*row.fields}), None)
        if header is None:
            widest = max(rows[:20], key=lambda row: len(row.fields))
            raise widest.unlike(f"a header with the titles {names}")
        if any(header.fields.count(name) > 1 for name in names):
            raise header.error("two columns have the same title. Choose by number.")
        places = [header.fields.index(name) for name in names]
    else:
        raise InputError(f"columns must be all titles, or all numbers from 1, got {columns!r}.")
    ends = places[0], places[1]
    if len(places) == 3:
        return Layout(header, ends, places[2], chosen=True)
    return Layout(header, ends, _weight_column(header, ends) if header else None, chosen=True)


def _weight_column(header: Line, ends: tuple[int, int]) -> int | None:
    titles = [_plain(title) for title in header.fields]
    named = (titles.index(name) for name in _WEIGHTS if name in titles)
    return next((column for column in named if column not in ends), None)


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _name_pair(titles: Sequence[str], pairs: list[tuple[str, str]]) -> tuple[int, int] | None:
    plain = [_plain(title) for title in titles]
    for first, second in pairs:
        if first in plain and second in plain:
            low, high = sorted([plain.index(first), plain.index(second)])
            return low, high
    return None


def word_pair(titles: Sequence[str]) -> tuple[int, int] | None:
    return _name_pair(titles, _WORD_PAIRS)
