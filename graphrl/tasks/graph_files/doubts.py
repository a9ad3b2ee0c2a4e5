"""Signs that a table could be read in another way. Naming its columns settles each of them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from graphrl.tasks.graph_files.edges import Edges
from graphrl.tasks.graph_files.headers import NAME_COLUMNS, Layout, word_pair
from graphrl.tasks.text import Line, as_number

_IF_EDGE = f"Put a line 'source,target' above it if it is an edge. {NAME_COLUMNS}"


def refuse_matrix(rows: list[Line]) -> None:
    """An adjacency matrix, with the nodes' names along its sides or without them."""
    first, *rest = (row.fields for row in rows)
    named = len(rest) > 1 and first[1:] == [cells[0] for cells in rest] and first[0] == ""
    square = len(rows) > 2 and all(len(row.fields) == len(rows) and row.numeric for row in rows)
    if named or (square and all(as_number(row.fields[i]) == 0 for i, row in enumerate(rows))):
        raise rows[0].error(
            "this looks like an adjacency matrix. Save it as Matrix Market or as a table of "
            f"edges. If it is a table already: {NAME_COLUMNS}"
        )


def refuse_other_ends(rows: list[Line]) -> None:
    """Three columns of numbers without a header, of which the first two may not be the ends."""
    if len(rows) < 2 or not all(len(row.fields) == 3 and row.numeric for row in rows):
        return
    first, second, third = ([row.real(column, "a cell") for row in rows] for column in range(3))
    counts_rows = first[0] in (0, 1) and all(b == a + 1 for a, b in pairwise(first))
    is_path = second[:-1] == first[1:]
    like_nodes = _are_whole(third) and len({*third}) > 1 and not {*third}.isdisjoint(second)
    if counts_rows and like_nodes and not is_path:
        raise rows[0].error(f"the first column could hold nodes or row numbers. {NAME_COLUMNS}")
    if _are_whole(first) != _are_whole(second) and {*first}.isdisjoint(second):
        raise rows[0].error(f"one of the first two columns holds fractions. {NAME_COLUMNS}")


def _are_whole(numbers: list[float]) -> bool:
    return all(number.is_integer() for number in numbers)


def refuse_header_of_nodes(header: Line, layout: Layout, labels: dict[str, int]) -> None:
    titles = [header.fields[end] for end in layout.ends if end < len(header.fields)]
    if word_pair(titles) is None and any(title in labels for title in titles):
        raise header.error(
            f"this could be a header or an edge, as nodes have these names. {_IF_EDGE}"
        )


def refuse_first_edge(first: Line, edges: Edges, labels: list[str]) -> None:
    """The first row of a table without a header may be one, or hold counts."""
    if len(edges) == 1:
        return
    if first.fields == [first.fields[0], first.fields[0], str(len(edges) - 1)]:
        raise first.error(
            "this looks like a matrix's size, but no %%MatrixMarket line is above it."
        )
    if not first.titles:
        return
    ends, is_number = _ends(edges), _is_number(labels)
    apart = (np.bincount(ends.ravel())[ends] == 1).all(0)
    codes = len({len(label) for label in labels}) == 1  # such as a and b, or JFK and SFO
    rest_is_joined = apart[1:].mean() < 0.5 and not codes
    over_numbers = is_number[ends[:, 1:]].all(1).any()
    if apart[0] and (rest_is_joined or over_numbers):
        raise first.error(
            f"this could be a header or an edge, as no other line has these labels. {_IF_EDGE}"
        )


def stray_word(edges: Edges, labels: list[str]) -> str | None:
    """A word from a caption or a footer: it is apart from a graph whose nodes are all numbers."""
    ends, is_number = _ends(edges), _is_number(labels)
    wordy = ends[:, ~is_number[ends].all(0)]
    if is_number.all() or wordy.shape[1] >= len(edges) / 2 or (~is_number).sum() > 4:
        return None
    if (np.bincount(ends.ravel())[wordy] > 1).any():
        return None
    return labels[int(is_number.argmin())]


def _ends(edges: Edges) -> np.ndarray:
    return np.array([edges.sources, edges.targets])


def _is_number(labels: list[str]) -> np.ndarray:
    return np.array([as_number(label) is not None for label in labels])
