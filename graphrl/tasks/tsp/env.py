"""The dynamics of the travelling salesman problem."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.inference.play import Policy
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.sizes import Size, draw_size, size_range
from graphrl.tasks.solution import Solution, solve_with_task
from graphrl.tasks.tsp import reference, view
from graphrl.tasks.tsp.instances import Cities, checked, generate
from graphrl.tasks.tsp.tsplib import read

if TYPE_CHECKING:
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
        >>> TSP.solve(TSP.baseline, [[0, 0], [3, 0], [3, 4], [0, 4]]).objective
        14.0
    """

    random_starts = True
    baseline = staticmethod(reference.nearest_city)

    def __init__(
        self, cities: Size = 50, *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        spec = GraphSpec(
            nodes={"x": view.NODE_WIDTH, "on_offer": Binary(1, dtype=torch.bool)},
            edges={"step": view.EDGE_WIDTH},
            context={"outlook": view.OUTLOOK_WIDTH},
        )
        extras = {"tour": 1, "ahead": view.CHOICES}
        action = SelectNode(mask="on_offer")
        super().__init__(spec, action=action, num_envs=num_envs, extras=extras, device=device)
        self._sizes = size_range(cities, "cities", 2)
        self._cities: dict[int, Cities] = {}
        self._visited, self._counts = np.zeros((2, num_envs), np.int64)
        self._lengths = np.zeros(num_envs)
        # By instance and city. _turn is a city's place in the good tour, or -1.
        self._plane = np.zeros((num_envs, view.CHOICES), complex)
        self._left = np.zeros(self._plane.shape, bool)
        self._tour, self._turn = np.zeros((2, *self._plane.shape), np.int64)

    def new_episodes(self, which: Tensor, instances: Sequence[Any] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                cities = generate(self.rng, draw_size(self.rng, self._sizes))
            else:
                cities = checked(instances[place])
            self._load(number, cities)

    def _load(self, number: int, cities: Cities) -> None:
        count = len(cities)
        if (more := count - self._plane.shape[1]) > 0:
            for name in ("_plane", "_left", "_tour", "_turn"):
                setattr(self, name, np.pad(getattr(self, name), ((0, 0), (0, more))))
        kept = self.rng.integers(count, size=1) if cities.kept is None else cities.kept
        self._cities[number], self._counts[number], self._lengths[number] = cities, count, 0
        self._plane[number, :count] = cities.plane
        self._tour[number, : len(kept)], self._visited[number] = kept, len(kept)
        self._left[number] = np.arange(self._left.shape[1]) < count
        self._left[number, kept] = False
        self._turn[number] = -1
        if cities.good_tour is not None:
            self._turn[number, cities.good_tour] = np.arange(count)

    def _here(self) -> np.ndarray:
        return self._tour[np.arange(self.num_envs), self._visited - 1]

    def observe(self) -> Observation:
        here = self._here()
        graph, self._offered = view.look(self._plane, self._left, here, self._tour[:, 0])
        self._first_rows = np.searchsorted(graph["batch"], np.arange(self.num_envs))
        # How many steps of the good tour lead to each city on offer.
        now = np.take_along_axis(self._turn, here[:, None], 1)
        ahead = (np.take_along_axis(self._turn, self._offered, 1) - now) % self._counts[:, None]
        ahead = np.where(now < 0, -1, np.where(self._offered < 0, self._counts[:, None], ahead))
        return Observation(graph, extras={"tour": self._lengths.clip(max=1e38), "ahead": ahead})

    def act(self, action: Tensor) -> Outcome:
        tours, here = np.arange(self.num_envs), self._here()
        city = self._offered[tours, action.cpu().numpy() - self._first_rows]
        self._tour[tours, self._visited] = city
        self._left[tours, city] = False
        self._visited += 1
        ended = self._visited == self._counts
        for number in ended.nonzero()[0].tolist():
            self._lengths[number] = self._cities[number].length(self._places(number))
        start, end, goal = (self._plane[tours, own] for own in (here, city, self._tour[:, 0]))
        return Outcome(reward=-abs(end - start) - ended * abs(goal - end), terminated=ended)

    def _places(self, index: int) -> np.ndarray:
        return self._tour[index, : self._visited[index]]

    def read_instance(self, path: Path) -> Cities:
        return read(path)

    def instance_size(self, instance: Any) -> int:
        return max(len(checked(instance)), 1000)  # a small map's view is as costly as a large one's

    def episode_cost(self, index: int, episode_return: float) -> float:
        return float(self._lengths[index])

    def current_solution(self, index: int) -> list[Any]:
        places, labels = self._places(index), self._cities[index].labels
        return [labels[place] for place in np.roll(places, -places.argmin()).tolist()]

    def check_solution(self, instance: Any, solution: list[Any]) -> float:
        return reference.check(checked(instance), solution)

    def partial_instance(self, instance: Any, solution: list[Any], rng: np.random.Generator) -> Any:
        """The tour without a random stretch, which is walked in a random direction."""
        cities = checked(instance)
        tour = np.roll(reference.places_of(cities, solution), rng.integers(len(cities)))
        dropped = min(round(np.exp(rng.uniform(np.log(4), np.log(_MOST_REBUILT)))), len(tour) - 1)
        return replace(cities, kept=tour[:: rng.choice([1, -1])][dropped:])

    def baseline_solution(self, instance: Any, samples: int | None, seed: int) -> list[Any]:
        cities = checked(instance)
        tour = reference.two_opt(cities, reference.farthest_insertion(cities))
        return [cities.labels[place] for place in tour.tolist()]

    def draw_solution(self, instance: Any, solution: list[Any], axes: Axes) -> None:
        cities = checked(instance)
        x, y = cities.points[reference.places_of(cities, solution)[[*range(len(cities)), 0]]].T
        if cities.metric == "GEO":  # latitude comes first
            x, y = y, x
        axes.plot(x, y, marker="o", markersize=3, linewidth=1, markerfacecolor="black", mew=0)
        axes.set(title=f"length {reference.check(cities, solution):,.10g}", aspect="equal")

    @classmethod
    def solve(
        cls,
        policy: Policy,
        instance: Any,
        *,
        samples: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
    ) -> Solution:
        """The cities of a tour in order, beside the length of farthest insertion with 2-opt.

        Args:
            policy: a policy for this env.
            instance: ``[cities, 2]`` coordinates, whose labels are their rows, or a TSPLIB file.
            samples: keep the best tour from this many random first cities. None is one.
            seconds: in place of ``samples``, rebuild stretches of the best tour for this long.
            seed: seeds the first cities and the stretches.
        """
        is_file = isinstance(instance, str | os.PathLike)
        cities = read(Path(instance)) if is_file else checked(instance)
        return solve_with_task(cls, [len(cities)], policy, cities, samples, seed, seconds)
