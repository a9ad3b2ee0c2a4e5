"""Unfinished tours, and their graph: the nearest cities in full, and a summary of the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import HasBaseline, Observation, Outcome, Problem
from graphrl.ragged.kernels import Array, compiled
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graphs import Size, Sizes
from graphrl.tasks.tsp import reference
from graphrl.tasks.tsp.instances import Cities, CitiesLike, checked, generate, read

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_MOST_REBUILT = 100
CHOICES = 20
_TREE_WIDTH, _SECTORS = 8, 8
_NEIGHBOURS, _MOST_IN_TREE = 6, 150
_FAR = 1e3


class TSP(BatchedGraphEnv, Problem, HasBaseline):
    """From a random city, visit all others and return, on the shortest way.

    The graph holds the 20 nearest unvisited cities, the current one and the first. Its frame is
    centred on the current city, scaled to those 20 and turned to the first, so that maps of any
    size and unit look alike. The context sums up the other cities, in eight directions.

    An instance is ``[cities, 2]`` coordinates. A step costs its length, where the longer side of
    the map is 1, or the longest distance of a file's matrix. The extra ``tour`` is the length of
    the finished tour in the instance's own units.

    The action is one of the 20 cities, and ``baseline`` takes the nearest. Each node has edges from
    its six nearest, and the frame is mirrored so that most cities lie on one side. The goal is the
    first city, and the unvisited cities outside the graph are hidden. The tree is the minimum
    spanning tree of the goal, which is its root, the current city and the 150 nearest unvisited
    ones. The fields have these columns, most on a compressed scale:

    - node ``x``, 12 columns on its place: two coordinates; the distance from the current city, and
      its logarithm; how much further it is from the goal than the current city; its distance to the
      goal; its distance to the nearest of the next 20 hidden cities; the number of hidden cities in
      its direction; one over its row, from 1; whether it is the current city; whether it is the
      goal; its distance to the nearest shown city. The rows are the cities on offer, nearest first,
      and then the current city and the goal, which count as rows 21 and 22.
    - node ``x``, 8 more on the tree: the length of the edge to its parent; its degree; the size and
      the length of its subtree; whether it is on the way from the current city to the goal; where
      its branch leaves that way; how far out on the branch it is; the size of the branch.
    - node ``on_offer``: whether it can be chosen.
    - edge ``step``: the vector from the target to the source; its length, and the logarithm of
      that; whether the target is the source's parent in the tree; whether it is its child.
    - context ``outlook``: the number of hidden cities in each of eight directions; the eight first
      and then the eight second coordinates of their mean places; the distance to the goal; the
      number ``n`` of cities left; whether ``n <= 20``; ``1 / (1 + n)``; the distance to a hidden
      city, as in ``x``, from the goal and from the current city.

    Args:
        cities: the size of the random maps, or an inclusive range of sizes.
        num_envs: the number of instances.
        device: where the observations go. The env computes on the CPU.

    Examples:
        >>> gr.solve(TSP.baseline, TSP, [[0, 0], [3, 0], [3, 4], [0, 4]]).objective
        14.0
    """

    minimize = random_starts = True
    independent_instances = True
    baseline = staticmethod(reference.nearest_city)

    def __init__(
        self, cities: Size = 50, *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        spec = GraphSpec(
            nodes={"x": 12 + _TREE_WIDTH, "on_offer": Binary(1, dtype=torch.bool)},
            edges={"step": 6},
            context={"outlook": 3 * _SECTORS + 6},
        )
        action, extras = SelectNode(mask="on_offer"), {"tour": 1}
        super().__init__(spec, action=action, num_envs=num_envs, extras=extras, device=device)
        self._sizes = Sizes(cities, "cities", 2)
        self._tours = Tours(num_envs)
        self._turns: dict[int, np.ndarray] = {}

    def new_episodes(self, which: Tensor, instances: Sequence[CitiesLike] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                cities = generate(self.rng, self._sizes.draw(self.rng))
            else:
                cities = checked(instances[place])
            kept = self.rng.integers(len(cities), size=1) if cities.kept is None else cities.kept
            self._tours.load(number, cities, kept)
            self._turns.pop(number, None)

    def observe(self) -> Observation:
        tours = self._tours
        graph, self._offered = _look(tours)
        self._first_rows = np.searchsorted(graph["batch"], np.arange(self.num_envs))
        return Observation(graph, extras={"tour": tours.lengths.clip(max=1e38)})

    def act(self, action: Tensor) -> Outcome:
        tours, numbers = self._tours, np.arange(self.num_envs)
        city = self._offered[numbers, action.cpu().numpy() - self._first_rows]
        step, way_home = tours.costs(tours.here(), city), tours.costs(city, tours.goal())
        ended = tours.visit(city)
        return Outcome(reward=-step - ended * way_home, terminated=ended)

    def read_instance(self, path: StrPath) -> Cities:
        return read(Path(path))

    def instance_size(self, instance: CitiesLike) -> int:
        return max(len(checked(instance)), 1000)  # a small map's view is as costly as a large one's

    def current_solution(self, index: int) -> list[int]:
        places, labels = self._tours.so_far(index), self._tours.cities[index].labels
        return [labels[place] for place in np.roll(places, -places.argmin()).tolist()]

    def check_solution(self, instance: CitiesLike, solution: list[int]) -> float:
        return reference.check(checked(instance), solution)

    def cut_part(
        self, instance: CitiesLike, solution: list[int], rng: np.random.Generator
    ) -> tuple[Cities, list[int]]:
        """A random stretch, in a random direction. Its tours go from its first city to its last."""
        count = min(round(np.exp(rng.uniform(np.log(6), np.log(_MOST_REBUILT)))), len(solution))
        turns = rng.integers(len(solution)) + rng.choice([1, -1]) * np.arange(count)
        stretch = [solution[turn] for turn in (turns % len(solution)).tolist()]
        kept = np.array([count - 1, 0]) if count > 2 else None
        return replace(checked(instance).only(stretch), kept=kept), stretch

    def paste_part(
        self, instance: CitiesLike, solution: list[int], part: Cities, part_solution: list[int]
    ) -> list[int] | None:
        for tour in (solution, solution[::-1]):
            first = tour.index(part_solution[0])
            tour, count = tour[first:] + tour[:first], len(part)
            if set(tour[:count]) == set(part_solution) and tour[count - 1] == part_solution[-1]:
                return part_solution + tour[count:]
        return None

    def action_towards(self, index: int, solution: list[int]) -> int:
        """Of the cities on offer, the one that comes soonest in this tour."""
        if index not in self._turns:
            self._turns[index] = reference.places_of(self._tours.cities[index], solution).argsort()
        turns, offered = self._turns[index], self._offered[index]
        ahead = turns[offered[offered >= 0]] - turns[self._tours.so_far(index)[-1]]
        return int((ahead % len(turns)).argmin())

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


class Tours:
    """A batch of maps, padded to one size, with the tour so far on each.

    Attributes:
        plane: ``[tours, cities]`` complex places.
        left: the same shape: whether a city is unvisited.
        lengths: that of each finished tour in its instance's units, and 0 until then.
    """

    def __init__(self, count: int) -> None:
        self.cities: dict[int, Cities] = {}
        self.lengths = np.zeros(count)
        self.plane = np.zeros((count, CHOICES), complex)
        self.left = np.zeros(self.plane.shape, bool)
        self._visited, self._counts = np.zeros((2, count), np.int64)
        self._order = np.zeros(self.plane.shape, np.int64)  # the cities, as they were visited

    def load(self, number: int, cities: Cities, kept: np.ndarray) -> None:
        """Start a tour with the cities at the places ``kept``."""
        count = len(cities)
        if (more := count - self.plane.shape[1]) > 0:
            tables = self.plane, self.left, self._order
            self.plane, self.left, self._order = (
                np.pad(table, ((0, 0), (0, more))) for table in tables
            )
        self.cities[number], self._counts[number], self.lengths[number] = cities, count, 0
        self.plane[number, :count] = cities.plane
        self._order[number, : len(kept)], self._visited[number] = kept, len(kept)
        self.left[number] = np.arange(self.left.shape[1]) < count
        self.left[number, kept] = False

    def here(self) -> np.ndarray:
        return self._order[np.arange(len(self._order)), self._visited - 1]

    def goal(self) -> np.ndarray:
        return self._order[:, 0]

    def costs(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Of one way in each tour: by the instance's matrix if it has one, or else on the plane."""
        tours = np.arange(len(start))
        costs = abs(self.plane[tours, end] - self.plane[tours, start])
        for number, cities in self.cities.items():
            if cities.scaled_matrix is not None:
                costs[number] = cities.scaled_matrix[start[number], end[number]]
        return costs

    def so_far(self, number: int) -> np.ndarray:
        return self._order[number, : self._visited[number]]

    def visit(self, city: np.ndarray) -> np.ndarray:
        """Go to one city in each tour. Returns which tours that ends."""
        tours = np.arange(len(city))
        self._order[tours, self._visited] = city
        self.left[tours, city] = False
        self._visited += 1
        ended = self._visited == self._counts
        for number in ended.nonzero()[0].tolist():
            self.lengths[number] = self.cities[number].length(self.so_far(number))
        return ended


def _look(batch: Tours) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The mega-graph of some tours, and for each the cities on offer, with -1 for none."""
    plane, left, here, goal = batch.plane, batch.left, batch.here(), batch.goal()
    tours = np.arange(len(plane))
    offset = plane - plane[tours, here, None]
    distance = np.where(left, abs(offset), np.inf)
    order = distance.argsort(1)[:, : max(min(left.sum(1).max(), _MOST_IN_TREE), CHOICES)]
    reach = np.take_along_axis(distance, order, 1)
    offered, hidden = np.isfinite(reach[:, :CHOICES]), left.copy()
    np.put_along_axis(hidden, order[:, :CHOICES], False, 1)
    radius = np.where(offered, reach[:, :CHOICES], 0).max(1, keepdims=True).clip(min=1e-9)
    framed = _in_frame(offset / radius, left, goal)

    # The rows of a graph are the cities on offer, the current one and the goal.
    shown = np.pad(offered, ((0, 0), (0, 2)), constant_values=True)
    cities = np.column_stack([order[:, :CHOICES], here, goal])
    place, home = np.take_along_axis(framed, cities, 1), framed[tours, goal, None]
    beyond = np.where(np.isfinite(reach), np.take_along_axis(framed, order, 1), _FAR)[:, CHOICES:]
    to_hidden = abs(place[:, :, None] - beyond[:, None, :CHOICES]).min(2, initial=_FAR)
    in_tree = np.hstack([shown, np.isfinite(reach[:, CHOICES:])])
    parent, of_tree = _describe_trees(np.hstack([place, beyond]), in_tree, CHOICES, CHOICES + 1)
    counts, centres = _sectors(framed, hidden)
    near, role = _squashed(place), np.broadcast_to(np.arange(CHOICES + 2), place.shape)
    columns = [
        near.real,
        near.imag,
        abs(near),
        np.log(abs(place).clip(0.01, 100)) / 2,
        (abs(place - home) - abs(home)).clip(-1, 1),
        np.log1p(abs(place - home).clip(max=_FAR)),
        np.tanh(to_hidden / 2),
        np.log1p(np.take_along_axis(counts, _sector_of(place), 1)).clip(max=4) / 2,
        1 / (1 + role),
        role == CHOICES,
        role == CHOICES + 1,
    ]
    (tour, source, target), spacing = _nearest_edges(near, shown)
    x = np.dstack([*columns, spacing, of_tree[:, : CHOICES + 2]])[shown]
    row = shown.cumsum().reshape(shown.shape) - 1
    step = near[tour, source] - near[tour, target]
    of_edges = [step.real, step.imag, abs(step), np.log(abs(step) + 0.01) / 2]
    of_edges += [parent[tour, source] == target, parent[tour, target] == source]  # is in the tree
    of_sectors = [np.log1p(counts).clip(max=4) / 2, centres.real, centres.imag]
    graph = {
        "x": x,
        "on_offer": (role < CHOICES)[shown],
        "edge_index": np.stack([row[tour, source], row[tour, target]]),
        "step": np.stack(of_edges, -1),
        "outlook": np.hstack(of_sectors + _outlook(left, home, to_hidden)),
        "batch": shown.nonzero()[0],
    }
    return graph, np.where(offered, order[:, :CHOICES], -1)


def _outlook(left: np.ndarray, home: np.ndarray, to_hidden: np.ndarray) -> list[np.ndarray]:
    remaining = left.sum(1, keepdims=True)
    return [
        _squashed(home).real,
        np.log1p(remaining).clip(max=5) / 2,
        remaining <= CHOICES,
        1 / (1 + remaining),
        np.tanh(to_hidden[:, -1:] / 2),  # from the goal
        np.tanh(to_hidden[:, -2:-1] / 2),  # from the current city
    ]


def _in_frame(offset: np.ndarray, left: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Turned so that the goal lies to the right, and mirrored so that most cities lie above."""
    centre = np.where(left, offset, 0).sum(1, keepdims=True)
    heading = np.take_along_axis(offset, goal[:, None], 1)
    turn = np.exp(-1j * np.angle(np.where(heading == 0, centre, heading)))
    turned = offset * turn
    # On the first step the centre itself is the heading, so the side comes from the skew.
    side = (np.where(left, turned.imag, 0) ** np.where(heading == 0, 3, 1)).sum(1, keepdims=True)
    return np.where(side < 0, turned.conj(), turned)


def _squashed(place: np.ndarray) -> np.ndarray:
    """Past the cities on offer, a distance counts by its logarithm."""
    size = abs(place).clip(min=1)
    return place / size * (1 + np.log(size).clip(max=3))


def _sector_of(place: np.ndarray) -> np.ndarray:
    return np.rint(np.angle(place) * _SECTORS / (2 * np.pi)).astype(np.int64) % _SECTORS


def _sectors(framed: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number and the mean place of the hidden cities in each direction."""
    place, size = framed[hidden], len(framed) * _SECTORS
    cell, near = hidden.nonzero()[0] * _SECTORS + _sector_of(place), _squashed(place)
    counts = np.bincount(cell, minlength=size)
    total = np.bincount(cell, near.real, size) + 1j * np.bincount(cell, near.imag, size)
    centres = total / counts.clip(min=1) / 2
    return counts.reshape(-1, _SECTORS), centres.reshape(-1, _SECTORS)


def _nearest_edges(
    place: np.ndarray, shown: np.ndarray
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Edges to each row from its nearest, as (tour, source, target), and its shortest length."""
    apart = abs(place[:, :, None] - place[:, None])
    apart[~(shown[:, :, None] & shown[:, None]) | np.eye(place.shape[1], dtype=bool)] = np.inf
    nearest = apart.argsort(2)[:, :, :_NEIGHBOURS]
    lengths = np.take_along_axis(apart, nearest, 2)
    tour, target, rank = np.isfinite(lengths).nonzero()
    return (tour, nearest[tour, target, rank], target), lengths[:, :, 0].clip(max=2)


@compiled
def _describe_trees(places: Array, real: Array, here: int, goal: int) -> tuple[Array, Array]:
    """Each city's parent in the minimum spanning tree from ``goal``, and its features.

    The tree shows pockets and dead ends among the cities that are left.
    ``places`` is ``[tours, cities]`` and complex. The trunk is the way from ``here`` to ``goal``.
    """
    parents = np.full(places.shape, -1)
    features = np.zeros((*places.shape, _TREE_WIDTH))
    for tour in range(len(places)):
        parent, count = parents[tour], places.shape[1]
        order, length = _grow(places[tour], real[tour], goal, parent)
        degree, below, weight = np.zeros(count), np.ones(count), np.zeros(count)
        for city in order[:0:-1]:
            degree[city] += 1
            degree[parent[city]] += 1
            below[parent[city]] += below[city]
            weight[parent[city]] += weight[city] + length[city]
        # How far along the trunk a city's branch leaves it, and how far out on that it is.
        along, out, branch = np.full(count, -1.0), np.zeros(count), np.zeros(count)
        city, along[here] = here, 0
        while city != goal:
            along[parent[city]] = along[city] + length[city]
            city = parent[city]
        for city in order:
            up, on_trunk = parent[city], along[city] >= 0
            if not on_trunk:
                along[city], out[city] = along[up], out[up] + length[city]
                branch[city] = branch[up] or below[city]
            features[tour, city] = (
                np.tanh(length[city]),
                degree[city] / 2 - 1,
                min(np.log(below[city]), 4) / 2,
                min(np.log1p(weight[city]), 3),
                1.0 * on_trunk,
                min(np.log1p(along[city]), 3),
                min(np.log1p(out[city]), 3),
                min(np.log1p(branch[city]), 4) / 2,
            )
    return parents, features


@compiled
def _grow(places: Array, real: Array, root: int, parent: Array) -> tuple[Array, Array]:
    """Prim's algorithm. Returns the cities as they join, and each one's edge to its parent."""
    order = np.nonzero(real)[0]
    squares = np.full(len(places), np.inf)
    nearest = int(np.searchsorted(order, root))
    squares[root] = 0
    for joined in range(len(order)):
        order[joined], order[nearest] = order[nearest], order[joined]
        city, least = order[joined], np.inf
        for rank in range(joined + 1, len(order)):
            other = order[rank]
            step = places[other] - places[city]
            square = step.real * step.real + step.imag * step.imag
            if square < squares[other]:
                squares[other], parent[other] = square, city
            if squares[other] < least:
                least, nearest = squares[other], rank
    return order, np.sqrt(squares)
