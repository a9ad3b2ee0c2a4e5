"""Envs of other libraries, as they come, with a rule. Two need ``pip install lbforaging rware``."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import gymnasium
import networkx as nx
import numpy as np
from mpe2 import simple_spread_v4
from scipy.optimize import linear_sum_assignment

import graphrl as gr
from benchmarks.plain.flat import Team

FORAGING, WAREHOUSE = "lbforaging:Foraging-8x8-2p-2f-v3", "rware:rware-tiny-4ag-easy-v2"
WALKS, LOAD = {(-1, 0): 1, (1, 0): 2, (0, -1): 3, (0, 1): 4}, 5


def foraging() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make(FORAGING, disable_env_checker=True), edges="all")


def warehouse() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make(WAREHOUSE, disable_env_checker=True), edges="all")


def spread() -> gr.GraphEnv:
    env = simple_spread_v4.parallel_env()
    return gr.from_pettingzoo(env, list(permutations(env.possible_agents, 2)))


def cart_pole() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("CartPole-v1"))


def pendulum() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("Pendulum-v1"))


class GymTeam(Team):
    """A Gymnasium env with one agent, or with a tuple of them."""

    def __init__(self, name: str) -> None:
        self.env = gymnasium.make(name, disable_env_checker=True)
        self.is_tuple = isinstance(self.env.action_space, gymnasium.spaces.Tuple)
        self.space = self.env.action_space[0] if self.is_tuple else self.env.action_space

    def reset(self, seed: int | None) -> np.ndarray:
        return np.atleast_2d(self.env.reset(seed=seed)[0])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool, bool]:
        seen, rewards, *ends, _ = self.env.step(tuple(actions) if self.is_tuple else actions[0])
        return np.atleast_2d(seen), np.atleast_1d(rewards), *ends


class SpreadTeam(Team):
    def __init__(self) -> None:
        self.env = simple_spread_v4.parallel_env()
        self.space = self.env.action_space("agent_0")

    def reset(self, seed: int | None) -> np.ndarray:
        return np.array([*self.env.reset(seed=seed)[0].values()])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool, bool]:
        seen, rewards, *_ = self.env.step(dict(zip(self.env.agents, actions, strict=True)))
        return np.array([*seen.values()]), np.array([*rewards.values()]), False, not self.env.agents


def forage_together(seen: np.ndarray) -> list[int]:
    """Both take the shortest free way to the food that is nearest to them, and load it."""
    places = [tuple(player) for player in seen[:, 6:8].astype(int)]
    foods = [tuple(food) for food in seen[0, :6].reshape(2, 3)[:, :2].astype(int) if food[0] >= 0]
    goal = min(foods, key=lambda food: np.abs(np.subtract(places, food)).sum())
    field, taken, actions = nx.grid_2d_graph(8, 8), {*foods, *places} - {goal}, []
    for place in places:
        _, step, *rest = nx.shortest_path(
            nx.restricted_view(field, taken - {place}, []), place, goal
        )
        actions.append(WALKS[step[0] - place[0], step[1] - place[1]] if rest else LOAD)
        taken |= {step} - {goal}
    return actions


def share_out_landmarks(seen: np.ndarray) -> np.ndarray:
    """Match the agents to the landmarks. Each pushes along the axis on which it is furthest off."""
    offsets = seen[:, 4:10].reshape(3, 3, 2)
    agents, landmarks = linear_sum_assignment(np.linalg.norm(offsets, axis=2))
    wanted = offsets[agents, landmarks] - 0.3 * seen[:, :2]
    pushes = 0.1 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
    return np.linalg.norm(wanted[:, None] - pushes, axis=2).argmin(1)


def follow_the_pole(seen: np.ndarray) -> np.ndarray:
    return (seen @ [0.05, 0.1, 1, 0.5] > 0).astype(int)


def swing_up(seen: np.ndarray) -> np.ndarray:
    """Add energy until the pendulum can reach the top, and hold it there."""
    cos, sin, speed = seen[0]
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = -10 * sin - 2 * speed if cos > 0.9 else missing_energy * np.copysign(1, speed)
    return np.clip([[torque]], -2, 2)


@dataclass
class Other:
    graph_env: Callable[[], gr.GraphEnv]
    team: Callable[[], Team]
    rule: Callable[[np.ndarray], Any] | None = None


ENVS = {
    "Foraging": Other(foraging, lambda: GymTeam(FORAGING), forage_together),
    "Warehouse": Other(warehouse, lambda: GymTeam(WAREHOUSE)),
    "Spread": Other(spread, SpreadTeam, share_out_landmarks),
    "CartPole": Other(cart_pole, lambda: GymTeam("CartPole-v1"), follow_the_pole),
    "Pendulum": Other(pendulum, lambda: GymTeam("Pendulum-v1"), swing_up),
}
