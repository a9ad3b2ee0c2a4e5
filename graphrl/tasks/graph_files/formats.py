"""The published formats of graph files.

SciPy and NetworkX read those that they know, and checks catch what they would silently drop.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import scipy.io
import scipy.sparse

from graphrl.errors import InputError
from graphrl.tasks.graph_files.edges import Edges, weight_among
from graphrl.tasks.lines import MAX_COUNT, Line, split_words
from graphrl.text import read_bytes, read_text

_PACE = ("p td", "p tw", "p ds")  # the PACE challenges leave out the e before an edge
_BANNER = re.compile(r"(?i)%+ ?MatrixMarket\s+matrix\s+(\S+)\s+(\S+)\s+(\S+)")
# What the libraries raise for a damaged file.
_DAMAGE_ERRORS = (
    ElementTree.ParseError,
    nx.NetworkXError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def read_dimacs(path: Path, weighted: bool) -> nx.Graph:
    lines = (line for line in split_words(path, read_text(path)) if line.fields[0].lower() != "c")
    header = next(lines, None)
    if header is None or header.fields[0].lower() == "e":
        raise InputError(f"{path} has no 'p edge NODES EDGES' line on top, as DIMACS has.")
    problem = " ".join(header.fields[:2]).lower()
    if problem not in ("p edge", "p edges", "p col", *_PACE):
        raise header.unlike("'p edge NODES EDGES'", "A DIMACS comment starts with c.")
    header.expect("'p edge NODES EDGES'", 4)
    del header.fields[:2]
    if problem in _PACE:
        return _numbered_graph(header, lines, "U V", weighted)
    return _numbered_graph(header, map(_without_tag, lines), "e U V", weighted)


def _without_tag(line: Line) -> Line:
    tag = line.fields.pop(0).lower()
    if tag == "n":
        raise line.error("the weights of nodes are not read. Remove the lines that start with n.")
    if tag != "e":
        raise line.unlike("'e U V'")
    return line


def has_gset_shape(path: Path, text: str) -> bool:
    """Whether two numbers stand above rows of three, which no table of edges allows."""
    rows = [line for line in islice(split_words(path, text), 20) if not line.all_words][:2]
    return [len(row.fields) for row in rows if row.all_numbers] == [2, 3]


def read_gset(path: Path, weighted: bool) -> nx.Graph:
    """Lines of words may stand above the counts and above the edges."""
    lines = dropwhile(lambda line: line.all_words, split_words(path, read_text(path)))
    header = next(lines, None)
    if header is None:
        raise InputError(f"{path} has no 'NODES EDGES' line, as Gset has.")
    header.expect("Gset's 'NODES EDGES'", 2)
    return _numbered_graph(header, dropwhile(lambda line: line.all_words, lines), "U V", weighted)


def _numbered_graph(header: Line, rows: Iterable[Line], form: str, weighted: bool) -> nx.Graph:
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
        raise header.error(f"the header says {nodes} nodes, but both 0 and {nodes} appear.")
    edges.labels = range(nodes + 1)
    graph = edges.graph()
    graph.remove_node(nodes if from_zero else 0)
    # Where edges are listed both ways, a header may count the lines or the edges.
    if claimed not in (len(edges), graph.number_of_edges()):
        raise header.error(f"the header says {claimed} edges, but the file has {len(edges)}.")
    return graph


@contextmanager
def _parsing(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{path} is not valid {name}: {error}") from None


def read_matrix_market(path: Path, weighted: bool) -> nx.Graph:
    """An adjacency matrix. Nodes count from 1, and each entry that is not 0 is an edge."""
    text = read_text(path)
    banner = _BANNER.search(text, 0, 1000)
    if banner is None:
        raise InputError(f"{path}: expected '%%MatrixMarket matrix FORMAT FIELD SYMMETRY' on top.")
    layout, field, symmetry = (word.lower() for word in banner.groups())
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


def read_graphml(path: Path, weighted: bool) -> nx.Graph:
    content = read_bytes(path)  # an XML file names its own encoding
    with _parsing(path, "GraphML"):
        listed = len(ElementTree.fromstring(content).findall(".//{*}edge"))
        graph = nx.read_graphml(io.BytesIO(content))
    if graph.number_of_edges() != listed:
        raise InputError(
            f"{path} lists {listed} edges, but its first graph has {graph.number_of_edges()}. "
            "A file holds one graph, with no other inside it and no edge id used twice."
        )
    return _undirected(path, graph, weighted)


def read_gml(path: Path, weighted: bool) -> nx.Graph:
    """Nodes go by their labels where each has its own, and else by their ids."""
    text = read_text(path)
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
    for u, v, listed in graph.edges(data=True):
        attributes = graph.graph.get("edge_default", {}) | listed
        edges.add(place[u], place[v], weight_among(attributes, f"{path}, edge {u} {v}"))
    return edges.graph()
