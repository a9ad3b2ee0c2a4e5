"""Edge lists and CSV files: a row for each edge, with the user's own labels."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from graphrl.errors import InputError
from graphrl.tasks.graph_files import doubts, labels
from graphrl.tasks.graph_files.dialect import ATTRIBUTES, Dialect
from graphrl.tasks.graph_files.edges import Edges, weight_among
from graphrl.tasks.graph_files.headers import NAME_COLUMNS, Columns, Layout, find_layout
from graphrl.tasks.text import COMMENT_MARKS, DECIMAL_COMMA, Line, as_number, numbered_lines

_SAMPLE = 200  # the lines that decide the separator and the header
_IF_NODE = "If it is a node, pass --columns FROM,TO (columns= in Python)"


def read_table(path: Path, text: str, columns: Columns | None, weighted: bool) -> Edges:
    dialect, layout = _inspect(path, text, columns, weighted)
    edges = Edges(path, weighted)
    places: dict[str, int] = {}
    first_lines: list[int] = []  # of each label

    def place_of(cell: str, row: Line) -> int:
        if cell not in places:
            if not cell:
                raise row.error("a node is missing.")
            places[cell] = len(places)
            first_lines.append(row.number)
        return places[cell]

    def blame(cell: str, fault: str) -> InputError:
        return InputError(f"{path}, line {first_lines[places[cell]]}: {cell!r:.40} {fault}.")

    start, end = layout.ends
    first_edge = None
    for row in _rows(dialect, layout, text):
        if len(row.fields) <= end and len(row.fields) == start + 1:
            _check_lone_node(dialect, row, row.fields[start])
            place_of(row.fields[start], row)
            continue
        first_edge = first_edge or row
        _check_width(row, first_edge, layout, weighted)
        weight = _weight(row, layout) if weighted else 1.0
        source, target = place_of(row.fields[start], row), place_of(row.fields[end], row)
        edges.add(source, target, weight, row.number)

    edges.labels = labels.convert(list(places), layout.header is not None or layout.chosen, blame)
    if first_edge is None:
        raise InputError(
            f"{path} has no data: no line holds two nodes, parted by a space, a tab, a comma or "
            "a semicolon."
        )
    if layout.chosen:
        return edges
    if layout.header is None:
        doubts.refuse_first_edge(first_edge, edges, list(places))
    else:
        doubts.refuse_header_of_nodes(layout.header, layout, places)
    if word := doubts.stray_word(edges, list(places)):
        raise blame(word, f"looks like a caption or a footer. Put # before it. {_IF_NODE}")
    return edges


def _inspect(
    path: Path, text: str, columns: Columns | None, weighted: bool
) -> tuple[Dialect, Layout]:
    """The dialect and the layout, from the first lines."""
    sample: list[tuple[int, str]] = []
    comment = None  # the last one above the table
    for number, line in numbered_lines(text):
        if not line.lstrip().startswith(COMMENT_MARKS):
            sample.append((number, line))
        elif not sample:
            comment = number, line.lstrip("#%/ ")
        if len(sample) == _SAMPLE:
            break
    dialect = Dialect.of(path, sample)
    rows = [dialect.split(number, line) for number, line in sample]
    rows = [row for row in rows if row.fields]
    if not rows:
        raise InputError(f"{path} has no data.")
    if columns is None:
        doubts.refuse_matrix(rows)
    titles = None
    if comment is not None:
        number, line = comment
        titles = dialect.split(number, line.replace('"', "").replace("#", ""))
    layout = find_layout(rows, titles, columns, weighted)
    if layout.header is None and not layout.chosen:
        if re.match(r"[\w-]+ ?:(\s|$)", rows[0].text):
            raise rows[0].unlike("an edge", "YAML, TSPLIB and adjacency lists are not read.")
        doubts.refuse_other_ends(rows)
    body = [row for row in rows if _is_below(layout.header, row)]
    ends = [row.fields[end] for row in body for end in layout.ends if end < len(row.fields)]
    text_labels = not ends or any(as_number(end) is None for end in ends)
    return replace(dialect, text_labels=text_labels, has_header=layout.header is not None), layout


def _rows(dialect: Dialect, layout: Layout, text: str) -> Iterator[Line]:
    header = layout.header
    for number, line in numbered_lines(text):
        if (header and number <= header.number) or dialect.is_comment(number, line):
            continue
        row = dialect.split(number, line)
        if row.fields and _is_below(header, row):
            yield row


def _is_below(header: Line | None, row: Line) -> bool:
    """Whether a row is data. Files that were joined repeat their header."""
    return header is None or (row.number > header.number and row.fields != header.fields)


def _check_lone_node(dialect: Dialect, row: Line, label: str) -> None:
    padded = dialect.delimiter != " " and dialect.delimiter in row.text
    if re.search(r"[\s,;|]", label) and '"' not in row.text and not padded:
        raise row.error(
            f"{label!r:.40} could be one node or an edge. Use one separator in the whole file (a "
            "space, a tab, a comma or a semicolon), and quote a label that holds another."
        )


def _check_width(row: Line, first: Line, layout: Layout, weighted: bool) -> None:
    width = len(row.fields)
    if width <= max(layout.ends):
        raise row.unlike(f"nodes in columns {layout.ends[0] + 1} and {layout.ends[1] + 1}")
    titles = len(layout.header.fields) if layout.header else 0
    if titles > 2 or (layout.chosen and titles):
        if width > titles:
            raise row.unlike(f"{titles} columns", "Quote a cell that holds the separator.")
    elif not layout.chosen and (width > 2 or len(first.fields) > 2):
        _check_untitled_weight(row, first, weighted)


def _check_untitled_weight(row: Line, first: Line, weighted: bool) -> None:
    extra = row.fields[2:]
    if len(extra) > 1 or (extra and as_number(extra[0]) is None):
        advice = f"Quote a label with spaces, and start a comment with #. {NAME_COLUMNS}"
        if re.fullmatch(r"-?\d+,\d+", extra[0]):
            advice = DECIMAL_COMMA
        raise row.unlike("two nodes and at most a weight", advice)
    if len(row.fields) != len(first.fields):
        third = (extra or first.fields[2:])[0]
        if weighted or third.isdigit():  # it could be a neighbour, or a count
            raise row.error(
                f"this line has {len(row.fields)} columns, but line {first.number} has "
                f"{len(first.fields)}. Give each edge a weight, or none. Adjacency lists are not "
                "read, and a line of counts needs # before it."
            )


def _weight(row: Line, layout: Layout) -> float:
    if layout.weight is not None:
        if layout.weight >= len(row.fields):
            raise row.error("the weight is missing.")
        return row.real(layout.weight, "a weight")
    found = ATTRIBUTES.search(row.text)
    if found is None:
        return 1.0
    try:
        attributes = dict(ast.literal_eval(found[1]))
    except (SyntaxError, ValueError, TypeError):
        raise row.unlike("a dict of plain values after the nodes") from None
    return weight_among(attributes, f"{row.path}, line {row.number}")
