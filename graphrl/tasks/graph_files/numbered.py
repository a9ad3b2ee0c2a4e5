"""DIMACS and Gset: a line with the counts, then edges between numbered nodes."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from itertools import chain, dropwhile
from pathlib import Path

import networkx as nx
import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.graph_files.edges import Edges
from graphrl.tasks.graph_files.headers import names_ends
from graphrl.tasks.text import Line, split_words

_GAP = r'[ \t,;"]+'
_PROBLEM_LINE = re.compile(rf"(?im)^[ \t,;\"]*p{_GAP}[a-z]+{_GAP}\d\S*{_GAP}\S")
_ONLY_DIMACS_LINES = re.compile(rf"(?:\s*+c\b.*+)*+(?:\s*+e{_GAP}\d+{_GAP}\d+)++\s*")
_PACE = ("p td", "p tw", "p ds")  # the PACE challenges leave out the e before an edge
_IF_EDGE = "If this line is an edge, put a line 'source target' above it."


def is_dimacs(text: str) -> bool:
    start = text[:1_000_000]
    short_problem_line = re.search(rf"(?im)^p{_GAP}edge\b", start)
    return bool(
        _PROBLEM_LINE.search(start) or short_problem_line or _ONLY_DIMACS_LINES.fullmatch(text)
    )


def read_dimacs(path: Path, text: str, weighted: bool) -> nx.Graph:
    lines = (line for line in split_words(path, text) if line.fields[0].lower() != "c")
    header = next(lines, None)
    if header is None or header.fields[0].lower() == "e":
        raise InputError(f"{path} looks like DIMACS, but has no 'p edge NODES EDGES' line on top.")
    problem = " ".join(header.fields[:2]).lower()
    if problem not in ("p edge", "p edges", "p col", *_PACE):
        raise header.unlike("'p edge NODES EDGES'", "A DIMACS comment starts with c.")
    header.expect("'p edge NODES EDGES'", 4)
    del header.fields[:2]
    if problem in _PACE:
        return _graph(header, lines, "U V", weighted)
    return _graph(header, map(_without_tag, lines), "e U V", weighted)


def _without_tag(line: Line) -> Line:
    if line.fields.pop(0).lower() != "e":
        raise line.unlike("'e U V'")
    return line


def is_gset(path: Path, text: str, weighted: bool) -> bool:
    """Whether the first numbers are ``NODES EDGES``, and not the first edge of a table."""
    lines, has_header = split_words(path, text), False
    for first in lines:
        if not first.titles:
            break
        has_header |= names_ends(first.fields)
    else:
        return False
    if len(first.fields) != 2 or not _are_counts(first):
        return False
    nodes, claimed = (int(float(field)) for field in first.fields)
    if nodes == 0:
        return False
    rows = dropwhile(lambda line: line.titles, lines)
    second = next(rows, None)
    if second is None:
        return weighted and not has_header and claimed == 0
    if len(second.fields) > 2 and second.numeric:  # a weight, below a line without one
        if has_header:
            return claimed == 1 + sum(1 for _ in rows)
        return weighted or max(second.real(0, "a node"), second.real(1, "a node")) <= nodes
    return not has_header and _is_gset_without_weights(first, chain([second], rows), weighted)


def _is_gset_without_weights(first: Line, rows: Iterable[Line], weighted: bool) -> bool:
    nodes, claimed = (int(float(field)) for field in first.fields)
    ends = array("q")
    for line in rows:
        if len(line.fields) != 2 or not _are_counts(line) or max(map(float, line.fields)) > nodes:
            return False
        ends.extend(int(float(field)) for field in line.fields)
    if weighted:
        return True  # Gset is max cut's own format, so wrong counts mean a damaged file
    edges = np.unique(np.sort(np.reshape(ends, (-1, 2))), axis=0)
    if claimed not in (len(ends) // 2, len(edges)):
        return False
    is_listed = (edges == sorted([nodes, claimed])).all(1).any()
    if is_listed and len(np.unique(edges)) == nodes:
        return False  # both readings give the same graph
    raise first.error(
        "this could be an edge, or the numbers of nodes and edges. If it is the numbers, put "
        f"# before it. {_IF_EDGE}"
    )


def _are_counts(line: Line) -> bool:
    return all(re.fullmatch(r"\d{1,18}(\.0+)?", field) for field in line.fields)


def read_gset(path: Path, text: str, weighted: bool) -> nx.Graph:
    lines = dropwhile(lambda line: line.titles, split_words(path, text))
    header = next(lines)
    rows = dropwhile(lambda line: line.titles, lines)
    return _graph(header, rows, "U V", weighted, advice=f" {_IF_EDGE}")


def _graph(
    header: Line, rows: Iterable[Line], form: str, weighted: bool, advice: str = ""
) -> nx.Graph:
    """Nodes count from 1, unless a node 0 appears."""
    nodes = header.integer(0, "the number of nodes")
    claimed = header.integer(1, "the number of edges", high=10**9)
    edges, widths = Edges(header.path, weighted), [2, 3]
    for line in rows:
        line.expect(f"'{form}'" if widths == [2] else f"'{form} WEIGHT'", *widths)
        if weighted:
            widths = [len(line.fields)]  # a missing weight is not a weight of 1
        u, v = line.integer(0, "a node", 0, nodes), line.integer(1, "a node", 0, nodes)
        weight = line.real(2, "a weight") if weighted and len(line.fields) == 3 else 1.0
        edges.add(u, v, weight, line.number)
    from_zero = 0 in edges.sources or 0 in edges.targets
    if from_zero and (nodes in edges.sources or nodes in edges.targets):
        raise header.error(f"the header says {nodes} nodes, but both 0 and {nodes} appear.{advice}")
    edges.labels = range(nodes + 1)
    graph = edges.graph()
    graph.remove_node(nodes if from_zero else 0)
    # Where edges are listed both ways, a header may count the lines or the edges.
    if claimed not in (len(edges), graph.number_of_edges()):
        raise header.error(
            f"the header says {claimed} edges, but the file has {len(edges)}.{advice}"
        )
    return graph
