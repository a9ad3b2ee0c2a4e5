"""Graph files. The suffix names the format, unless the caller does."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx

from graphrl.envs.protocol import Problem
from graphrl.errors import InputError
from graphrl.storage.files import StrPath
from graphrl.tasks.edge_tables import Columns, read_table, weight_among
from graphrl.tasks.graphs import Edges
from graphrl.tasks.lines import MAX_COUNT, Line, split_words
from graphrl.text import read_bytes, read_text

_PACE = ("p td", "p tw", "p ds")  # the PACE challenges leave out the e before an edge
_BANNER = re.compile(
    r"%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern|complex)\s+"
    r"(general|symmetric|skew-symmetric|hermitian)"
)


class GraphProblem(Problem):
    """A problem whose instances are undirected graphs, with edge weights if ``_weighted``."""

    _weighted = False

    def read_instance(
        self, path: StrPath, columns: Columns | None = None, format: str | None = None
    ) -> nx.Graph:
        """The undirected graph in a file. Only max cut reads weights, which are 1 by default.

        Args:
            path: the file, which may be gzipped.
            columns: a table's two end columns and perhaps its weight, by title or by number from 1.
            format: the name of the format, where the suffix does not give it.
        """
        path = Path(path)
        name = _format_of(path, columns) if format is None else format.lower()
        if name == "table":
            edges, labels = read_table(path, columns, self._weighted)
            return edges.graph(labels)
        if name not in _READERS:
            raise InputError(f"The format must be one of {_FORMATS}; got {format!r}.")
        if columns is not None:
            raise InputError(f"{path} is read as {name}, and only a table has columns to choose.")
        return _READERS[name](path, self._weighted)


def _format_of(path: Path, columns: Columns | None) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix[1:] in _READERS:
        return suffix[1:]
    if suffix in (".clq", ".col", ".mis", ".gr"):
        return "dimacs"
    if suffix in (".csv", ".tsv", ".edges", ".edgelist") or columns is not None:
        return "table"
    if suffix in (".txt", ""):  # Gset has two numbers above rows of three, which no table allows
        top = islice(split_words(path, read_text(path)), 20)
        rows = [line for line in top if not line.all_words][:2]
        return "gset" if [len(row.fields) for row in rows if row.all_numbers] == [2, 3] else "table"
    raise InputError(
        f"{path}: the suffix {suffix} names no format that is read. If the file is one of "
        f"{_FORMATS}, pass that as --format (format= of read_instance). For others, "
        "load the graph with NetworkX."
    )


def _read_dimacs(path: Path, weighted: bool) -> nx.Graph:
    lines = (line for line in split_words(path, read_text(path)) if line.fields[0].lower() != "c")
    header = next(lines, None)
    if header is None or header.fields[0].lower() == "e":
        raise InputError(f"{path} has no 'p edge NODES EDGES' line on top, as DIMACS has.")
    problem = " ".join(header.fields[:2]).lower()
    if problem not in ("p edge", "p edges", "p col", *_PACE) or len(header.fields) != 4:
        raise header.unlike("'p edge NODES EDGES'", "A DIMACS comment starts with c.")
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


def _read_gset(path: Path, weighted: bool) -> nx.Graph:
    """Lines of words may stand above the counts and above the edges."""
    lines = dropwhile(lambda line: line.all_words, split_words(path, read_text(path)))
    if (header := next(lines, None)) is None:
        raise InputError(f"{path} has no 'NODES EDGES' line, as Gset has.")
    header.expect("Gset's 'NODES EDGES'", 2)
    return _numbered_graph(header, dropwhile(lambda line: line.all_words, lines), "U V", weighted)


def _numbered_graph(header: Line, rows: Iterable[Line], form: str, weighted: bool) -> nx.Graph:
    """Nodes count from 1, unless a node 0 appears."""
    nodes = header.integer(0, "the number of nodes")
    claimed = header.integer(1, "the number of edges", high=10**9)
    edges, widths = Edges(str(header.path), weighted), [2, 3]
    for line in rows:
        line.expect(f"'{form}'" if widths == [2] else f"'{form} WEIGHT'", *widths)
        if weighted:
            widths = [len(line.fields)]  # a missing weight is not a weight of 1
        u, v = line.integer(0, "a node", 0, nodes), line.integer(1, "a node", 0, nodes)
        weight = line.real(2, "a weight") if weighted and len(line.fields) == 3 else 1.0
        edges.add(u, v, weight, line.number)
    graph, count = edges.graph(range(nodes + 1)), len(edges.sources)
    if graph[0] and graph[nodes]:
        raise header.error(f"the header says {nodes} nodes, but both 0 and {nodes} appear.")
    graph.remove_node(nodes if graph[0] else 0)
    # Where edges are listed both ways, a header may count the lines or the edges.
    if claimed not in (count, graph.number_of_edges()):
        raise header.error(f"the header says {claimed} edges, but the file has {count}.")
    return graph


def _read_matrix_market(path: Path, weighted: bool) -> nx.Graph:
    """SciPy's reader ignores the rest of a line, so it would read 0,5 as 0 and drop the edge."""
    text = read_text(path)
    banner, lines = _BANNER.search(text[:1000].lower()), split_words(path, text)
    if banner is None or (size := next(lines, None)) is None:
        raise InputError(
            f"{path}: expected '%%MatrixMarket matrix FORMAT FIELD SYMMETRY' and data."
        )
    sparse, field, symmetry = banner[1] == "coordinate", banner[2], banner[3]
    if field == "complex":
        raise InputError(f"{path} holds complex numbers, which are not weights.")
    size.expect("the matrix's size", 3 if sparse else 2)
    nodes = size.integer(0, "the number of rows", high=MAX_COUNT if sparse else len(text))
    if size.integer(1, "the number of columns") != nodes:
        raise size.error("the matrix is not square, so it is no adjacency matrix.")
    # An array goes down its columns. With a symmetry, each starts at the diagonal or just below it.
    skew = symmetry == "skew-symmetric"
    tops = [] if sparse else [0 if symmetry == "general" else n + skew for n in range(nodes)]
    cells = ((row, column) for column, top in enumerate(tops) for row in range(top, nodes))
    claimed = sum(nodes - top for top in tops)
    if sparse:
        claimed = size.integer(2, "the number of entries", high=10**9)
    edges, width, count = Edges(str(path), weighted), 2 * sparse + (field != "pattern"), 0
    for count, line in enumerate(islice(lines, claimed), 1):  # noqa: B007
        line.expect(f"{width} numbers", width)
        u, v = (line.integer(n, "a node", 1, nodes) - 1 for n in (0, 1)) if sparse else next(cells)
        if value := 1.0 if field == "pattern" else line.real(-1, "a value"):
            edges.add(u, v, value, line.number)
            if skew:
                edges.add(v, u, -value, line.number)
    if (count := count + sum(1 for _ in lines)) != claimed:
        raise size.error(f"the header says {claimed} entries, but the file has {count}.")
    return edges.graph(range(1, nodes + 1))


@contextmanager
def _parsing(path: Path, name: str) -> Iterator[None]:
    """NetworkX raises errors of many classes for a damaged file."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{path} is not valid {name}: {error}") from error


def _read_graphml(path: Path, weighted: bool) -> nx.Graph:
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


def _read_gml(path: Path, weighted: bool) -> nx.Graph:
    """Nodes go by their labels where these all differ, and else by their ids."""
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
    edges, place = Edges(str(path), weighted), {label: n for n, label in enumerate(graph)}
    for u, v, listed in graph.edges(data=True):
        attributes = graph.graph.get("edge_default", {}) | listed
        edges.add(place[u], place[v], weight_among(attributes, f"{path}, edge {u} {v}"))
    return edges.graph(graph)


_READERS: dict[str, Callable[[Path, bool], nx.Graph]] = {
    "dimacs": _read_dimacs,
    "gset": _read_gset,
    "mtx": _read_matrix_market,
    "graphml": _read_graphml,
    "gml": _read_gml,
}
_FORMATS = ", ".join([*_READERS, "table"])
