"""The checker, farthest insertion and 2-opt, and tours from PyVRP for imitation."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import torch
from tensordict import TensorDictBase

from graphrl.errors import InputError, needs
from graphrl.tasks.tsp.instances import Cities, CitiesLike, checked, generate

if TYPE_CHECKING:  # PyVRP is optional
    from pyvrp import ProblemData, Solution

_USES, _REMEMBERED = 16, 2000
_ITERATIONS_A_CITY, _HISTORY = 3, 10


def places_of(cities: Cities, tour: Sequence[int]) -> np.ndarray:
    """Raises unless ``tour`` has each label once."""
    place = {label: number for number, label in enumerate(cities.labels)}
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


def solved_tours(
    rng: np.random.Generator, instances: Sequence[CitiesLike] | None = None
) -> Iterator[Cities]:
    """Instances of :class:`TSP` that know a short tour, for :func:`tour_expert`. Needs PyVRP.

    Solving is slow, so each tour serves 16 episodes, which follow random stretches of it.
    So validate on other instances than these.

    Args:
        rng: ``train`` passes this, when it gets the function as ``instances``.
        instances: the coordinates to solve. By default they are random maps of 30 to 100 cities.

    Examples:
        >>> from functools import partial
        >>> from graphrl.tasks import TSP, tour_expert
        >>> tours = partial(solved_tours, instances=[np.random.default_rng(0).random((10, 2))])
        >>> imitation = gr.Imitation(expert=tour_expert, frames_per_batch=16)
        >>> run = gr.train(TSP, imitation, frames=16, instances=tours, validations=0)
    """
    if instances is None:
        maps = (generate(rng, int(rng.integers(30, 101))) for _ in count())
    else:
        maps = (checked(instances[place]) for place in rng.permutation(len(instances)).tolist())
    solved: deque[Cities] = deque(maxlen=_REMEMBERED)
    for cities in maps:
        solved.append(replace(cities, good_tour=short_tour(cities, int(rng.integers(2**31)))))
        for use in range(_USES):
            known = solved[int(rng.integers(len(solved))) if use else -1]
            assert known.good_tour is not None
            tour = np.roll(known.good_tour, rng.integers(len(known)))[:: rng.choice([1, -1])]
            kept = 1 if rng.random() < 0.5 else rng.integers(1, len(known))
            yield replace(known, good_tour=tour, kept=tour[:kept])


def short_tour(cities: Cities, seed: int) -> np.ndarray:
    with needs("pyvrp"):
        import pyvrp
        from pyvrp.stop import MaxIterations

    # From a random tour, so short a search can stay 15% too long.
    data, start = routing_problem(cities, two_opt(cities, farthest_insertion(cities)))
    stop = MaxIterations(_ITERATIONS_A_CITY * len(cities))
    # Its default accepts worse tours for longer than this search lasts.
    settings = pyvrp.SolveParams(pyvrp.IteratedLocalSearchParams(history_length=_HISTORY))
    options = {"collect_stats": False, "params": settings, "initial_solution": start}
    return two_opt(cities, tour_of(pyvrp.solve(data, stop, seed, **options).best))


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


def tour_expert(tensordict: TensorDictBase) -> TensorDictBase:
    """For ``Imitation``: follows the tour of an instance from :func:`solved_tours`.

    Returns:
        The same steps, with the row of the next city as the ``"action"`` of each.

    Examples:
        >>> imitation = gr.Imitation(expert=tour_expert)
    """
    ahead = tensordict["ahead"]
    if (ahead[..., 0] < 0).any():
        raise InputError("tour_expert knows no tour here. Train with instances=solved_tours.")
    return tensordict.set("action", ahead.argmin(-1))
