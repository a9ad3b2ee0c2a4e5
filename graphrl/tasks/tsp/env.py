"""The dynamics of the travelling salesman problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.instances import Size, draw_size, size_range
from graphrl.tasks.tsp import reference, state
from graphrl.tasks.tsp.instances import Cities, CitiesLike, checked, generate, read

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_MOST_REBUILT = 100


class TSP(BatchedGraphEnv, Problem, HasBaseline):
    """From a random city, visit all others and return, on the shortest way.

    The graph holds the 20 nearest unvisited cities, the current one and the first. Its frame is
    centred on the current city, scaled to those 20 and turned to the first, so that maps of any
    size and unit look alike. The context sums up the other cities, in eight directions.

    A step costs its length, where the longer side of the map is 1. The extra ``tour`` is the
    length of the finished tour in the instance's own units. An instance is ``[cities, 2]``
    coordinates.

    Args:
        cities: the size of the random maps, or an inclusive range of sizes.
        num_envs: the number of instances.
        device: where the observations go. The env computes on the CPU.

    Examples:
        >>> gr.solve(TSP.baseline, TSP, [[0, 0], [3, 0], [3, 4], [0, 4]]).objective
        14.0
    """

    random_starts = True
    independent_instances = True
    baseline = staticmethod(reference.nearest_city)

    def __init__(
        self, cities: Size = 50, *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        spec = GraphSpec(
            nodes={"x": state.NODE_WIDTH, "on_offer": Binary(1, dtype=torch.bool)},
            edges={"step": state.EDGE_WIDTH},
            context={"outlook": state.OUTLOOK_WIDTH},
        )
        extras = {"tour": 1, "ahead": state.CHOICES}
        action = SelectNode(mask="on_offer")
        super().__init__(spec, action=action, num_envs=num_envs, extras=extras, device=device)
        self._sizes = size_range(cities, "cities", 2)
        self._tours = state.Tours(num_envs)

    def new_episodes(self, which: Tensor, instances: Sequence[CitiesLike] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                cities = generate(self.rng, draw_size(self.rng, self._sizes))
            else:
                cities = checked(instances[place])
            kept = self.rng.integers(len(cities), size=1) if cities.kept is None else cities.kept
            self._tours.load(number, cities, kept)

    def observe(self) -> Observation:
        tours = self._tours
        graph, self._offered = state.look(tours)
        self._first_rows = np.searchsorted(graph["batch"], np.arange(self.num_envs))
        extras = {"tour": tours.lengths.clip(max=1e38), "ahead": tours.good_steps_to(self._offered)}
        return Observation(graph, extras=extras)

    def act(self, action: Tensor) -> Outcome:
        tours, numbers = self._tours, np.arange(self.num_envs)
        city = self._offered[numbers, action.cpu().numpy() - self._first_rows]
        start, end, goal = tours.plane[numbers, [tours.here(), city, tours.goal()]]
        ended = tours.visit(city)
        return Outcome(reward=-abs(end - start) - ended * abs(goal - end), terminated=ended)

    def read_instance(self, path: StrPath) -> Cities:
        return read(Path(path))

    def instance_size(self, instance: CitiesLike) -> int:
        return max(len(checked(instance)), 1000)  # a small map's view is as costly as a large one's

    def episode_cost(self, index: int, episode_return: float) -> float:
        return float(self._tours.lengths[index])

    def current_solution(self, index: int) -> list[int]:
        places, labels = self._tours.so_far(index), self._tours.cities[index].labels
        return [labels[place] for place in np.roll(places, -places.argmin()).tolist()]

    def check_solution(self, instance: CitiesLike, solution: list[int]) -> float:
        return reference.check(checked(instance), solution)

    def partial_instance(
        self, instance: CitiesLike, solution: list[int], rng: np.random.Generator
    ) -> Cities:
        """The tour without a random stretch, which is walked in a random direction."""
        cities = checked(instance)
        tour = np.roll(reference.places_of(cities, solution), rng.integers(len(cities)))
        dropped = min(round(np.exp(rng.uniform(np.log(4), np.log(_MOST_REBUILT)))), len(tour) - 1)
        return replace(cities, kept=tour[:: rng.choice([1, -1])][dropped:])

    def baseline_solution(self, instance: CitiesLike, samples: int | None, seed: int) -> list[int]:
        cities = checked(instance)
        tour = reference.two_opt(cities, reference.farthest_insertion(cities))
        return [cities.labels[place] for place in tour.tolist()]

    def draw_solution(self, instance: CitiesLike, solution: list[int], axes: Axes) -> None:
        cities = checked(instance)
        x, y = cities.points[reference.places_of(cities, solution)[[*range(len(cities)), 0]]].T
        if cities.metric == "GEO":  # latitude comes first
            x, y = y, x
        axes.plot(x, y, marker="o", markersize=3, linewidth=1, markerfacecolor="black", mew=0)
        axes.set(title=f"length {reference.check(cities, solution):,.10g}", aspect="equal")
