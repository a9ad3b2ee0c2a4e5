"""The checker, farthest insertion and 2-opt, and tours from PyVRP for imitation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from tensordict import TensorDictBase

from graphrl.errors import needs
from graphrl.tasks.tsp.instances import Cities, CitiesLike, checked, generate

if TYPE_CHECKING:  # PyVRP is optional
    from pyvrp import ProblemData, Solution

_ITERATIONS_A_CITY, _HISTORY = 3, 10


def places_of(cities: Cities, tour: Sequence[int]) -> np.ndarray:
    """Raises unless ``tour`` has each label once."""
    place = cities.place_of
    if len(tour) != len(place) or set(tour) != place.keys():
        raise ValueError("A tour must list each city once.")
    return np.array([place[label] for label in tour])


def check(cities: Cities, tour: Sequence[int]) -> float:
    """The length of a closed tour, which is an int for TSPLIB's distances."""
    length = cities.length(places_of(cities, tour))
    return length if cities.metric is None or length % 1 else int(length)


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


def random_map(rng: np.random.Generator) -> Cities:
    """An instance of :class:`TSP` with 30 to 100 cities, for ``train``'s ``instances``.

    Examples:
        >>> 30 <= len(random_map(np.random.default_rng(0))) <= 100
        True
    """
    return generate(rng, int(rng.integers(30, 101)))


def short_tour(instance: CitiesLike) -> list[int]:
    """A short tour from PyVRP, for ``Imitation(solutions=short_tour)``.

    Examples:
        >>> from graphrl.tasks import TSP
        >>> imitation = gr.Imitation(solutions=short_tour, frames_per_batch=16)
        >>> maps = [np.random.default_rng(0).random((10, 2))]
        >>> run = gr.train(TSP, imitation, frames=16, instances=maps, validations=0)
    """
    with needs("pyvrp"):
        import pyvrp
        from pyvrp.stop import MaxIterations

    cities = checked(instance)
    # From a random tour, so short a search can stay 15% too long.
    data, start = routing_problem(cities, two_opt(cities, farthest_insertion(cities)))
    stop = MaxIterations(_ITERATIONS_A_CITY * len(cities))
    # Its default accepts worse tours for longer than this search lasts.
    settings = pyvrp.SolveParams(pyvrp.IteratedLocalSearchParams(history_length=_HISTORY))
    options = {"collect_stats": False, "params": settings, "initial_solution": start}
    tour = two_opt(cities, tour_of(pyvrp.solve(data, stop, **options).best))
    return [cities.labels[place] for place in tour.tolist()]


def routing_problem(cities: Cities, tour: np.ndarray) -> tuple[ProblemData, Solution]:
    """PyVRP's form of the cities, and of a tour that starts in the first."""
    import pyvrp

    plane = cities.plane * 100_000  # it takes whole numbers
    matrix = cities.scaled_matrix
    lengths = abs(plane[:, None] - plane) if matrix is None else matrix * 100_000
    distances = lengths.round().astype(np.int64)
    data = pyvrp.ProblemData(
        locations=[pyvrp.Location(point.real, point.imag) for point in plane],
        clients=[pyvrp.Client(place) for place in range(1, len(plane))],
        depots=[pyvrp.Depot(0)],
        vehicle_types=[pyvrp.VehicleType(1)],
        distance_matrices=[distances],
        duration_matrices=[np.zeros_like(distances)],
    )
    return data, pyvrp.Solution(data, [(tour[1:] - 1).tolist()])  # clients count from 0


def tour_of(solution: Solution) -> np.ndarray:
    (route,) = solution.routes()
    return np.array([0, *(visit.idx + 1 for visit in route if visit.is_client())])
