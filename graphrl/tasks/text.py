"""Instance files as numbered lines of fields."""

from __future__ import annotations

import codecs
import csv
import gzip
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx

MAX_BYTES = 2**30
MAX_COUNT = 10**7


@dataclass(frozen=True, slots=True)
class Line:
    path: Path
    number: int
    fields: list[str]
    delimiter: str = " "

    def error(self, fault: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.number}: {fault}")

    def expect(self, form: str, *sizes: int) -> None:
        if len(self.fields) not in sizes:
            raise self.error(f"expected {form}, got {' '.join(self.fields)!r:.80}.")

    def real(self, column: int, name: str) -> float:
        value = as_number(self.fields[column])
        if value is None:
            raise self.error(f"{name} must be a finite number, got {self.fields[column]!r:.40}.")
        return value

    def integer(self, column: int, name: str, low: int = 0, high: int = MAX_COUNT) -> int:
        value = as_number(self.fields[column])
        if value is None or value % 1 or not low <= value <= high:
            raise self.error(
                f"{name} must be a whole number from {low} to {high}, "
                f"got {self.fields[column]!r:.40}."
            )
        return int(value)

    @property
    def numeric(self) -> bool:
        return all(as_number(field) is not None for field in self.fields)

    @property
    def titles(self) -> bool:
        return all(as_number(field) is None for field in self.fields)


def as_number(text: str) -> float | None:
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def read_bytes(path: Path) -> bytes:
    """The content of a file, unzipped if it is gzip."""
    with path.open("rb") as file:
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        source = gzip.GzipFile(fileobj=file) if zipped else file
        content = bytearray()
        try:
            while len(content) <= MAX_BYTES and (chunk := source.read(2**20)):
                content += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes.")
    return bytes(content)


def decode(path: Path, content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as UTF-8.")
    return text


def split_lines(path: Path, text: str) -> list[Line]:
    """The lines that are not blank or comments, split at commas, semicolons, tabs or spaces."""
    rows = {
        # NetworkX ends an edge with a dict of its attributes.
        number: re.split(r"[ \t]#|\s\{(?=['}])", raw)[0]
        for number, raw in enumerate(map(str.strip, text.splitlines()), 1)
        if raw and not raw.startswith(("#", "%", "//"))
    }
    # The most common mark first, since a label may hold one of the others.
    marks = sorted("\t;,", key=lambda mark: -sum(mark in raw for raw in rows.values()))
    lines = []
    for number, raw in rows.items():
        delimiter = next((mark for mark in marks if mark in raw), " ")
        try:
            cells = next(csv.reader([raw], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise Line(path, number, []).error(f"{error}.") from None
        fields = [cell.strip() for cell in cells]
        while fields and not fields[-1]:  # spreadsheets pad short rows
            fields.pop()
        if fields:
            lines.append(Line(path, number, fields, delimiter))
    if not lines:
        raise ValueError(f"{path} has no data.")
    return lines


def split_words(lines: list[Line]) -> list[Line]:
    """For formats without free text: any mix of separators parts two fields."""
    return [Line(line.path, line.number, " ".join(line.fields).split()) for line in lines]


def read_words(path: Path) -> list[Line]:
    return split_words(split_lines(path, decode(path, read_bytes(path))))


def numbered_graph(header: Line, nodes: int, claimed: int, edges: list[Any]) -> nx.Graph:
    """The graph under a header with its counts. Nodes count from 1, unless a node 0 appears."""
    used = {end for edge in edges for end in edge[:2]}
    if 0 in used and nodes in used:
        raise header.error(f"the header says {nodes} nodes, but both 0 and {nodes} appear.")
    first = int(0 not in used)
    graph = nx.empty_graph(range(first, first + nodes))
    graph.add_edges_from(edges)
    # Where edges are listed both ways, a header may count the lines or the edges.
    if claimed not in (len(edges), graph.number_of_edges()):
        raise header.error(f"the header says {claimed} edges, but the file has {len(edges)}.")
    return graph
