"""Random graphs, and graph files."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from graphrl.tasks import text
from graphrl.tasks.text import Line

_COLUMN_NAMES = [
    {"source", "target"}, {"src", "dst"}, {"from", "to"}, {"start", "end"}, {"node1", "node2"},
    {"node_1", "node_2"}, {"id1", "id2"}, {"id_1", "id_2"}, {"fromnodeid", "tonodeid"},
]  # fmt: skip


def generate(rng: np.random.Generator, nodes: int, family: str = "both") -> np.ndarray:
    """The ``[2, E]`` edges of a Barabasi-Albert or Erdos-Renyi graph of mean degree 2 to 12."""
    if family == "ba" or (family == "both" and rng.random() < 0.5):
        links = min(int(rng.integers(2, 7)), nodes - 1)
        graph = nx.barabasi_albert_graph(nodes, links, seed=int(rng.integers(2**31)))
    else:
        edges = round(rng.uniform(1, 6) * nodes)
        graph = nx.gnm_random_graph(nodes, edges, seed=int(rng.integers(2**31)))
    return np.array(graph.edges).T


def read(path: Path) -> nx.Graph:
    """A DIMACS, GraphML or edge list file, told apart by content."""
    content = text.read_bytes(path)
    if content.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"<"):
        return _graphml(path, content)
    lines = text.split_lines(path, text.decode(path, content))
    words = text.split_words(lines)
    starts = [[field.lower() for field in line.fields[:2]] for line in words]
    if ["p", "edge"] in starts or ["p", "col"] in starts or ["p", "edges"] in starts:
        return _dimacs([line for line in words if line.fields[0].lower() != "c"])
    if all(start[0] in ("c", "e", "p") for start in starts) and words[-1].fields[0] == "e":
        if len(words[-1].fields) == 3:
            raise ValueError(f"{path} looks like DIMACS, but has no 'p edge NODES EDGES' line.")
    return _edge_list(lines)


def _graphml(path: Path, content: bytes) -> nx.Graph:
    try:
        return nx.Graph(nx.read_graphml(io.BytesIO(content)))
    except (ParseError, nx.NetworkXError, LookupError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is not valid GraphML: {error}") from None


def _dimacs(lines: list[Line]) -> nx.Graph:
    header, *body = lines
    if header.fields[0].lower() != "p":
        raise header.error("expected 'p edge NODES EDGES' before any other line.")
    header.expect("'p edge NODES EDGES'", 4)
    nodes = header.integer(2, "the number of nodes")
    claimed = header.integer(3, "the number of edges", high=10**9)
    edges = []
    for line in body:
        if line.fields[0].lower() != "e":
            raise line.error(f"expected 'e U V', got {' '.join(line.fields)!r:.80}.")
        line.expect("'e U V'", 3, 4)
        edges.append((line.integer(1, "a node", 0, nodes), line.integer(2, "a node", 0, nodes)))
    return text.numbered_graph(header, nodes, claimed, edges)


def _edge_list(lines: list[Line]) -> nx.Graph:
    lines = _ends_first(lines)
    first, *rest = lines
    ends = [field for line in rest for field in line.fields[:2]]
    titles = {field.lower() for field in first.fields[:2]}
    words_over_numbers = ends and all(
        (text.as_number(field) is None) == (place < len(titles))
        for place, field in enumerate([*titles, *ends])
    )
    if titles in _COLUMN_NAMES or words_over_numbers:
        lines, named = rest, len(first.fields)
    else:
        named = 0
        _refuse_counts(first, rest)
    if not lines:
        raise first.error("the file has a header, but no data.")
    _refuse_mixed_separators(lines)
    labels = _labels({field for line in lines for field in line.fields[:2]})
    graph = nx.Graph()
    for line in lines:
        extra = line.fields[max(named, 2) :]
        if extra and (len(extra) > 1 or text.as_number(extra[0]) is None):
            raise line.error(
                f"expected two nodes and at most a weight, got {line.fields!r:.80}. "
                "Quote a label with spaces, and start a comment with #."
            )
        if "" in line.fields[:2]:
            raise line.error("a node is missing.")
        nx.add_path(graph, [labels[field] for field in line.fields[:2]])
    return graph


def _ends_first(lines: list[Line]) -> list[Line]:
    """Where the header names the two ends, keep only their columns."""
    titles = [field.lower() for field in lines[0].fields]
    names = next((pair for pair in _COLUMN_NAMES if pair <= set(titles)), None)
    if names is None or names == set(titles[:2]):
        return lines
    columns = sorted(map(titles.index, names))
    for line in lines:
        line.expect(f"{len(titles)} columns", *range(columns[1] + 1, len(titles) + 1))
    return [replace(line, fields=[line.fields[column] for column in columns]) for line in lines]


def _refuse_mixed_separators(lines: list[Line]) -> None:
    """In a CSV file, 'New York' alone on a line could be one node or an edge."""
    edges = [line for line in lines if len(line.fields) > 1]
    kinds = [line.delimiter.strip() for line in edges]
    for line, kind in zip(edges, kinds, strict=True):
        if kind != kinds[0] and not line.numeric:
            raise line.error(
                f"this line is split at {line.delimiter!r}, but line {edges[0].number} at "
                f"{edges[0].delimiter!r}. Use one separator, and quote labels that hold another."
            )


def _refuse_counts(first: Line, rest: list[Line]) -> None:
    """Refuse a first line that is plainly 'NODES EDGES': as an edge it would add a false node."""
    used = {field for line in rest for field in line.fields[:2]}
    if rest and len(first.fields) == 2 and first.numeric and first.fields[1] == str(len(rest)):
        if first.fields[0] == str(len(used)) and not used.issuperset(first.fields):
            raise first.error(
                "this could be an edge, or the numbers of nodes and edges. Put # before it if "
                "it is the numbers, or a 'source target' line above it if it is an edge."
            )


def _labels(fields: set[str]) -> dict[str, Any]:
    """Ints if every label is one as written, so that '007' and '7' stay two nodes."""
    whole = {field: field.removesuffix(".0") for field in fields}
    plain = all(d.isascii() and d.isdigit() and len(d) < 19 for d in whole.values())
    if plain and all(str(int(digits)) == digits for digits in whole.values()):
        return {field: int(digits) for field, digits in whole.items()}
    return {field: field for field in fields}
