"""Graph files. The suffix names the format, unless the caller does."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import networkx as nx

from graphrl.errors import InputError
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import formats
from graphrl.tasks.graph_files.columns import Columns
from graphrl.tasks.graph_files.tables import read_table
from graphrl.text import read_text

__all__ = ["Columns", "read_graph"]

_READERS: dict[str, Callable[[Path, bool], nx.Graph]] = {
    "dimacs": formats.read_dimacs,
    "gset": formats.read_gset,
    "mtx": formats.read_matrix_market,
    "graphml": formats.read_graphml,
    "gml": formats.read_gml,
}
_FORMATS = (*_READERS, "table")
_FORMAT_OF_SUFFIX = {
    **{f".{name}": name for name in _READERS},
    **dict.fromkeys((".clq", ".col", ".mis", ".gr"), "dimacs"),
    **dict.fromkeys((".csv", ".tsv", ".edges", ".edgelist"), "table"),
}
_PLAIN_SUFFIXES = (".txt", "")  # both tables and Gset files are published with these


def read_graph(
    file: StrPath, columns: Columns | None = None, format: str | None = None, *, weighted: bool
) -> nx.Graph:
    """The undirected graph in a file.

    Args:
        file: the file, which may be gzipped.
        columns: a table's end columns and perhaps its weight column. None reads its header.
        format: the name of the format. None takes it from the suffix.
        weighted: give each edge a ``weight``, and refuse a file that leaves one in doubt.
    """
    path = Path(file)
    name = _format_of(path, columns) if format is None else format.lower()
    if name not in _FORMATS:
        raise InputError(f"The format must be one of {', '.join(_FORMATS)}; got {format!r}.")
    if name == "table":
        return read_table(path, columns, weighted).graph()
    if columns is not None:
        raise InputError(f"{path} is read as {name}, and only a table has columns to choose.")
    return _READERS[name](path, weighted)


def _format_of(path: Path, columns: Columns | None) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _FORMAT_OF_SUFFIX:
        return _FORMAT_OF_SUFFIX[suffix]
    if columns is not None:
        return "table"
    if suffix in _PLAIN_SUFFIXES:
        return "gset" if formats.has_gset_shape(path, read_text(path)) else "table"
    raise InputError(
        f"{path}: the suffix {suffix} names no format that is read. If the file is one of "
        f"{', '.join(_FORMATS)}, pass that as --format (format= of read_instance). For others, "
        "load the graph with NetworkX."
    )
