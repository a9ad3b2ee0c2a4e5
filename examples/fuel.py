"""Routing for a cost that PyVRP cannot state: a full truck burns twice the fuel of an empty one."""

import numpy as np
from numpy.typing import ArrayLike

import graphrl as gr
from examples import cvrp
from examples.deliveries import Deliveries, Routes, random_deliveries, savings


class Fuel(cvrp.CVRP):
    def cost(self, task: Deliveries, route: ArrayLike) -> np.ndarray:
        legs = task.legs(route)
        # Each delivery is carried over all the legs before it.
        carried = (legs.cumsum(-1)[..., :-1] * task.demand[route]).sum(-1)
        return legs.sum(-1) + carried / task.capacity

    def in_better_direction(self, task: Deliveries, routes: Routes) -> Routes:
        return [min(route, route[::-1], key=lambda way: self.cost(task, way)) for route in routes]

    def baseline_solution(self, task: Deliveries, samples: int | None, seed: int) -> Routes:
        return self.in_better_direction(task, savings(task))


def fine_tune(run: gr.Run, minutes: float, **options: object) -> gr.Run:
    """No solver gives labels here, so the policy learns from the rewards."""
    reinforce = gr.REINFORCE(lr=5e-4, minibatch_size=512)
    settings = {"num_envs": 32, "validations": 0, "seconds": 60 * minutes}
    return gr.train(Fuel, reinforce, init=run, instances=random_deliveries, **settings | options)


if __name__ == "__main__":
    policy = fine_tune(cvrp.train(1), 1).policy
    found = gr.solve(policy, Fuel, random_deliveries(np.random.default_rng(0)), seconds=10)
    print(f"savings {found.baseline:.0f}, and after the search {found.objective:.0f}")
