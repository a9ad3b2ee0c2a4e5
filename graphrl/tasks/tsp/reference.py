"""The checker, farthest insertion and 2-opt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from graphrl.tasks.tsp.instances import Cities


def places_of(cities: Cities, tour: Sequence[Any]) -> np.ndarray:
    """Raises unless ``tour`` has each label once."""
    place = {label: number for number, label in enumerate(cities.labels)}
    if len(tour) != len(place) or set(tour) != place.keys():
        raise ValueError("A tour must list each city once.")
    return np.array([place[label] for label in tour])


def check(cities: Cities, tour: Sequence[Any]) -> float:
    """The length of a closed tour, which is an int for TSPLIB's distances."""
    length = cities.length(places_of(cities, tour))
    return length if cities.metric is None else int(length)


def farthest_insertion(cities: Cities) -> np.ndarray:
    """Insert the city that is farthest from the tour where it adds least, until none is left."""
    everyone = np.arange(len(cities))
    tour, gap = np.array([0]), cities.distances(0, everyone)
    while len(tour) < len(cities):
        gap[tour] = -1
        city, following = int(gap.argmax()), np.roll(tour, -1)
        away = cities.distances(city, everyone)
        added = away[tour] + away[following] - cities.distances(tour, following)
        tour, gap = np.insert(tour, added.argmin() + 1, city), np.minimum(gap, away)
    return tour


def two_opt(cities: Cities, start: np.ndarray) -> np.ndarray:
    """Reverse a stretch of the tour for as long as one makes it shorter."""
    tour, least, improved = start.copy(), 1e-12 * cities.length(start), True
    while improved:
        improved = False
        for first in range(len(tour) - 2):
            (a, b), c = tour[first : first + 2], tour[first + 2 :]
            d = np.append(c[1:], tour[0])
            gain = cities.distances(a, b) + cities.distances(c, d)
            gain -= cities.distances(a, c) + cities.distances(b, d)
            if gain.max() > least:
                stretch = slice(first + 1, first + 3 + gain.argmax())
                tour[stretch], improved = tour[stretch][::-1], True
    return tour


def nearest_city(tensordict: TensorDictBase) -> TensorDictBase:
    """Go to the nearest city, which is the first row of each graph."""
    return tensordict.set("action", torch.zeros_like(tensordict["done"][..., 0], dtype=torch.int64))
