"""TSPLIB files."""

from __future__ import annotations

import re
import warnings
from pathlib import Path

import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.text import Line, decode, read_bytes, split_words
from graphrl.tasks.tsp.instances import METRICS, Cities

_COORDINATES = "NODE_COORD_SECTION"
_KEYWORDS = ("NAME", "COMMENT", "TYPE", "DIMENSION", "EDGE_WEIGHT_TYPE", "DISPLAY_DATA_TYPE")


def read(path: Path) -> Cities:
    header, rows = _parse(path)
    if "TYPE" in header and _value(header["TYPE"]) != "TSP":
        raise header["TYPE"].error(f"only TYPE: TSP is read, and this is {_value(header['TYPE'])}.")
    if "EDGE_WEIGHT_TYPE" not in header:
        raise InputError(
            f"{path} has no EDGE_WEIGHT_TYPE. A TSPLIB file has a line such as "
            f"'EDGE_WEIGHT_TYPE: EUC_2D', and 'CITY X Y' lines under '{_COORDINATES}'. For "
            "a plain table, load the coordinates in Python and pass them to TSP.solve."
        )
    if (metric := _value(header["EDGE_WEIGHT_TYPE"])) not in METRICS:
        raise header["EDGE_WEIGHT_TYPE"].error(
            f"{metric} distances are not read. The policy needs coordinates in a plane or on the "
            f"globe: {', '.join(METRICS)}."
        )
    if "FIXED_EDGES_SECTION" in header:
        raise header["FIXED_EDGES_SECTION"].error("tours with fixed edges are not solved.")
    if _COORDINATES not in header:
        raise InputError(f"{path} has no line {_COORDINATES}.")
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
    if "DIMENSION" in header:
        if header["DIMENSION"].integer(0, "DIMENSION") != len(points):
            raise header["DIMENSION"].error(
                f"DIMENSION is {_value(header['DIMENSION'])}, but {_COORDINATES} has "
                f"{len(points)} cities."
            )
    if len(points) < 2:
        raise InputError(f"{path} needs two cities or more under {_COORDINATES}.")
    cities = Cities(np.array(list(points.values())), list(points), metric)
    if metric != "GEO" and 0 < np.ptp(cities.points, axis=0).max() < 2 * len(cities) ** 0.5:
        warnings.warn(
            f"{path}: {metric} rounds each distance to a whole number, and these cities are so "
            "close that the lengths say little. Scale the coordinates up.",
            stacklevel=2,
        )
    return cities


def _parse(path: Path) -> tuple[dict[str, Line], list[Line]]:
    """The line of each keyword, whose fields are its value, and the lines of coordinates."""
    header: dict[str, Line] = {}
    rows: list[Line] = []
    section = None
    for line in split_words(path, decode(path, read_bytes(path))):
        keyword, *value = re.split(r"[\s:=]+", " ".join(line.fields).upper())
        if "EOF" in header and keyword != "EOF":
            raise line.error("this follows EOF. A file holds one instance.")
        if keyword.endswith("_SECTION") or keyword == "EOF":
            section = keyword
        elif section is not None and keyword not in _KEYWORDS:
            if section == _COORDINATES and not (line.titles and not rows):
                rows.append(line)
            continue
        if keyword in header and keyword in ("DIMENSION", "EDGE_WEIGHT_TYPE", _COORDINATES):
            raise line.error(f"{keyword} appears twice. A file holds one instance.")
        header[keyword] = Line(path, line.number, line.text, value or [""])
    return header, rows


def _value(line: Line) -> str:
    return line.fields[0]
