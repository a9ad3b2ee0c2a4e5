"""Cities, the distances between them, random maps, and TSPLIB files."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from graphrl.errors import InputError, printable
from graphrl.specs.fields import as_array
from graphrl.tasks.lines import Line, split_words
from graphrl.text import read_text

_COORDINATES = "NODE_COORD_SECTION"
_DISPLAY = "DISPLAY_DATA_SECTION"
_MATRIX = "EDGE_WEIGHT_SECTION"
_KEYWORDS = (
    *("NAME", "COMMENT", "TYPE", "DIMENSION", "NODE_COORD_TYPE", "DISPLAY_DATA_TYPE"),
    *("EDGE_WEIGHT_TYPE", "EDGE_WEIGHT_FORMAT"),
)
# In a symmetric matrix, the columns of one triangle are the rows of the other.
_UPPER = ("UPPER_ROW", "UPPER_DIAG_ROW", "LOWER_COL", "LOWER_DIAG_COL")
_LOWER = ("LOWER_ROW", "LOWER_DIAG_ROW", "UPPER_COL", "UPPER_DIAG_COL")


def _euclidean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt(((a - b) ** 2).sum(-1))


def _radians(points: np.ndarray) -> np.ndarray:
    """From TSPLIB's DEGREES.MINUTES, with its value of pi."""
    degrees = np.trunc(points)
    return 3.141592 * (degrees + 5 * (points - degrees) / 3) / 180


def _on_the_globe(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = _radians(a), _radians(b)
    east = np.cos(a[..., 1] - b[..., 1])
    cosine = (1 + east) * np.cos(a[..., 0] - b[..., 0]) - (1 - east) * np.cos(a[..., 0] + b[..., 0])
    return np.floor(6378.388 * np.arccos((cosine / 2).clip(-1, 1)) + 1)


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "EUC_2D": lambda a, b: np.floor(_euclidean(a, b) + 0.5),
    "CEIL_2D": lambda a, b: np.ceil(_euclidean(a, b)),
    "MAN_2D": lambda a, b: np.floor(abs(a - b).sum(-1) + 0.5),
    "MAX_2D": lambda a, b: np.floor(abs(a - b).max(-1) + 0.5),
    "ATT": lambda a, b: np.ceil(np.sqrt(((a - b) ** 2).sum(-1) / 10)),
    "GEO": _on_the_globe,
}
"""TSPLIB's distances, which are whole numbers."""


@dataclass(frozen=True, eq=False)
class Cities:
    """A checked instance.

    Attributes:
        points: ``[cities, 2]`` coordinates.
        metric: a key of ``METRICS``, "EXPLICIT", or None for straight lines that are not rounded.
        kept: the places of the cities that a tour must begin with.
        matrix: ``[cities, cities]`` distances. With these, ``points`` only show the map.
    """

    points: np.ndarray
    labels: Sequence[int]
    metric: str | None = None
    kept: np.ndarray | None = None
    matrix: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.points)

    def distances(self, first: int | np.ndarray, second: int | np.ndarray) -> np.ndarray:
        """Between the cities at these places."""
        if self.matrix is not None:
            return np.asarray(self.matrix[first, second])
        measure = _euclidean if self.metric is None else METRICS[self.metric]
        return measure(self.points[first], self.points[second])

    def length(self, tour: np.ndarray) -> float:
        return float(self.distances(tour, np.roll(tour, -1)).sum())

    @cached_property
    def place_of(self) -> dict[int, int]:
        """By label."""
        return {label: place for place, label in enumerate(self.labels)}

    def only(self, labels: Sequence[int]) -> Cities:
        """Some of the cities, in this order."""
        place_of = self.labels.index if isinstance(self.labels, range) else self.place_of.get
        places = np.array(list(map(place_of, labels)))
        matrix = None if self.matrix is None else self.matrix[np.ix_(places, places)]
        return Cities(self.points[places], labels, self.metric, matrix=matrix)

    @cached_property
    def scaled_matrix(self) -> np.ndarray | None:
        """The matrix in units of its longest distance, to match ``plane``."""
        return None if self.matrix is None else self.matrix / (self.matrix.max() or 1)

    @cached_property
    def plane(self) -> np.ndarray:
        """The cities as complex numbers, in a box whose longer side is 1."""
        points = self.points
        if self.metric == "GEO":
            north, east = _radians(points).T
            around = np.exp(1j * east)
            points = np.stack([np.angle(around * around.mean().conj()) * np.cos(north), north], 1)
        points = (points - points.min(0)) / (np.ptp(points, axis=0).max() or 1)
        return points[:, 0] + 1j * points[:, 1]


CitiesLike = Cities | ArrayLike | Tensor


def checked(instance: CitiesLike) -> Cities:
    """A user's coordinates as an instance, whose labels are their rows."""
    if isinstance(instance, Cities):
        return instance
    try:
        points = np.array(as_array(instance) if isinstance(instance, Tensor) else instance, float)
    except (TypeError, ValueError):
        raise InputError(f"A TSP needs two numbers for each city: {instance!r:.60}.") from None
    if points.shape[1:] != (2,) or len(points) < 2:
        raise InputError(
            f"A TSP needs [cities, 2] coordinates of two cities or more, got {list(points.shape)}."
        )
    if not (abs(points) < 1e100).all():
        raise InputError("The coordinates of a TSP must be finite, and below 1e100.")
    return Cities(points, range(len(points)))


def generate(rng: np.random.Generator, count: int) -> Cities:
    """Cities that are spread evenly, in clusters, on a grid or along lines, in a random box."""
    kind, box = rng.choice(4, p=[0.4, 0.3, 0.15, 0.15]), np.array([1, rng.uniform(0.3, 1)])
    points = rng.random((count, 2)) * box
    groups = int(rng.integers(2, 10))
    group = rng.choice(groups, count, p=rng.dirichlet(np.full(groups, 2)))
    centres, gathered = rng.random((groups, 2)) * box, rng.random(count) < rng.uniform(0.7, 1.1)
    if kind == 1:
        spread = np.exp(rng.uniform(np.log(0.015), np.log(0.15), (groups, 1)))
        points[gathered] = rng.normal(centres[group], spread[group])[gathered]
    elif kind == 2:
        side = int(np.ceil(np.sqrt(count * rng.uniform(1.1, 4))))
        cells = np.stack(np.divmod(rng.choice(side**2, count, replace=False), side), 1)
        points = (cells + rng.normal(0, rng.choice([0.001, 0.15]), (count, 2))) * box / side
    elif kind == 3:
        along = np.eye(2)[rng.integers(2, size=groups)] * rng.uniform(0.2, 0.8, (groups, 1))
        on_lines = centres[group] + along[group] * rng.uniform(-0.5, 0.5, (count, 1))
        points[gathered] = on_lines[gathered]
    return Cities(points, range(count))


def read(path: Path) -> Cities:
    header, sections = _parse(path)
    if "TYPE" in header and (kind := header["TYPE"].fields[0]) != "TSP":
        raise header["TYPE"].error(f"only TYPE: TSP is read, and this is {kind}.")
    if "EDGE_WEIGHT_TYPE" not in header:
        raise InputError(
            f"{path} has no EDGE_WEIGHT_TYPE. A TSPLIB file has a line such as "
            f"'EDGE_WEIGHT_TYPE: EUC_2D', and 'CITY X Y' lines under '{_COORDINATES}'. For "
            "a plain table, load the coordinates in Python and pass them to gr.solve."
        )
    if (metric := header["EDGE_WEIGHT_TYPE"].fields[0]) not in (*METRICS, "EXPLICIT"):
        raise header["EDGE_WEIGHT_TYPE"].error(
            f"{metric} distances are not read. The policy needs coordinates in a plane or on the "
            f"globe: {', '.join(METRICS)}, or EXPLICIT with a {_DISPLAY}."
        )
    if "FIXED_EDGES_SECTION" in header:
        raise header["FIXED_EDGES_SECTION"].error("tours with fixed edges are not solved.")
    for name in sections:
        is_read = name == _MATRIX and metric == "EXPLICIT"
        if not is_read and name not in (_COORDINATES, _DISPLAY, "TOUR_SECTION", "EOF"):
            raise header[name].error(f"a {metric} tour would ignore this {name}. Remove it.")
    if metric == "EXPLICIT":
        return _with_matrix(header, sections)
    if _COORDINATES not in header:
        raise InputError(f"{path} has no line {_COORDINATES}.")
    cities = _cities(header, _COORDINATES, sections[_COORDINATES], metric)
    if metric != "GEO" and 0 < np.ptp(cities.points, axis=0).max() < 2 * len(cities) ** 0.5:
        warnings.warn(
            f"{printable(path)}: {metric} rounds each distance to a whole number, and these cities "
            "are so close that the lengths say little. Scale the coordinates up.",
            stacklevel=2,
        )
    return cities


def _cities(header: dict[str, Line], section: str, rows: list[Line], metric: str) -> Cities:
    points: dict[int, tuple[float, float]] = {}
    for row in rows:
        row.expect("'CITY X Y'", 3)
        if (label := row.integer(0, "a city's number", 0, 10**15)) in points:
            raise row.error(f"city {label} appears twice.")
        points[label] = row.real(1, "a coordinate"), row.real(2, "a coordinate")
        if max(map(abs, points[label])) > 1e12:
            raise row.error("a coordinate must be at most 1e12, so that lengths are exact.")
        if metric == "GEO" and (abs(points[label][0]) > 90 or abs(points[label][1]) > 360):
            raise row.error("GEO needs a latitude and then a longitude, as DEGREES.MINUTES.")
    if (line := header.get("DIMENSION")) and (claimed := line.integer(0, "DIMENSION")) != len(rows):
        raise line.error(f"DIMENSION is {claimed}, but {section} has {len(rows)} cities.")
    if len(points) < 2:
        raise header[section].error("a tour needs two cities or more.")
    return Cities(np.array(list(points.values())), list(points), metric)


def _with_matrix(header: dict[str, Line], sections: dict[str, list[Line]]) -> Cities:
    declared = header["EDGE_WEIGHT_TYPE"]
    if (shown := _DISPLAY if _DISPLAY in sections else _COORDINATES) not in sections:
        raise declared.error(
            f"the policy needs coordinates, so EXPLICIT distances need a {_DISPLAY} beside them."
        )
    if _MATRIX not in header or "EDGE_WEIGHT_FORMAT" not in header:
        raise declared.error(f"EXPLICIT distances need an EDGE_WEIGHT_FORMAT and an {_MATRIX}.")
    cities = _cities(header, shown, sections[shown], "EXPLICIT")
    matrix = _matrix(header, sections[_MATRIX], len(cities))
    order = np.argsort(cities.labels)  # the matrix has the cities in the order of their numbers
    return replace(cities, points=cities.points[order], labels=sorted(cities.labels), matrix=matrix)


def _matrix(header: dict[str, Line], rows: list[Line], count: int) -> np.ndarray:
    layout, start = header["EDGE_WEIGHT_FORMAT"].fields[0], header[_MATRIX]
    if layout not in (layouts := ("FULL_MATRIX", *_UPPER, *_LOWER)):
        raise header["EDGE_WEIGHT_FORMAT"].error(f"{layout} is none of {', '.join(layouts)}.")
    values = [row.real(column, "a distance") for row in rows for column in range(len(row.fields))]
    offset = 0 if "DIAG" in layout else 1
    size = count**2 if layout == "FULL_MATRIX" else count * (count + 1) // 2 - offset * count
    if len(values) != size:
        raise start.error(f"{layout} of {count} cities has {size} numbers, got {len(values)}.")
    if layout == "FULL_MATRIX":
        matrix = np.reshape(values, (count, count))
    else:
        matrix, upper = np.zeros((count, count)), layout in _UPPER
        cells = np.triu_indices(count, offset) if upper else np.tril_indices(count, -offset)
        matrix[cells] = matrix.T[cells] = values
    np.fill_diagonal(matrix, 0)  # some files have a large number there
    if (matrix != matrix.T).any():
        raise start.error("the matrix is not symmetric, and only symmetric tours are solved.")
    if matrix.min() < 0 or matrix.max() > 1e12:
        raise start.error("each distance must be from 0 to 1e12.")
    return matrix


def _parse(path: Path) -> tuple[dict[str, Line], dict[str, list[Line]]]:
    """The line of each keyword, whose fields are its value, and the lines of each section."""
    header: dict[str, Line] = {}
    sections: dict[str, list[Line]] = {}
    rows = None
    for line in split_words(path, read_text(path)):
        keyword, *value = re.split(r"[\s:=]+", " ".join(line.fields).upper())
        if "EOF" in header and keyword != "EOF":
            raise line.error("this follows EOF. A file holds one instance.")
        if keyword.endswith("_SECTION") or keyword == "EOF":
            rows = sections[keyword] = []
        elif rows is not None and keyword not in _KEYWORDS:
            if rows or not line.all_words:  # a section may start with the titles of its columns
                rows.append(line)
            continue
        if keyword in header and keyword.startswith(("DIM", "EDGE_", "NODE_", "DISPLAY_")):
            raise line.error(f"{keyword} appears twice. A file holds one instance.")
        header[keyword] = Line(path, line.number, line.text, value or [""])
    return header, sections
