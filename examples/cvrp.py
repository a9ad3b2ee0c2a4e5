"""Vehicle routing, as the recipe for a new problem: python -m examples.cvrp MINUTES [FILE ...]"""

import sys
from dataclasses import replace
from functools import cache
from itertools import chain, combinations
from pathlib import Path

import numpy as np
import torch
import vrplib
from numpy.random import Generator
from numpy.typing import ArrayLike
from torchrl.data import Binary, Categorical

import graphrl as gr
from examples.deliveries import Deliveries, Routes, random_deliveries, savings, with_pyvrp

SHOWN = 24  # only the nearest customers, so that the network's work is the same on any map


class CVRP(gr.GraphEnv, gr.Problem):
    """Drive to a customer whose demand fits, or back to the depot, which is row 0."""

    minimize = True

    def __init__(self) -> None:
        nodes = {"xy": 2, "demand": 1, "kind": Categorical(3), "legal": Binary(1, dtype=torch.bool)}
        spec = gr.GraphSpec(nodes=nodes, context={"room": 1, "loads_left": 1, "driven": 1})
        super().__init__(spec, action=gr.SelectNode(mask="legal"))

    def cost(self, task: Deliveries, route: ArrayLike) -> np.ndarray:
        return task.legs(route).sum(-1)

    def new_episode(self, instance: Deliveries | None = None) -> None:
        self.task = task = instance or random_deliveries(self.rng)
        self.left, self.routes, self.driven, self.paid = np.array(task.customers), [[]], 0, 0
        self.plane = task.xy @ [1, 1j] * np.exp(2j * np.pi * self.rng.random())  # turned at random

    def observe(self) -> gr.Observation:
        task, route = self.task, self.routes[-1]
        here, room = route[-1] if route else 0, task.capacity - task.demand[route].sum()
        nearest = abs(self.plane[self.left] - self.plane[here]).argsort()[:SHOWN]
        self.shown = shown = np.concatenate([[0, here], self.left[nearest]])
        xy, rows = self.plane[shown] - self.plane[here], np.arange(len(shown))
        neighbours, scale = abs(xy[:, None] - xy).argsort(1)[:, 1:5], max(abs(xy).mean(), 1)
        graph = {
            "xy": np.stack([xy.real, xy.imag], 1) / scale,
            "demand": task.demand[shown] * (rows > 1) / task.capacity,
            "kind": rows.clip(max=2),  # the depot, the truck, a customer
            "legal": np.where(rows > 1, task.demand[shown] <= room, (rows == 0) & bool(route)),
            "edge_index": np.stack([neighbours.ravel(), rows.repeat(neighbours.shape[1])]),
            "room": room / task.capacity,
            "loads_left": min(task.demand[self.left].sum() / task.capacity, 5),
            "driven": np.log1p(self.driven / scale),
        }
        return gr.Observation(graph)

    def act(self, action: int) -> gr.Outcome:
        if action == 0:
            self.routes, self.driven, self.paid = [*self.routes, []], 0, 0
            return gr.Outcome(0)
        customer, before = int(self.shown[action]), self.paid
        self.routes[-1].append(customer)
        self.left = self.left[self.left != customer]
        self.driven += self.task.distance(self.shown[1], customer)
        self.paid = self.cost(self.task, self.routes[-1])
        return gr.Outcome((before - self.paid) / 1000, terminated=not len(self.left))

    def read_instance(self, path: Path) -> Deliveries:
        file = vrplib.read_instance(path, compute_edge_weights=False)
        customers = list(range(1, file["dimension"]))
        return Deliveries(file["node_coord"], file["demand"], file["capacity"], customers)

    def current_solution(self, index: int) -> Routes:
        return self.routes

    def check_solution(self, task: Deliveries, routes: Routes) -> float:
        task.require_feasible(routes)
        return sum(float(self.cost(task, route)) for route in routes)

    def baseline_solution(self, task: Deliveries, samples: int | None, seed: int) -> Routes:
        return savings(task)

    def action_towards(self, index: int, routes: Routes) -> int:
        """Go on along this route. From the depot, begin at the nearest end of one."""
        rows = {place: row for row, place in enumerate(self.shown.tolist()) if row > 1}
        if driven := self.routes[-1]:
            route = next(route for route in routes if driven[0] in route)
            wanted = route if route.index(driven[0]) < len(route) / 2 else route[::-1]
        else:
            ends = {end for route in routes for end in (route[0], route[-1])}
            wanted = sorted(rows, key=lambda customer: customer not in ends)
        return next((rows[customer] for customer in wanted if customer in rows), 0)

    def cut_part(
        self, task: Deliveries, routes: Routes, rng: Generator
    ) -> tuple[Deliveries, Routes]:
        """A few routes that pass near one customer, as a problem of their own."""
        away = task.distance(rng.choice(task.customers), slice(None))
        nearest = sorted(routes, key=lambda route: away[route].min() * rng.uniform(1, 3))
        fitting = (np.cumsum([len(route) for route in nearest]) <= rng.integers(10, 40)).sum()
        part = nearest[: max(fitting, 2)]
        return replace(task, customers=list(chain(*part))), part

    def paste_part(self, task: Deliveries, routes: Routes, part: Deliveries, new: Routes) -> Routes:
        return [route for route in routes if route[0] not in part.customers] + new

    def improve_solution(self, task: Deliveries, routes: Routes, rng: Generator) -> Routes:
        """2-opt within each route."""
        for route in routes:
            while best := self.cost(task, np.array(route)[reversals(len(route))]).argmin():
                route[:] = [route[place] for place in reversals(len(route))[best]]
        return routes


@cache
def reversals(length: int) -> np.ndarray:
    """The order of a route, and then each order that turns one stretch of it round."""
    order, cuts = list(range(length)), combinations(range(length + 1), 2)
    return np.array([order] + [order[:a] + order[a:b][::-1] + order[b:] for a, b in cuts])


def train(minutes: float, **options: object) -> gr.Run:
    imitation = gr.Imitation(solutions=with_pyvrp, frames_per_batch=2048, lr=3e-3, epochs=2)
    encoder = {"depth": 3, "reverse": False, "derived": ["relative", "differences"]}
    settings = {"encoder": encoder, "num_envs": 64, "validations": 0, "seconds": 60 * minutes}
    return gr.train(CVRP, imitation, instances=random_deliveries, **settings | options)


if __name__ == "__main__":
    minutes, *files = sys.argv[1:] or ["1"]
    policy = train(float(minutes)).policy
    for task in files or [random_deliveries(np.random.default_rng(0))]:
        found = gr.solve(policy, CVRP, task, seconds=10)
        print(f"savings {found.baseline:.0f}, and after the search {found.objective:.0f}")
