"""The problems as vectors of a fixed size, as a library without graphs needs them.

Each agent gets a vector with its own entries first, so that all can share one network. Numbers
of nodes and categories are one-hot, and edges are an adjacency matrix.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from benchmarks.plain import held_out, tuned_on
from benchmarks.plain.base import Plain, only


class Team(abc.ABC):
    """One env. Arrays have a row for each agent, and ``space`` is that of one agent's action."""

    space: Space

    @abc.abstractmethod
    def reset(self, seed: int | None) -> np.ndarray: ...

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool, bool]:
        """The observations, the rewards, and whether the episode terminated or was truncated."""

    def masks(self) -> np.ndarray | None:
        return None


@dataclass
class Layout:
    """``entries`` and ``mask`` take the env and an agent's number."""

    space: Space
    entries: Callable[[Any, int], Sequence[Any]]
    mask: Callable[[Any, int], np.ndarray] | None = None
    agents: int = 1
    action: Callable[[Any, np.ndarray], Any] = lambda env, actions: int(actions[0])


class Flat(Team):
    def __init__(self, problem: type[Plain]) -> None:
        self.env, self.layout = problem(), LAYOUTS[problem]
        self.space, self.agents = self.layout.space, range(self.layout.agents)

    def _observe(self) -> np.ndarray:
        entries = [self.layout.entries(self.env, agent) for agent in self.agents]
        return np.array([np.concatenate(row, axis=None) for row in entries], float)

    def reset(self, seed: int | None) -> np.ndarray:
        if seed is not None:
            self.env.set_seed(seed)
        self.env.new_episode()
        self.steps = 0
        return self._observe()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool, bool]:
        outcome = self.env.act(self.layout.action(self.env, actions))
        self.steps += 1
        by_agent = outcome.reward if isinstance(outcome.reward, dict) else {0: outcome.reward}
        rewards = np.array([by_agent.get(agent, 0.0) for agent in self.agents])
        terminated = not isinstance(outcome.terminated, set) and bool(outcome.terminated)
        return self._observe(), rewards, terminated, self.steps == self.env.horizon

    def masks(self) -> np.ndarray | None:
        if self.layout.mask is None:
            return None
        return np.array([self.layout.mask(self.env, agent) for agent in self.agents])


def adjacency(edges: np.ndarray, nodes: int, weights: Any = 1) -> np.ndarray:
    matrix = np.zeros((nodes, nodes))
    matrix[*edges] = weights
    return matrix


def padded(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values, (0, size - len(values)))


def by_agent(env: Plain, actions: np.ndarray) -> dict[int, Any]:
    return dict(enumerate(actions))


def courier_node(env: held_out.Couriers, courier: int) -> int:
    """One who has arrived waits at the goal."""
    return env.at.get(courier, env.goals[courier])


def edge_to(edges: np.ndarray, source: int, target: int) -> int:
    return int(np.argmax((edges[0] == source) & (edges[1] == target)))


LAYOUTS: dict[type[Plain], Layout] = {
    tuned_on.Maze: Layout(
        Discrete(36),
        lambda env, _: [adjacency(env.doors, 36), only(env.here, 36), only(env.goal, 36)],
        lambda env, _: adjacency(env.doors, 36)[env.here] > 0,
    ),
    tuned_on.Tour: Layout(
        Discrete(15),
        lambda env, _: [env.places, only(env.here, 15), env.open],
        lambda env, _: env.open,
    ),
    tuned_on.Unblock: Layout(
        Discrete(19),
        lambda env, _: [padded(env.worth, 19), adjacency(env.order, 19)],
        lambda env, _: np.arange(19) < len(env.worth),
    ),
    tuned_on.Knapsack: Layout(
        Discrete(20),
        lambda env, _: [env.value, env.weight, env.fits, env.room],
        lambda env, _: env.fits,
    ),
    tuned_on.Channels: Layout(
        Discrete(3),
        lambda env, radio: [np.eye(3)[np.roll(env.channel, -radio)]],
        agents=12,
        action=by_agent,
    ),
    tuned_on.Gather: Layout(
        Discrete(5), lambda env, robot: [np.roll(env.places, -robot, 0)], agents=6, action=by_agent
    ),
    tuned_on.Matching: Layout(
        Discrete(40),  # the other 40 are the same edges backwards
        lambda env, _: [env.weight[:40], env.free[:40], env.taken, adjacency(env.pairs, 20)],
        lambda env, _: env.free[:40],
    ),
    tuned_on.Sensors: Layout(
        Discrete(50), lambda env, _: [env.empty, adjacency(env.links, 50)], lambda env, _: env.empty
    ),
    tuned_on.Servers: Layout(
        Discrete(8), lambda env, _: [env.busy_until, env.speed, env.jobs[env.left], env.left]
    ),
    tuned_on.Depot: Layout(Discrete(40), lambda env, _: [adjacency(env.roads, 40)]),
    held_out.Tolls: Layout(
        Discrete(30),
        lambda env, _: [adjacency(env.roads, 30, env.toll), only(env.here, 30), only(env.goal, 30)],
        lambda env, _: adjacency(env.roads, 30)[env.here] > 0,
        action=lambda env, nodes: edge_to(env.roads, env.here, nodes[0]),
    ),
    held_out.Couriers: Layout(
        Discrete(40),
        lambda env, courier: [
            only(courier_node(env, courier), 40),
            only(env.goals[courier], 40),
            adjacency(env.streets, 40),
        ],
        lambda env, courier: adjacency(env.streets, 40)[courier_node(env, courier)] > 0,
        agents=4,
        action=lambda env, nodes: {
            courier: edge_to(env.streets, node, nodes[courier]) for courier, node in env.at.items()
        },
    ),
    held_out.Taxis: Layout(
        Discrete(6 * 9),
        lambda env, _: [env.riders, env.waits, env.taxis, env.free],
        lambda env, _: np.outer(env.waits, env.free).ravel(),
        action=lambda env, pairs: {"rider": pairs[0] // 9, "taxi": pairs[0] % 9},
    ),
    held_out.Firebreak: Layout(
        Discrete(40),
        lambda env, _: [env.burns, env.saved, env.touches],
        lambda env, _: env.unharmed(),
    ),
    held_out.Homing: Layout(
        Box(-1, 1, (2,)),
        lambda env, drone: [env.places[drone], env.pads[drone]],
        agents=5,
        action=lambda env, moves: dict(enumerate(20 * moves)),
    ),
}
