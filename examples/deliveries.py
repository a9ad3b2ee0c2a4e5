"""What a routing engineer has before any learning: instances, a heuristic and a solver."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyvrp
from numpy.typing import ArrayLike

Routes = list[list[int]]


@dataclass
class Deliveries:
    """Place 0 is the depot, and only the places in ``customers`` need a visit."""

    xy: np.ndarray
    demand: np.ndarray
    capacity: int
    customers: list[int]

    def distance(self, start: ArrayLike, end: ArrayLike) -> np.ndarray:
        """Rounded, as in CVRPLIB."""
        return np.rint(np.linalg.norm(self.xy[start] - self.xy[end], axis=-1))

    def legs(self, route: ArrayLike) -> np.ndarray:
        """From the depot and back to it, for one route or for each row of a table of them."""
        stops = np.concatenate([np.zeros_like(route)[..., :1], route], -1)
        return self.distance(stops, np.roll(stops, -1, -1))

    def require_feasible(self, routes: Routes) -> None:
        if sorted(chain(*routes)) != sorted(self.customers):
            raise ValueError("Each customer needs one visit.")
        if any(self.demand[route].sum() > self.capacity for route in routes):
            raise ValueError("A truck is overloaded.")


def random_deliveries(rng: np.random.Generator) -> Deliveries:
    """20 to 80 customers, spread out or in clusters, of whom a truck serves about 4 to 20."""
    count, centres = rng.integers(20, 81), rng.random((rng.integers(3, 9), 2))
    clustered, spread = rng.normal(rng.choice(centres, count + 1), 0.06), rng.random((count + 1, 2))
    xy = np.where(rng.random((count + 1, 1)) < rng.choice([0, 0, 0.5, 1]), clustered, spread)
    demand = np.r_[0, rng.integers(1, rng.choice([2, 11, 31, 101]), count)]
    capacity = max(int(demand[1:].mean() * 3.5 ** rng.uniform(1, 2.4)), demand.max())
    return Deliveries(np.rint(1000 * xy), demand, capacity, list(range(1, count + 1)))


def savings(task: Deliveries) -> Routes:
    """Clarke and Wright's heuristic: join the ends of two routes, where that saves most first."""
    starts, ends = np.array(task.customers)[np.array(np.triu_indices(len(task.customers), 1))]
    saved = task.distance(0, starts) + task.distance(0, ends) - task.distance(starts, ends)
    order = (-saved).argsort(kind="stable")
    by_end = {customer: [customer] for customer in task.customers}
    for start, end in zip(starts[order].tolist(), ends[order].tolist(), strict=True):
        first, second = by_end.get(start), by_end.get(end)
        if not first or not second or first is second:
            continue
        if task.demand[first + second].sum() <= task.capacity:
            joined = first if first[-1] == start else first[::-1]
            joined = joined + (second if second[0] == end else second[::-1])
            del by_end[start], by_end[end]
            by_end[joined[0]] = by_end[joined[-1]] = joined
    return [route for end, route in by_end.items() if route[0] == end]


def with_pyvrp(task: Deliveries, seconds: float | None = None) -> Routes:
    """By default a short search, which ends within about 1% of a long one."""
    places = np.arange(len(task.xy))
    distances = task.distance(places[:, None], places).astype(int)
    data = pyvrp.ProblemData(
        locations=[pyvrp.Location(x, y) for x, y in task.xy],
        clients=[pyvrp.Client(place, delivery=[task.demand[place]]) for place in task.customers],
        depots=[pyvrp.Depot(0)],
        vehicle_types=[pyvrp.VehicleType(len(task.customers), capacity=[task.capacity])],
        distance_matrices=[distances],
        duration_matrices=[np.zeros_like(distances)],
    )
    stop = pyvrp.stop.MaxIterations(100) if seconds is None else pyvrp.stop.MaxRuntime(seconds)
    best = pyvrp.solve(data, stop, collect_stats=False).best
    if not best.is_feasible():
        return savings(task)
    return [[task.customers[at.idx] for at in route if at.is_client()] for route in best.routes()]
