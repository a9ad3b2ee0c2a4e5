"""Edge lists and CSV files: a row for each edge, with the user's labels.

The caller or the header names the ends, or else the table has only two or three columns. A table
that could mean two graphs is refused.
"""

from __future__ import annotations

import ast
import csv
import re
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, pairwise, takewhile
from pathlib import Path
from statistics import mode

from graphrl.errors import InputError
from graphrl.tasks.graphs import Edges
from graphrl.tasks.lines import COMMENT_MARKS, Line, as_number, numbered_lines, without_comment
from graphrl.text import read_text

Columns = Sequence[str | int]
"""The two end columns and perhaps the weight column: titles, or numbers from 1."""

_PASS_COLUMNS = "Name the columns with --columns FROM,TO[,WEIGHT] (columns= of read_instance)."
_PASS_FORMAT = "For an adjacency list or another format, pass --format (format= of read_instance)."
_TOP = 200  # the lines that show the separator and the header

_END_WORDS = [
    "source,target",
    "src,dst",
    "from,to",
    "src,dest",
    "source,destination",
    "origin,destination",
]
_AFFIXES = ("", "id", "node", "nodeid", "vertex", "name")  # as in from_id and to_id
_WORD_PAIRS = [
    *([word + affix for word in pair.split(",")] for affix in _AFFIXES for pair in _END_WORDS),
    *([affix + word for word in pair.split(",")] for affix in _AFFIXES for pair in _END_WORDS),
]
# The later ones could also be the labels of two nodes.
_PAIRS = [*_WORD_PAIRS, ["u", "v"], ["node1", "node2"], ["id1", "id2"], ["vertex1", "vertex2"]]
_WEIGHT_TITLES = ("weight", "weights", "w", "edgeweight")
_INDEX_TITLES = ("", "id", "edge", "edgeid", "index", "row", "unnamed0")

# Below the line that declares them, some of these formats look like tables.
_DECLARATIONS = {
    "konect": r"\A\s*% *(bip|a?sym)[ \t]+(un|pos|multi\w*)?(weighted|signed|positive|dynamic)\b"
    r"|\A\s*% *bip\b",
    "mtx": r"%+ ?MatrixMarket",
    "dimacs": r"^p\s+(edges?|col|clq|sp|td|tw|ds)\s+\d+\s+\d+",
    "gml": r"^\s*graph\s*\[",
    "graphml": r"<graphml[\s>]",
}
_DIRECTED = re.compile(r"^[#%] *directed\b", re.IGNORECASE | re.MULTILINE)  # as SNAP says it
_ATTRIBUTES = re.compile(r"\s(\{['}].*)")  # NetworkX ends an edge with a dict
_SPACED_WITH_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+\s+-?\d+,\d+")
_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")
_DIGITS = re.compile(r"[-+]?\d([\d.:/-]*\d)?")  # a number, a date or an address
_LIST = re.compile(r"\[?\d+([ ,;|]+\d+)+\]?|\[\d*\]")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
_TOTALS = {"total", "total:", "sum"}
_NO_NODES = {"na", "n/a", "nan", "null", "none", "inf", "-", *_TOTALS}


def declared_format(text: str) -> str | None:
    for name, declaration in _DECLARATIONS.items():
        if re.search(declaration, text[:10_000], re.IGNORECASE | re.MULTILINE):
            return name
    return None


def read_table(
    path: Path, columns: Columns | None, weighted: bool, two_sides: bool
) -> tuple[Edges, list[Hashable], bool]:
    """The edges, the labels, and whether it is directed.

    The text is freed before the caller makes a graph of them. With ``two_sides``, the same label
    in the two columns means two nodes.
    """
    text = read_text(path)
    if name := declared_format(text):
        raise InputError(
            f"{path} is {name}. Pass --format {name} (format= of read_instance), and no columns."
        )
    separator = _separator(text)
    if not (top := list(islice(_rows(path, text, separator), _TOP))):
        raise InputError(f"{path} has no data.")
    header, places = _find_columns(top, _comment_above(top[0], text, separator), columns, weighted)
    start, end = places[:2]
    is_bare = header is None and columns is None
    least, most = max(start, end) + 1, max(len(header.fields), max(places) + 1) if header else 2**31

    # Gephi has a column that says of each edge whether it is directed.
    types = [
        place for place, title in enumerate(_titles(header) if header else []) if title == "type"
    ]
    is_typed = bool(types) and any(_is_arc(row, types[0]) for row in _rows(path, text, separator))

    edges, nodes = Edges(str(path), weighted), dict[str, int]()
    for row in _rows(path, text, separator, header):
        cells = row.fields
        if is_bare and (len(cells) != len(places) or (cells[2:] and as_number(cells[2]) is None)):
            raise row.unlike(
                "two nodes in each row, or two nodes and a number in each",
                "Quote a label that holds the separator, and put # before a note. "
                f"{_PASS_COLUMNS} {_PASS_FORMAT}",
            )
        if len(cells) < least:
            raise row.unlike(f"{least} columns or more", "Put # before a line that is no edge.")
        if len(cells) > most:
            advice = f"Quote a cell that holds the separator. {_PASS_COLUMNS}"
            raise row.unlike(f"at most {most} columns, as in the header", advice)
        if not cells[start] or not cells[end]:
            raise row.error("a node is missing.")
        source = nodes.setdefault(cells[start], len(nodes))
        target = nodes.setdefault(cells[end], len(nodes))
        weight = _weight(row, places) if weighted else 1.0
        if two_sides:  # the labels of the sides alternate
            source, target = 2 * source, 2 * target + 1
        edges.add(source, target, weight, row.number)
        if is_typed and source != target and not _is_arc(row, types[0]):
            edges.add(target, source, weight, row.number)
    if not nodes:
        raise InputError(f"{path} has no data below its header. {_PASS_FORMAT}")
    if 0 not in (start, end) and row.fields[0].lower() in _TOTALS:
        raise row.error("this last row is a total. Put # before it.")

    body = _rows(path, text, separator, header)
    for label, fault in _faulty_labels(list(nodes), is_bare):
        row = next(row for row in body if label in (row.fields[start], row.fields[end]))
        raise row.error(f"{label!r:.40} {fault}")
    # Ints only if every label is one as written, so that '007' and '7' stay two nodes.
    numbers = [int(n.partition(".")[0]) for n in nodes] if all(map(_WHOLE.fullmatch, nodes)) else []
    if header is not None:
        _refuse_edges_taken_for_titles(top, header, places[:2], nodes, columns)
    directed = is_typed or bool(_DIRECTED.search(text[:10_000]))
    if two_sides:
        return edges, [f"{side}{label}" for label in numbers or nodes for side in "LR"], directed
    if columns is None and not (header and _named_ends(header, _PAIRS)):
        _refuse_titles_taken_for_an_edge(next(body), edges, numbers, is_bare)
    if is_bare and len(places) == 3 and len(edges.sources) == len(nodes):
        _refuse_neighbours_taken_for_weights(list(_rows(path, text, separator)))
    return edges, list(numbers or nodes), directed


def _is_arc(row: Line, column: int) -> bool:
    return column < len(row.fields) and row.fields[column].lower() == "directed"


def _refuse_neighbours_taken_for_weights(rows: list[Line]) -> None:
    """The adjacency list of a ring has three numbers in each row too."""
    arcs = {(row.fields[0], other) for row in rows for other in row.fields[1:]}
    if len(arcs) == 2 * len(rows) and all(u != v and (v, u) in arcs for u, v in arcs):
        raise rows[0].error(
            "this could be an edge and its weight, or a node and its neighbours. Pass --columns "
            "1,2,3 or --format adjlist (columns= or format= of read_instance)."
        )


def _separator(text: str) -> str:
    """The mark that most lines hold, since a label may hold another. Without one it is a space."""
    lines = (line.strip("\t,; ") for _, line in numbered_lines(text))
    top = islice((line for line in lines if not line.startswith(COMMENT_MARKS)), _TOP)
    bare = [re.sub(r'"[^"]*"|\s#\s.*', "x", _ATTRIBUTES.sub("", line)) for line in top]
    bare = ["" if _SPACED_WITH_DECIMAL_COMMA.fullmatch(line) else line for line in bare]
    mark = max("\t;,|", key=lambda mark: sum(mark in line for line in bare))
    later = bare[(len(bare) - 1) // 2 :]  # these are below any title
    return mark if later and 2 * sum(mark in line for line in later) >= len(later) else " "


def _rows(path: Path, text: str, separator: str, header: Line | None = None) -> Iterator[Line]:
    """The rows below the header, without its repeats in joined files."""
    after, titles = (header.number, header.fields) if header else (0, [])
    for number, line in numbered_lines(text):
        if line.lstrip().startswith(COMMENT_MARKS) and _is_comment(line.lstrip(), separator):
            continue
        row = _split(path, number, line, separator)
        if number > after and row.fields and row.fields != titles:
            yield row


def _is_comment(line: str, separator: str) -> bool:
    """Whether a line that starts with a mark is a comment. In a CSV file, "#ai,Hall" is an edge."""
    rest = line.lstrip("#%/")
    if separator == " " or separator not in rest or rest[0].isspace():
        return True
    return all(as_number(cell) is not None for cell in rest.split(separator))


def _split(path: Path, number: int, line: str, separator: str) -> Line:
    text = _ATTRIBUTES.sub("", line) if "{" in line else line
    if separator == " " and '"' not in text:
        return Line(path, number, line, without_comment(text).rstrip(",;").split())
    row = Line(path, number, line, text.split(separator))
    if '"' in text:
        try:
            (row.fields,) = csv.reader(
                [text], delimiter=separator, skipinitialspace=True, strict=True
            )
        except csv.Error as error:
            raise row.error(f"{error}. Check the quotes: a cell must end on its line.") from None
    row.fields = [cell.strip() for cell in row.fields]
    while row.fields and not row.fields[-1]:  # spreadsheets pad short rows
        row.fields.pop()
    return row


def _comment_above(first: Line, text: str, separator: str) -> list[Line]:
    """The last comment before the first row, if it is as wide: NumPy's and SNAP's header."""
    above = list(takewhile(lambda line: line[0] < first.number, numbered_lines(text)))[-1:]
    bare = [(number, re.sub('["#]', "", line.lstrip("#%/ "))) for number, line in above]
    comments = [_split(first.path, number, line, separator) for number, line in bare]
    return [comment for comment in comments if len(comment.fields) == len(first.fields)]


def _find_columns(
    top: list[Line], comment: list[Line], columns: Columns | None, weighted: bool
) -> tuple[Line | None, list[int]]:
    """The header, and the places from 0 of the two ends and of any weight."""
    if columns is not None:
        header, places = _chosen_columns(top, comment, columns)
    elif (header := _find_header(top, comment)) is None:
        places = [0, 1, 2] if len(top[0].fields) > 2 else [0, 1]
    else:
        titled = [
            n for n, title in enumerate(_titles(header)) if title not in ("", *_WEIGHT_TITLES)
        ]
        if len(places := _named_ends(header, _PAIRS) or titled) != 2:
            raise header.error(f"which two of {header.fields!r:.80} are the ends? {_PASS_COLUMNS}")
    if header is None or len(places) == 3:
        return header, places
    others = [(n, title) for n, title in enumerate(_titles(header)) if n not in places]
    if weights := [n for name in _WEIGHT_TITLES for n, title in others if title == name]:
        return header, [*places, weights[0]]
    for place, title in others if weighted and columns is None else ():
        below = [
            row.fields[place] for row in top if row.number > header.number and row.fields[place:]
        ]
        if title not in _INDEX_TITLES and any(
            as_number(c.replace(",", "")) is not None for c in below
        ):
            raise header.error(f"is {header.fields[place]!r:.40} the weight? {_PASS_COLUMNS}")
    return header, places


def _chosen_columns(
    top: list[Line], comment: list[Line], columns: Columns
) -> tuple[Line | None, list[int]]:
    if isinstance(columns, str) or len(columns) not in (2, 3) or len({*columns}) < len(columns):
        raise InputError(f"columns must be two or three different columns, got {columns!r}.")
    if all(isinstance(column, int) and column > 0 for column in columns):
        return _find_header(top, comment), [int(column) - 1 for column in columns]
    if not all(isinstance(column, str) for column in columns):
        raise InputError(f"columns must be all titles, or all numbers from 1, got {columns!r}.")
    wanted = [str(name).strip().casefold() for name in columns]
    for row in comment + top:
        titles = [title.casefold() for title in row.fields]
        if {*wanted} <= {*titles}:
            if any(titles.count(name) > 1 for name in wanted):
                raise row.error("two columns have the same title. Choose by number.")
            return row, [titles.index(name) for name in wanted]
    raise max(top, key=lambda row: len(row.fields)).unlike(f"a header with the titles {[*columns]}")


def _find_header(top: list[Line], comment: list[Line]) -> Line | None:
    """The first row that names the ends, or else a first row of words above numbers."""
    for row, following in [*pairwise(top), *zip(comment, top, strict=False)]:
        ends = _named_ends(row, _PAIRS)
        if ends and len(following.fields) > ends[1]:  # and so no title such as "from A to B"
            return row
    width = mode(len(row.fields) for row in reversed(top))
    first = next(row for row in top if len(row.fields) == width)
    if not (below := top[top.index(first) + 1 :]):
        return first if _named_ends(first, _WORD_PAIRS) else None  # an empty table
    columns = zip(*(row.fields for row in below), strict=False)
    numeric = [None not in map(as_number, column) for column in islice(columns, width)]
    # pandas gives its index no title, and numbers the other columns.
    is_header = any(numeric) if first.all_words else first.fields[0] == "" and numeric[0]
    return first if is_header else None


def _titles(header: Line) -> list[str]:
    """Without letter case, spaces and punctuation."""
    return [re.sub(r"[\W_]", "", title.lower()) for title in header.fields]


def _named_ends(header: Line, pairs: list[list[str]]) -> list[int]:
    titles = _titles(header)
    pair = next((pair for pair in pairs if pair[0] in titles and pair[1] in titles), [])
    return sorted(map(titles.index, pair))


def _weight(row: Line, places: list[int]) -> float:
    if len(places) == 3:
        if places[2] >= len(row.fields):
            raise row.error("the weight is missing.")
        return row.real(places[2], "a weight")
    if (found := _ATTRIBUTES.search(row.text)) is None:
        return 1.0
    try:
        attributes = dict(ast.literal_eval(found[1]))
    except (SyntaxError, ValueError, TypeError):
        raise row.unlike("a dict of plain values after the nodes") from None
    return weight_among(attributes, f"{row.path}, line {row.number}")


def weight_among(attributes: Mapping[str, object], where: str) -> float:
    """An edge's ``weight``. Without one it is 1, unless another number could be meant."""
    values = {str(name).lower(): as_number(str(value)) for name, value in attributes.items()}
    if (weight := values.get("weight", 1.0)) is None:
        raise InputError(f"{where}: the weight must be a finite number.")
    numbers = {name for name in values if values[name] is not None} - {"id", "key", "label"}
    if numbers and "weight" not in numbers:
        raise InputError(
            f"{where}: there is {min(numbers)!r}, but no 'weight'. Rename that attribute if it is "
            "the weight, or add a weight of 1."
        )
    return weight


def _faulty_labels(cells: list[str], is_bare: bool) -> Iterator[tuple[str, str]]:
    """The labels that show a row to be no edge, and what is wrong with each."""
    words = [cell for cell in cells if not _WHOLE.fullmatch(cell)]
    if 0 < len(words) < len(cells) and all(w.lower() in _NO_NODES or "#" in w for w in words):
        yield words[0], "stands among numbers, so it is a gap, a total or a note."
    spellings = {cell: cell for cell in cells if cell.isascii()} if words else {}
    for word in words:
        if _ROUNDED.fullmatch(word):
            yield word, "is an id that a spreadsheet has rounded. Export the ids as text."
        if is_bare and not any(map(str.isalpha, word)) and not _DIGITS.fullmatch(word):
            yield word, f"is neither a number nor a name. {_PASS_COLUMNS} {_PASS_FORMAT}"
        if not is_bare and len(words) < len(cells) and _LIST.fullmatch(word):
            yield word, "looks like a list of neighbours. Give each edge a row of its own."
        if is_bare and word.endswith(":"):
            yield word, f"ends as the first label of an adjacency list does. {_PASS_FORMAT}"
        # An accent may be a part of its letter, or follow it.
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", word), word)) != word:
            yield word, f"and {other!r:.40} could be one node or two. Spell them alike."


def _refuse_edges_taken_for_titles(
    top: list[Line], header: Line, ends: list[int], nodes: dict[str, int], columns: Columns | None
) -> None:
    """The header and the title above it are skipped, so neither may look like an edge."""
    for row in takewhile(lambda row: row.number < header.number, top):
        as_wide = len(row.fields) == len(header.fields)
        if row.fields[max(ends) :] and (
            row.all_numbers or (as_wide and row.fields[ends[0]] in nodes)
        ):
            raise row.error(f"this stands above the header. Put # before a title. {_PASS_FORMAT}")
    is_sure = _named_ends(header, _WORD_PAIRS) or (columns and isinstance(columns[0], str))
    titles = [title for place, title in enumerate(header.fields) if place in ends]
    if not is_sure and header.all_words and any(title in nodes for title in titles):
        raise header.error(
            "this could be a header or an edge, as a node has the same name. Put a line "
            f"'source target' above an edge. For a header: {_PASS_COLUMNS}"
        )


def _refuse_titles_taken_for_an_edge(
    first: Line, edges: Edges, numbers: list[int], is_bare: bool
) -> None:
    """The first row may be a header in unknown words, or the counts of Gset without weights."""
    rest, later_ends = len(edges.sources) - 1, {*edges.sources[1:], *edges.targets[1:]}
    if is_bare and first.all_words and rest and not later_ends & {0, 1}:
        raise first.error(
            "this could be a header or an edge, as no other row has these labels. Pass "
            "its titles as --columns, or 1,2 for an edge (columns= of read_instance)."
        )
    if len(first.fields) == 2 and numbers:
        nodes, count = numbers[edges.sources[0]], numbers[edges.targets[0]]
        # Edges may be listed both ways, and a file may be cut short.
        fits = rest in (count, 2 * count) or (rest > 0 and count > nodes)
        if fits and all(numbers[place] <= nodes for place in later_ends):
            raise first.error(
                "this could be an edge, or Gset's numbers of nodes and edges. Pass --format gset, "
                "or --columns 1,2 for an edge (format= or columns= of read_instance)."
            )
