"""Cities, the distances between them, and random maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from graphrl.errors import InputError
from graphrl.specs.fields import as_array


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
    "ATT": lambda a, b: np.ceil(np.sqrt(((a - b) ** 2).sum(-1) / 10)),
    "GEO": _on_the_globe,
}
"""TSPLIB's distances, which are whole numbers."""


@dataclass(frozen=True, eq=False)
class Cities:
    """A checked instance.

    Attributes:
        points: ``[cities, 2]`` coordinates.
        metric: a key of ``METRICS``, or None for straight lines that are not rounded.
        kept: the places of the cities that a tour must begin with.
        good_tour: the places of all cities in a solver's order, for imitation.
    """

    points: np.ndarray
    labels: Sequence[Any]
    metric: str | None = None
    kept: np.ndarray | None = None
    good_tour: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.points)

    def distances(self, first: Any, second: Any) -> np.ndarray:
        """Between the cities at these places."""
        measure = _euclidean if self.metric is None else METRICS[self.metric]
        return measure(self.points[first], self.points[second])

    def length(self, tour: np.ndarray) -> float:
        return float(self.distances(tour, np.roll(tour, -1)).sum())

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


def checked(given: Any) -> Cities:
    """A user's coordinates as an instance, whose labels are their rows."""
    if isinstance(given, Cities):
        return given
    try:
        points = np.array(as_array(given) if isinstance(given, Tensor) else given, float)
    except (TypeError, ValueError):
        raise InputError(f"A TSP needs a pair of numbers for each city: {given!r:.60}.") from None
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
    own = rng.choice(groups, count, p=rng.dirichlet(np.full(groups, 2)))
    centres, gathered = rng.random((groups, 2)) * box, rng.random(count) < rng.uniform(0.7, 1.1)
    if kind == 1:
        spread = np.exp(rng.uniform(np.log(0.015), np.log(0.15), (groups, 1)))
        points[gathered] = rng.normal(centres[own], spread[own])[gathered]
    elif kind == 2:
        side = int(np.ceil(np.sqrt(count * rng.uniform(1.1, 4))))
        cells = np.stack(np.divmod(rng.choice(side**2, count, replace=False), side), 1)
        points = (cells + rng.normal(0, rng.choice([0.001, 0.15]), (count, 2))) * box / side
    elif kind == 3:
        along = np.eye(2)[rng.integers(2, size=groups)] * rng.uniform(0.2, 0.8, (groups, 1))
        points[gathered] = (centres[own] + along[own] * rng.uniform(-0.5, 0.5, (count, 1)))[
            gathered
        ]
    return Cities(points, range(count))
