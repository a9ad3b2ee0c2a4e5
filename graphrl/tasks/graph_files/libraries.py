"""The formats that SciPy and NetworkX read, with checks for what they would silently drop."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import scipy.io
import scipy.sparse

from graphrl.errors import InputError
from graphrl.tasks.graph_files.edges import Edges, weight_among
from graphrl.tasks.text import MAX_COUNT, split_words

_COMMENTS = r"\s*+(?:[#%].*+\s*+)*+"
_BANNER = re.compile(r"(?im)^\s*%+ ?MatrixMarket\s+(.*)")
# What the libraries raise for a damaged file.
_FAULTS = (
    ElementTree.ParseError,
    nx.NetworkXError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


@contextmanager
def _parsing(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise InputError(f"{path} is not valid {name}: {error}") from None


def is_matrix_market(text: str) -> bool:
    return bool(_BANNER.search(text, 0, 1000))


def read_matrix_market(path: Path, text: str, weighted: bool) -> nx.Graph:
    """An adjacency matrix. Nodes count from 1, and each entry that is not 0 is an edge."""
    banner = _BANNER.findall(text, 0, 1000)[0].lower().split()
    if len(banner) < 4:
        raise InputError(f"{path}: expected '%%MatrixMarket matrix FORMAT FIELD SYMMETRY' on top.")
    layout, field, symmetry = banner[1:4]
    if field == "complex":
        raise InputError(f"{path} holds complex numbers, which are not weights.")
    lines = split_words(path, text)
    size = next(lines, None)
    if size is None:
        raise InputError(f"{path} has no data.")
    sparse = layout == "coordinate"
    size.expect("the matrix's size", 3 if sparse else 2)
    nodes = size.integer(0, "the number of rows", high=MAX_COUNT if sparse else len(text))
    if size.integer(1, "the number of columns") != nodes:
        raise size.error("the matrix is not square, so it is no adjacency matrix.")
    # SciPy ignores the rest of a line, so it would read 0,5 as 0, and an integer 1.5 as 1.
    field = "real" if field == "integer" else field
    width = (2 if sparse else 0) + (0 if field == "pattern" else 1)
    clean = io.StringIO()
    clean.write(f"%%MatrixMarket matrix {layout} {field} {symmetry}\n{' '.join(size.fields)}\n")
    count = 0
    for line in lines:
        line.expect(f"{width} numbers", width)
        ends = [line.integer(column, "a node", 1, nodes) for column in (0, 1) if sparse]
        values = [line.real(column, "a value") for column in range(len(ends), width)]
        print(*ends, *values, file=clean)
        count += 1
    if sparse:
        claimed = size.integer(2, "the number of entries", high=10**9)
    else:
        triangle = nodes * (nodes - 1 if symmetry == "skew-symmetric" else nodes + 1) // 2
        claimed = nodes**2 if symmetry == "general" else triangle
    if count != claimed:
        raise size.error(f"the header says {claimed} entries, but the file has {count}.")
    with _parsing(path, "Matrix Market"):
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(clean.getvalue().encode())))
    clean.close()
    edges = Edges(path, weighted)
    edges.labels = range(1, nodes + 1)
    for row, column, value in zip(matrix.row, matrix.col, matrix.data, strict=True):
        if value != 0:
            edges.add(row, column, value)
    return edges.graph()


def read_graphml(path: Path, content: bytes, weighted: bool) -> nx.Graph:
    with _parsing(path, "GraphML"):
        listed = len(ElementTree.fromstring(content).findall(".//{*}edge"))
        graph = nx.read_graphml(io.BytesIO(content))
    if graph.number_of_edges() != listed:
        raise InputError(
            f"{path} lists {listed} edges, but its first graph has {graph.number_of_edges()}. "
            "A file holds one graph, with no other inside it and no edge id used twice."
        )
    return _undirected(path, graph, weighted)


def is_gml(text: str) -> bool:
    return bool(re.match(_COMMENTS + r"(?:(?:Creator|Version)\b.*\s*)*+graph\s*\[\s", text))


def read_gml(path: Path, text: str, weighted: bool) -> nx.Graph:
    """Nodes go by their labels where each has its own, and else by their ids."""
    with _parsing(path, "GML"):
        graph = nx.parse_gml(text, label="id")
        labels = nx.get_node_attributes(graph, "label")
        if len(set(labels.values())) == len(graph):
            graph = nx.relabel_nodes(graph, labels)
    return _undirected(path, graph, weighted)


def _undirected(path: Path, graph: nx.Graph, weighted: bool) -> nx.Graph:
    if not weighted:
        return nx.Graph(graph)
    edges = Edges(path, weighted)
    edges.labels = list(graph)
    place = {label: number for number, label in enumerate(graph)}
    for u, v, own in graph.edges(data=True):
        given = graph.graph.get("edge_default", {}) | own
        edges.add(place[u], place[v], weight_among(given, f"{path}, edge {u} {v}"))
    return edges.graph()
