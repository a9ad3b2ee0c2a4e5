"""Tours from PyVRP, for imitation."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from graphrl.errors import InputError
from graphrl.extras import needs
from graphrl.tasks.tsp.instances import Cities, checked, generate
from graphrl.tasks.tsp.reference import farthest_insertion, two_opt

_USES, _REMEMBERED = 16, 2000
_ITERATIONS_A_CITY, _HISTORY = 3, 10


def solved_tours(rng: np.random.Generator, instances: Sequence[Any] | None = None) -> Iterator[Any]:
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
            own = solved[int(rng.integers(len(solved))) if use else -1]
            assert own.good_tour is not None
            tour = np.roll(own.good_tour, rng.integers(len(own)))[:: rng.choice([1, -1])]
            kept = 1 if rng.random() < 0.5 else rng.integers(1, len(own))
            yield replace(own, good_tour=tour, kept=tour[:kept])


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


def routing_problem(cities: Cities, tour: np.ndarray) -> tuple[Any, Any]:
    """PyVRP's form of the cities, and of a tour that starts in the first."""
    import pyvrp

    plane = cities.plane * 100_000  # it takes whole numbers
    distances = abs(plane[:, None] - plane).round().astype(np.int64)
    data = pyvrp.ProblemData(
        locations=[pyvrp.Location(point.real, point.imag) for point in plane],
        clients=[pyvrp.Client(place) for place in range(1, len(plane))],
        depots=[pyvrp.Depot(0)],
        vehicle_types=[pyvrp.VehicleType(1)],
        distance_matrices=[distances],
        duration_matrices=[np.zeros_like(distances)],
    )
    return data, pyvrp.Solution(data, [(tour[1:] - 1).tolist()])  # clients count from 0


def tour_of(solution: Any) -> np.ndarray:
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
