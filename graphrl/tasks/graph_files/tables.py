"""Edge lists and CSV files: a row for each edge, with the user's own labels."""

from __future__ import annotations

import ast
import csv
import re
import unicodedata
from collections.abc import Hashable, Iterator
from itertools import dropwhile, islice, takewhile
from pathlib import Path

from graphrl.errors import InputError
from graphrl.tasks.graph_files.columns import (
    PASS_COLUMNS,
    Columns,
    Layout,
    chosen_layout,
    find_layout,
)
from graphrl.tasks.graph_files.edges import Edges, weight_among
from graphrl.tasks.lines import (
    COMMENT_MARKS,
    DECIMAL_COMMA,
    Line,
    as_number,
    numbered_lines,
    without_comment,
)
from graphrl.text import read_text

_TOP = 200  # the lines that show the separator and the header
_SEPARATORS = "\t;,|"
_PASS_FORMAT = "If the file is no table, pass --format (format= of read_instance)."
_DECLARATIONS = {
    "mtx": re.compile(r"(?i)%+ ?MatrixMarket"),
    "dimacs": re.compile(r"(?im)^p\s+(edge|col)\s+\d+\s+\d+"),
}
_ATTRIBUTES = re.compile(r"\s(\{['}].*)")  # NetworkX ends an edge with a dict
_SPACED_WITH_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+\s+-?\d+,\d+")
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")
_DIGITS = re.compile(r"[-+]?\d([\d.:/-]*\d)?")  # a number, a date or an address
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
_TOTALS = {"total", "total:", "sum"}
_NO_NODES = {"na", "n/a", "nan", "null", "none", "inf", "-", *_TOTALS}


def read_table(path: Path, columns: Columns | None, weighted: bool) -> Edges:
    text = read_text(path)
    _refuse_declared_formats(path, text)
    separator = _separator(text)
    top = list(islice(_rows(path, text, separator), _TOP))
    if not top:
        raise InputError(f"{path} has no data.")
    comment = _comment_above(top[0], text, separator)
    if columns is None:
        layout = find_layout(top, comment, weighted)
    else:
        layout = chosen_layout(top, comment, columns)
    header, (start, end) = layout.header, layout.ends
    is_bare = header is None and columns is None
    widths = _widths(layout, top[0], is_bare)

    edges = Edges(path, weighted)
    places: dict[str, int] = {}
    for row in _body(path, text, separator, header):
        cells = row.fields
        if len(cells) not in widths or (is_bare and cells[2:] and as_number(cells[2]) is None):
            raise _misfit(row, widths, is_bare)
        if not cells[start] or not cells[end]:
            raise row.error("a node is missing.")
        source = places.setdefault(cells[start], len(places))
        target = places.setdefault(cells[end], len(places))
        edges.add(source, target, _weight(row, layout) if weighted else 1.0, row.number)
    if not places:
        raise InputError(f"{path} has no data below its header. {_PASS_FORMAT}")
    if 0 not in layout.ends and row.fields[0].lower() in _TOTALS:
        raise row.error("this last row is a total. Put # before it.")

    body = _body(path, text, separator, header)
    if fault := _faulty_label(list(places), is_bare):
        label, problem = fault
        row = next(row for row in body if label in (row.fields[start], row.fields[end]))
        raise row.error(f"{label!r:.40} {problem}")
    edges.labels = _labels(list(places))
    if header is not None:
        _refuse_edges_taken_for_titles(top, header, layout, places)
    if not layout.is_named:
        _refuse_titles_taken_for_an_edge(next(body), edges, is_bare)
    return edges


def _refuse_declared_formats(path: Path, text: str) -> None:
    """Below the line that declares them, these formats look like tables."""
    for name, declaration in _DECLARATIONS.items():
        if declaration.search(text, 0, 10_000):
            raise InputError(
                f"{path} is no table. Pass --format {name} (format= of read_instance)."
            )
    if re.match(r"\s*% *bip\b", text):
        raise InputError(
            f"{path} is a bipartite network whose two sides both count from 1, which is not read. "
            "Give the sides different labels, and remove its first line."
        )


def _separator(text: str) -> str:
    """The mark that most lines hold, since a label may hold another. Without one it is a space."""
    lines = (line.strip("\t,; ") for _, line in numbered_lines(text))
    top = islice((line for line in lines if not line.startswith(COMMENT_MARKS)), _TOP)
    bare = [re.sub(r'"[^"]*"|\s#\s.*', "x", _ATTRIBUTES.sub("", line)) for line in top]
    bare = ["" if _SPACED_WITH_DECIMAL_COMMA.fullmatch(line) else line for line in bare]
    mark = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in bare))
    later = bare[(len(bare) - 1) // 2 :]  # these are below any title
    return mark if later and 2 * sum(mark in line for line in later) >= len(later) else " "


def _rows(path: Path, text: str, separator: str) -> Iterator[Line]:
    for number, line in numbered_lines(text):
        if line.lstrip().startswith(COMMENT_MARKS) and _is_comment(line.lstrip(), separator):
            continue
        if (row := _split(Line(path, number, line, []), separator)).fields:
            yield row


def _is_comment(line: str, separator: str) -> bool:
    """Whether a line that starts with a mark is a comment. In a CSV file, "#ai,Hall" is an edge."""
    rest = line.lstrip("#%/")
    if separator == " " or separator not in rest or rest[0].isspace():
        return True
    return all(as_number(cell) is not None for cell in rest.split(separator))


def _split(row: Line, separator: str) -> Line:
    text = _ATTRIBUTES.sub("", row.text) if "{" in row.text else row.text
    if '"' in text:
        try:
            cells = next(
                csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True)
            )
        except csv.Error as error:
            raise row.error(f"{error}. Check the quotes: a cell must end on its line.") from None
    elif separator == " ":
        row.fields = without_comment(text).rstrip(",;").split()
        return row
    else:
        cells = text.split(separator)
    row.fields = [cell.strip() for cell in cells]
    while row.fields and not row.fields[-1]:  # spreadsheets pad short rows
        row.fields.pop()
    return row


def _comment_above(first: Line, text: str, separator: str) -> Line | None:
    """The last comment before the first row, without its mark, as it may be the header."""
    above = list(takewhile(lambda line: line[0] < first.number, numbered_lines(text)))
    if not above:
        return None
    number, line = above[-1]
    return _split(Line(first.path, number, re.sub('["#]', "", line.lstrip("#%/ ")), []), separator)


def _body(path: Path, text: str, separator: str, header: Line | None) -> Iterator[Line]:
    rows = _rows(path, text, separator)
    if header is None:
        return rows
    below = dropwhile(lambda row: row.number <= header.number, rows)
    return (row for row in below if row.fields != header.fields)  # joined files repeat the header


def _widths(layout: Layout, first: Line, is_bare: bool) -> range:
    """How many cells a row may have."""
    if is_bare:
        width = min(max(len(first.fields), 2), 3)
        return range(width, width + 1)
    least = max(layout.ends) + 1
    if layout.header is None:
        return range(least, 2**31)
    return range(least, max(len(layout.header.fields), least, (layout.weight or 0) + 1) + 1)


def _misfit(row: Line, widths: range, is_bare: bool) -> InputError:
    if re.search(r"[\s;]-?\d+,\d+$", row.text):
        return row.unlike("a weight", DECIMAL_COMMA)
    if is_bare:
        return row.unlike(
            "two nodes in each row, or two nodes and a number in each",
            f"Quote a label that holds the separator, and put # before a note. {PASS_COLUMNS} "
            f"{_PASS_FORMAT}",
        )
    if len(row.fields) < widths.start:
        return row.unlike(f"{widths.start} columns or more", "Put # before a line that is no edge.")
    advice = f"Quote a cell that holds the separator. {PASS_COLUMNS}"
    return row.unlike(f"at most {widths[-1]} columns, as in the header", advice)


def _weight(row: Line, layout: Layout) -> float:
    if layout.weight is not None:
        if layout.weight >= len(row.fields):
            raise row.error("the weight is missing.")
        return row.real(layout.weight, "a weight")
    found = _ATTRIBUTES.search(row.text)
    if found is None:
        return 1.0
    try:
        attributes = dict(ast.literal_eval(found[1]))
    except (SyntaxError, ValueError, TypeError):
        raise row.unlike("a dict of plain values after the nodes") from None
    return weight_among(attributes, f"{row.path}, line {row.number}")


def _labels(cells: list[str]) -> list[Hashable]:
    """Ints if every label is one as written, so that '007' and '7' stay two nodes. Else text."""
    if all(map(_WHOLE.fullmatch, cells)):
        return [int(cell.partition(".")[0]) for cell in cells]
    return list(cells)


def _faulty_label(cells: list[str], is_bare: bool) -> tuple[str, str] | None:
    """A label that shows a row to be no edge, and what is wrong with it."""
    words = [cell for cell in cells if not _WHOLE.fullmatch(cell)]
    if 0 < len(words) < len(cells) and all(w.lower() in _NO_NODES or "#" in w for w in words):
        return words[0], "stands among numbers, so it is a gap, a total or a note."
    for word in words:
        if _ROUNDED.fullmatch(word):
            return word, "is an id that a spreadsheet has rounded. Export the ids as text."
        if is_bare and not any(map(str.isalpha, word)) and not _DIGITS.fullmatch(word):
            return word, f"is neither a number nor a name. {PASS_COLUMNS} {_PASS_FORMAT}"
    spellings = {cell: cell for cell in cells if cell.isascii()} if words else {}
    for word in words:  # such as an accent that is part of its letter, and one that follows it
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", word), word)) != word:
            return word, f"and {other!r:.40} could be one node or two. Spell them alike."
    return None


def _refuse_edges_taken_for_titles(
    top: list[Line], header: Line, layout: Layout, nodes: dict[str, int]
) -> None:
    """The header and the title above it are skipped, so neither may look like an edge."""
    for row in takewhile(lambda row: row.number < header.number, top):
        ends = [row.fields[end] for end in layout.ends if end < len(row.fields)]
        as_wide = len(row.fields) == len(header.fields)
        if len(ends) == 2 and (row.all_numbers or (as_wide and ends[0] in nodes)):
            raise row.error(f"this stands above the header. Put # before a title. {_PASS_FORMAT}")
    titles = [header.fields[end] for end in layout.ends if end < len(header.fields)]
    if layout.could_be_edge and any(title in nodes for title in titles):
        raise header.error(
            "this could be a header or an edge, as a node has the same name. Put a line "
            f"'source target' above an edge. For a header: {PASS_COLUMNS}"
        )


def _refuse_titles_taken_for_an_edge(first: Line, edges: Edges, is_bare: bool) -> None:
    """The first row may be a header in unknown words, or the counts of Gset without weights."""
    rest = len(edges) - 1
    if is_bare and first.all_words and rest:
        if min(min(edges.sources[1:]), min(edges.targets[1:])) > 1:  # places 0 and 1 are its own
            raise first.error(
                "this could be a header or an edge, as no other row has these labels. Pass "
                "its titles as --columns, or 1,2 for an edge (columns= of read_instance)."
            )
    numbers = [label for label in edges.labels if isinstance(label, int)]
    if len(first.fields) == 2 and numbers:
        nodes, count = numbers[edges.sources[0]], numbers[edges.targets[0]]
        others = (numbers[place] for ends in (edges.sources, edges.targets) for place in ends[1:])
        # Edges may be listed both ways, and a file may be cut short.
        fits = rest in (count, 2 * count) or (rest > 0 and count > nodes)
        if fits and max(others, default=0) <= nodes:
            raise first.error(
                "this could be an edge, or Gset's numbers of nodes and edges. Pass --format gset, "
                "or --columns 1,2 for an edge (format= or columns= of read_instance)."
            )
