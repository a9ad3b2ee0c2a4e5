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

from graphrl.envs.instance_files import noting_instance
from graphrl.envs.protocol import Problem
from graphrl.errors import InputError
from graphrl.storage.files import StrPath
from graphrl.tasks.edge_tables import Columns, declared_format, read_table
from graphrl.tasks.graphs import Edges, as_networkx
from graphrl.tasks.lines import MAX_COUNT, Line, as_number, split_words
from graphrl.text import read_bytes, read_text, suffix_of

_PACE = ("p td", "p tw", "p ds")  # the PACE challenges leave out the e before an edge
_BANNER = re.compile(
    r"%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern|complex)\s+"
    r"(general|symmetric|skew-symmetric|hermitian)"
)
_TWO_SIDES = re.compile(r"^%+ *(bip\b|kind:.*\bbipartite)", re.IGNORECASE | re.MULTILINE)
_GML_TO_MEND = re.compile(r'"[^"]*"|#.*|(\bgraph\s*\[)|(?<![\w.])(\d+(?=[eE][-+]?\d))')


class GraphProblem(Problem):
    """A problem whose instances are graphs.

    Unless it is ``_weighted``, the weights, directions and repeats of edges are not read.
    """

    _weighted = True

    def read_instance(
        self, path: StrPath, columns: Columns | None = None, format: str | None = None
    ) -> nx.Graph:
        """The graph in a file, with what this task needs to know of its edges.

        Args:
            path: the file, which may be gzipped.
            columns: a table's two end columns and perhaps its weight, by title or by number from 1.
            format: the name of the format, where the suffix does not give it.
        """
        path = Path(path)
        name = _format_of(path, columns) if format is None else format.lower()
        if name not in _FORMATS:
            raise InputError(f"The format must be one of {', '.join(_FORMATS)}; got {format!r}.")
        if name in _TABLES:
            edges, labels, directed = read_table(path, columns, self._weighted, name == "bipartite")
            graph = edges.graph(labels, directed)
            if name == "bipartite":
                graph.remove_nodes_from(list(nx.isolates(graph)))
        elif columns is not None:
            raise InputError(f"{path} is read as {name}, and only a table has columns to choose.")
        else:
            graph = _READERS[name](path, self._weighted)
        if name in ("gml", "graphml"):
            for u, v, attributes in graph.edges(data=True):
                self._weigh(attributes, f"{path}, edge {u} {v}")
        with noting_instance(path):
            return self._as_instance(graph)

    def _weigh(self, attributes: dict[str, object], where: str) -> None:
        """Set the ``weight`` among the attributes of an edge, if the task needs one."""

    def _as_instance(self, graph: nx.Graph) -> nx.Graph:
        return as_networkx(graph, weighted=self._weighted)


def _format_of(path: Path, columns: Columns | None) -> str:
    suffix = suffix_of(path)
    if suffix[1:] in _READERS:
        return suffix[1:]
    if suffix in _OTHER_SUFFIXES:
        return _OTHER_SUFFIXES[suffix]
    if columns is not None:
        return "table"
    is_table = suffix in (".csv", ".tsv", ".edges", ".edgelist")
    if is_table or suffix in (".txt", "") or path.name.startswith("out."):  # as KONECT names them
        text = read_text(path)
        if name := declared_format(text):
            return name
        # Gset has two numbers above rows of three, which no table allows.
        rows = [line for line in islice(split_words(path, text), 20) if not line.all_words][:2]
        is_gset = [len(row.fields) for row in rows if row.all_numbers] == [2, 3]
        return "gset" if is_gset and not is_table else "table"
    raise InputError(
        f"{path}: the suffix {suffix} names no format that is read. If the file is one of "
        f"{', '.join(_FORMATS)}, pass that as --format (format= of read_instance). For others, "
        "load the graph with NetworkX."
    )


def _read_dimacs(path: Path, weighted: bool) -> nx.Graph:
    lines = (line for line in split_words(path, read_text(path)) if line.fields[0].lower() != "c")
    header = next(lines, None)
    if header is None or header.fields[0].lower() == "e":
        raise InputError(f"{path} has no 'p edge NODES EDGES' line on top, as DIMACS has.")
    problem = " ".join(header.fields[:2]).lower()
    problems = ("p edge", "p edges", "p col", "p clq", "p sp", *_PACE)
    if problem not in problems or len(header.fields) != 4:
        raise header.unlike("'p edge NODES EDGES'", "A DIMACS comment starts with c.")
    del header.fields[:2]
    if problem in _PACE:
        return _numbered_graph(header, lines, "U V", weighted)
    edge_tag, node_lines = "a" if problem == "p sp" else "e", list[Line]()
    rows = _dimacs_edges(lines, edge_tag, node_lines)
    graph = _numbered_graph(header, rows, f"{edge_tag} U V", weighted, directed=edge_tag == "a")
    for line in node_lines:
        line.expect("'n NODE WEIGHT'", 2)
        if (node := line.integer(0, "a node")) not in graph:
            raise line.error(f"there is no node {node} among the {len(graph)} of the header.")
        graph.nodes[node]["weight"] = line.real(1, "a weight")
    return graph


def _dimacs_edges(lines: Iterable[Line], edge_tag: str, node_lines: list[Line]) -> Iterator[Line]:
    """The lines of edges, without their tags. Those of nodes go to ``node_lines``."""
    has_geometry = False  # below a line with d, v gives coordinates and not a weight
    for line in lines:
        tag = line.fields.pop(0).lower()
        has_geometry |= tag == "d"
        if tag == edge_tag:
            yield line
        elif tag == "n" or (tag == "v" and not has_geometry):
            node_lines.append(line)
        elif tag not in ("d", "v", "x"):  # these only say how the graph was generated
            raise line.unlike(f"'{edge_tag} U V'")


def _read_gset(path: Path, weighted: bool) -> nx.Graph:
    """Lines of words may stand above the counts and above the edges."""
    lines = dropwhile(lambda line: line.all_words, split_words(path, read_text(path)))
    if (header := next(lines, None)) is None:
        raise InputError(f"{path} has no 'NODES EDGES' line, as Gset has.")
    header.expect("Gset's 'NODES EDGES'", 2)
    return _numbered_graph(header, dropwhile(lambda line: line.all_words, lines), "U V", weighted)


def _numbered_graph(
    header: Line, rows: Iterable[Line], form: str, weighted: bool, directed: bool = False
) -> nx.Graph:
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
    graph, count = edges.graph(range(nodes + 1), directed), len(edges.sources)
    if graph.degree(0) and graph.degree(nodes):
        raise header.error(f"the header says {nodes} nodes, but both 0 and {nodes} appear.")
    graph.remove_node(nodes if graph.degree(0) else 0)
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
    most = MAX_COUNT if sparse else len(text)
    rows = size.integer(0, "the number of rows", high=most)
    columns = size.integer(1, "the number of columns", high=most)
    if rows != columns and symmetry != "general":
        raise size.error(f"the matrix is not square, so it cannot be {symmetry}.")
    two_sides = symmetry == "general" and (
        rows != columns or bool(_TWO_SIDES.search(text[:10_000]))
    )
    # An array goes down its columns. With a symmetry, each starts at the diagonal or just below it.
    skew = symmetry == "skew-symmetric"
    tops = [] if sparse else [0 if symmetry == "general" else n + skew for n in range(columns)]
    cells = ((row, column) for column, top in enumerate(tops) for row in range(top, rows))
    claimed = sum(rows - top for top in tops)
    if sparse:
        claimed = size.integer(2, "the number of entries", high=10**9)
    edges, width, count = Edges(str(path), weighted), 2 * sparse + (field != "pattern"), 0
    for count, line in enumerate(islice(lines, claimed), 1):  # noqa: B007
        line.expect(f"{width} numbers", width)
        if sparse:
            u, v = line.integer(0, "a node", 1, rows) - 1, line.integer(1, "a node", 1, columns) - 1
        else:
            u, v = next(cells)
        if value := 1.0 if field == "pattern" else line.real(-1, "a value"):
            edges.add(u, v + two_sides * rows, value, line.number)
            if skew:
                edges.add(v, u, -value, line.number)
    if (count := count + sum(1 for _ in lines)) != claimed:
        raise size.error(f"the header says {claimed} entries, but the file has {count}.")
    if two_sides:
        sides = ("L", rows), ("R", columns)
        return edges.graph([f"{side}{n}" for side, last in sides for n in range(1, last + 1)])
    # One triangle alone is the usual way to list each undirected edge once.
    triangles = {u < v for u, v in zip(edges.sources, edges.targets, strict=True) if u != v}
    directed = len(triangles) == 2 and (skew or symmetry == "general")
    return edges.graph(range(1, rows + 1), directed)


def _read_konect(path: Path, weighted: bool) -> nx.Graph:
    """The first line gives the kind of network. A row may end with a weight and a time."""
    text = read_text(path)
    if (kind := re.match(r"\s*% *(bip|sym|asym)\b(.*)", text[:1000].lower())) is None:
        raise InputError(
            f"{path} does not start with '% sym', '% asym' or '% bip', as KONECT does."
        )
    if "dynamic" in kind[2]:
        raise InputError(f"{path} is a dynamic network, whose edges come and go. It is not read.")
    graph = nx.Graph()
    if weighted:
        graph = nx.MultiDiGraph() if kind[1] == "asym" else nx.MultiGraph()
    for line in split_words(path, text):
        line.expect("'U V', and perhaps a weight and a time", 2, 3, 4)
        u, v = (line.integer(column, "a node", 0, 10**15) for column in (0, 1))
        ends = (f"L{u}", f"R{v}") if kind[1] == "bip" else (u, v)
        if not weighted:
            graph.add_edge(*ends)
        elif not ("unweighted" in kind[2] and graph.has_edge(*ends)):  # that kind has no parallels
            graph.add_edge(*ends, weight=line.real(2, "a weight") if line.fields[2:] else 1.0)
    return graph


def _read_metis(path: Path, weighted: bool) -> nx.Graph:
    """Below the header, each node has a line with its neighbours, which may be empty."""
    numbered = enumerate(read_text(path).splitlines(), 1)
    lines = [Line(path, number, text, text.split()) for number, text in numbered if text[:1] != "%"]
    if not (lines := list(dropwhile(lambda line: not line.fields, lines))):
        raise InputError(f"{path} has no 'NODES EDGES' line, as METIS has.")
    header, *rows = lines
    header.expect("METIS's 'NODES EDGES', and perhaps its flags", 2, 3, 4)
    nodes = header.integer(0, "the number of nodes")
    if not re.fullmatch("[01]{3}", flags := "".join(header.fields[2:3]).zfill(3)):
        raise header.error(f"the flags must be up to three digits 0 or 1, got {flags!r:.40}.")
    has_sizes, has_node_weights, has_edge_weights = map(int, flags)
    if header.fields[3:] and header.integer(3, "the number of weights") > 1:
        raise header.error("several weights for each node are not read.")
    if any(row.fields for row in rows[nodes:]):
        raise header.error(f"the header says {nodes} nodes, but more lines follow.")
    edges, first = Edges(str(path), weighted), has_sizes + has_node_weights
    for node, row in enumerate(rows[:nodes]):
        if len(row.fields) < first or (len(row.fields) - first) % (1 + has_edge_weights):
            raise row.unlike(f"the weights that the flags {flags} declare")
        for column in range(first, len(row.fields), 1 + has_edge_weights):
            weight = row.real(column + 1, "a weight") if has_edge_weights else 1.0
            edges.add(node, row.integer(column, "a node", 1, nodes) - 1, weight, row.number)
    if len(edges.sources) != 2 * (claimed := header.integer(1, "the number of edges", high=10**9)):
        raise header.error(f"the header says {claimed} edges, but they are not listed both ways.")
    graph = edges.graph(range(1, nodes + 1))
    for node, row in enumerate(rows[:nodes] if has_node_weights else [], 1):
        graph.nodes[node]["weight"] = row.real(has_sizes, "a weight")
    return graph


def _read_adjacency_list(path: Path, weighted: bool) -> nx.Graph:
    """NetworkX's reader would take any word for a node, such as an arrow or a weight in braces."""
    edges, nodes = Edges(str(path), weighted), dict[str, int]()
    for line in split_words(path, read_text(path)):
        labels = re.sub(r"^(\S+?) ?:( |$)", r"\1 ", " ".join(line.fields)).split()
        if '"' in line.text or not all(re.fullmatch(r"-?\w[\w.-]*", label) for label in labels):
            raise line.unlike("a node and its neighbours, each a plain word or a number")
        source, *targets = (nodes.setdefault(label, len(nodes)) for label in labels)
        for target in targets:
            edges.add(source, target, 1.0, line.number)
    if not nodes:
        raise InputError(f"{path} has no data.")
    are_ints = all(re.fullmatch("0|[1-9][0-9]{0,17}", label) for label in nodes)
    return edges.graph(list(map(int, nodes)) if are_ints else nodes)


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
        root = ElementTree.fromstring(content)
        graph = nx.read_graphml(io.BytesIO(content))
    if (count := len(root.findall("{*}graph"))) > 1:
        raise InputError(f"{path} has {count} graphs, and a file holds one graph.")
    if graph.number_of_edges() != (listed := len(root.findall(".//{*}edge"))):
        raise InputError(
            f"{path} lists {listed} edges, but its graph has {graph.number_of_edges()}. "
            "A file holds one graph, with no other inside it and no edge id used twice."
        )
    # NetworkX applies no defaults, and forgets those that are for all kinds of element.
    for key in root.findall("{*}key[{*}default]"):
        text = key.findtext("{*}default", "")
        default = text if (number := as_number(text)) is None else number
        for kind, elements in (("node", graph.nodes), ("edge", graph.edges)):
            for attributes in elements.values() if key.get("for", "all") in (kind, "all") else ():
                attributes.setdefault(key.get("attr.name"), default)
    return graph


def _read_gml(path: Path, weighted: bool) -> nx.Graph:
    """Nodes go by their labels where these all differ, and else by their ids."""
    text = _GML_TO_MEND.sub(_mend_gml, read_text(path))
    with _parsing(path, "GML"):
        graph = nx.parse_gml(text, label="id")
        labels = nx.get_node_attributes(graph, "label")
        if len(set(labels.values())) == len(graph):
            graph = nx.relabel_nodes(graph, labels)
    return graph


def _mend_gml(token: re.Match[str]) -> str:
    """NetworkX wants its own key before it reads parallel edges, and would read 1e-3 as 1."""
    opening, mantissa = token.groups()
    return token[0] + (" multigraph 1 " if opening else ".0" if mantissa else "")


_READERS: dict[str, Callable[[Path, bool], nx.Graph]] = {
    "dimacs": _read_dimacs,
    "gset": _read_gset,
    "mtx": _read_matrix_market,
    "konect": _read_konect,
    "metis": _read_metis,
    "adjlist": _read_adjacency_list,
    "graphml": _read_graphml,
    "gml": _read_gml,
}
_OTHER_SUFFIXES = dict.fromkeys((".clq", ".col", ".mis", ".gr"), "dimacs") | {".graph": "metis"}
_TABLES = ("table", "bipartite")
_FORMATS = (*_READERS, *_TABLES)
