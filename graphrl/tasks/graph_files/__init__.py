"""Graph files, told apart by their content."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import networkx as nx

from graphrl.errors import InputError
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import libraries, numbered, tables
from graphrl.tasks.graph_files.headers import Columns
from graphrl.tasks.graph_files.objects import Graph, as_networkx
from graphrl.tasks.text import decode, read_bytes

__all__ = ["Columns", "Graph", "as_graph", "as_networkx", "convert_each_once", "read_graph"]

T = TypeVar("T")

_COMMENTS = rb"\s*+(?:[#%].*+\s*+)*+"
_NOT_READ = {
    "binary DIMACS": rb"\s*\d+\r?\n(?:c.*\n|\s*\n)*+p (?:edge|col) .*\n(?!\s*e\s)",
    "a ZIP archive or a workbook": rb"PK\x03\x04",
    "GEXF": rb"(?:<\?xml.*?>)?\s*<gexf",
    "Graphviz DOT": rb"\s*(?:strict\s+)?(?:di)?graph\b[^\n{,]*\s*\{(?!['}])",
    "JSON": rb'\s*(?:\{\s*"|\[\s*[\[{])',
    "Pajek": _COMMENTS + rb"\*(?i:network|vertices)\b",
    "YAML": _COMMENTS + rb"(?:---\s*\n|[\w-]+:[ \t]*\r?\n\s*- )",
}
_FORMATS = "DIMACS as text, Gset, Matrix Market, GraphML, GML or a table of edges"


def as_graph(
    instance: Graph | StrPath,
    columns: Columns | None,
    read: Callable[[Path, Columns | None], nx.Graph],
) -> Graph:
    """The graph that ``solve`` was given, or the one that ``read`` finds in a file."""
    if isinstance(instance, str | os.PathLike):
        return read(Path(instance), columns)
    if columns is not None:
        raise InputError("columns is for a table in a file, not for a graph in memory.")
    return instance


def convert_each_once(convert: Callable[[Graph], T], graphs: Sequence[Graph]) -> list[T]:
    """``convert`` of each graph, where the samples of one instance share the work."""
    distinct = {id(graph): graph for graph in graphs}
    converted = {key: convert(graph) for key, graph in distinct.items()}
    return [converted[id(graph)] for graph in graphs]


def read_graph(path: Path, columns: Columns | None, *, weighted: bool) -> nx.Graph:
    """The undirected graph in a file.

    Args:
        path: the file, which may be gzipped.
        columns: a table's end columns and perhaps its weight column. None reads its header.
        weighted: give each edge a ``weight``, and refuse a file that leaves one in doubt.
    """
    content = read_bytes(path)
    for name, start in _NOT_READ.items():
        if re.match(start, content.removeprefix(codecs.BOM_UTF8)):
            raise InputError(f"{path} looks like {name}, which is not read. Save it as {_FORMATS}.")
    # An XML file names its own encoding.
    if re.match(rb"[\xef\xbb\xbf\xff\xfe\0\s]*<(?!\w+:/)", content):
        _refuse_columns(path, columns, "GraphML")
        return libraries.read_graphml(path, content, weighted)
    text = decode(path, content).replace("\r\n", "\n").replace("\r", "\n")
    del content
    for name, fits, read in (
        ("Matrix Market", libraries.is_matrix_market, libraries.read_matrix_market),
        ("GML", libraries.is_gml, libraries.read_gml),
        ("DIMACS", numbered.is_dimacs, numbered.read_dimacs),
    ):
        if fits(text):
            _refuse_columns(path, columns, name)
            return read(path, text, weighted)
    if columns is None and numbered.is_gset(path, text, weighted):
        return numbered.read_gset(path, text, weighted)
    edges = tables.read_table(path, text, columns, weighted)
    del text  # the graph needs the room
    return edges.graph()


def _refuse_columns(path: Path, columns: Columns | None, name: str) -> None:
    if columns is not None:
        raise InputError(f"{path} is {name}, and only a table has columns to choose.")
