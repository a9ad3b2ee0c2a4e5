"""The dynamics of the swarm."""

from __future__ import annotations

import numpy as np
from torchrl.data import Bounded

from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Agents, HasBaseline, HasPositions, Observation, Outcome
from graphrl.errors import InputError
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.graphs import Size, Sizes
from graphrl.tasks.swarm import reference

# Lengths are in units of the sensing radius.
_SPEED = 0.12
_TOUCH = 0.3
_ARRIVED = 0.15
_CLEARANCE = 0.55


class Swarm(GraphEnv, HasBaseline, HasPositions):
    """Robots set their velocity to reach their goals. Each senses the robots within a radius.

    A robot leaves on arrival, and the next one enters when its start is clear. One that has
    used twice the time of a straight trip, plus 20 steps, is truncated. A step earns the
    progress made, less a charge for time and for touching another robot.

    The sensing radius is the unit of length. A velocity has at most length 1, which moves a robot
    by 0.12. A step costs 0.02 for time and 1 for each robot within 0.3, and arriving earns 1.

    Each robot is a node, with edges from the robots that it senses. The fields have these columns:

    - node ``x``: the vector to its goal, cut to length 1; its last velocity.
    - edge ``edge_attr``: twice the vector to the neighbour; the neighbour's velocity less its own;
      the nearness, from 0 at the radius to 2.
    - edge ``heading``, with ``egocentric``: the neighbour's vector to its goal.
    - a robot's own ``observation``: the vector to its goal.

    The extra ``arrived`` is the share of trips that reached the goal, and ``collisions`` is the
    number of new contacts for each trip.

    Args:
        robots: the most robots in the arena at once, or an inclusive range. Twice as many
            make a trip in an episode.
        density: robots per square sensing radius, which sets the size of the arena.
        egocentric: a robot's features and action are in its own frame, where its goal lies along
            the first axis. A policy then need not learn each direction anew.

    Examples:
        >>> Swarm(robots=5).rollout(3, Swarm.baseline)["agents", "action"].shape
        torch.Size([3, 5, 2])
    """

    baseline = staticmethod(reference.steer_with_repulsion)

    def __init__(self, robots: Size = 10, density: float = 1.0, *, egocentric: bool = True) -> None:
        self._sizes = Sizes(robots, "robots", 1)
        if not density > 0:
            raise InputError(f"density must be positive, got {density}.")
        edges = {"edge_attr": 5, "heading": 2} if egocentric else {"edge_attr": 5}
        super().__init__(
            GraphSpec(nodes={"x": 4}, edges=edges),
            agents=Agents(Bounded(-1, 1, (2,)), self._sizes.high, observation=2),
            extras={"arrived": 1, "collisions": 1},
        )
        self._density, self._egocentric = density, egocentric

    def new_episode(self) -> None:
        self._room = self._sizes.draw(self.rng)
        side = (self._room / self._density) ** 0.5
        self._place, self._goal = generate(self.rng, 2 * self._room, side)
        self._velocity = np.zeros_like(self._place)
        self._patience = 2 * _norm(self._goal - self._place) / _SPEED + 20
        self._waiting = list(range(2 * self._room))
        self._present: list[int] = []
        self._late: list[int] = []
        self._touching: set[tuple[int, int]] = set()
        self._arrivals = self._collisions = 0
        self._admit()

    def _admit(self) -> None:
        for robot in list(self._waiting):
            if len(self._present) + len(self._late) >= self._room:
                break
            if (_norm(self._place[self._present] - self._place[robot]) > _CLEARANCE).all():
                self._waiting.remove(robot)
                self._present.append(robot)

    def observe(self) -> Observation:
        robots = self._present + self._late
        rows = np.array(robots, int)
        place, velocity = self._place.take(rows, 0), self._velocity.take(rows, 0)
        goal = self._goal.take(rows, 0) - place
        goal /= np.maximum(_norm(goal), 1)[:, None]  # far goals look alike in any arena
        offset, distance = _distances(place)
        target, source = near = np.nonzero(distance < 1)
        edges, offset, distance = np.array([source, target]), offset[near], distance[near]
        closing = velocity.take(source, 0) - velocity.take(target, 0)
        graph = {"edge_index": edges}
        if self._egocentric:
            back = -_angle(goal)
            graph["heading"] = _turned(goal[source], back[target])
            offset, closing = _turned(offset, back[target]), _turned(closing, back[target])
            goal, velocity = _turned(goal, back), _turned(velocity, back)
        graph["x"] = np.concatenate([goal, velocity], 1)
        graph["edge_attr"] = np.concatenate([2 * offset, closing, 2 - 2 * distance[:, None]], 1)
        trips = len(self._place)
        return Observation(
            graph,
            {robot: row for row, robot in enumerate(robots)},
            features=dict(zip(robots, goal, strict=True)),
            extras={"arrived": self._arrivals / trips, "collisions": self._collisions / trips},
        )

    def node_positions(self) -> np.ndarray:
        return self._place[self._present + self._late]

    def act(self, action: dict[int, np.ndarray]) -> Outcome:
        robots = np.array(self._present, int)
        velocity = np.array([action[robot] for robot in self._present]).reshape(-1, 2)
        velocity /= np.maximum(_norm(velocity), 1)[:, None]
        goal, start = self._goal.take(robots, 0), self._place.take(robots, 0)
        if self._egocentric:
            velocity = _turned(velocity, _angle(goal - start))
        place = start + _SPEED * velocity
        self._place[robots], self._velocity[robots] = place, velocity
        self._patience[robots] -= 1
        before, after = _norm(goal - start), _norm(goal - place)

        contacts = np.nonzero(_distances(place)[1] < _TOUCH)
        pairs = zip(robots[contacts[0]].tolist(), robots[contacts[1]].tolist(), strict=True)
        touching = {(a, b) for a, b in pairs if a < b}
        self._collisions += len(touching - self._touching)
        self._touching = touching
        arrived = after < _ARRIVED
        self._arrivals += int(np.count_nonzero(arrived))
        touches = np.bincount(contacts[0], minlength=len(robots))
        reward = before - after - 0.02 + arrived - touches

        late = (self._patience[robots] <= 0) & ~arrived
        self._present, self._late = robots[~arrived & ~late].tolist(), robots[late].tolist()
        self._admit()
        return Outcome(
            reward=dict(zip(robots.tolist(), reward.tolist(), strict=True)),
            terminated=not (self._present or self._late or self._waiting),
            truncated=set(self._late),
        )


def generate(rng: np.random.Generator, trips: int, side: float) -> np.ndarray:
    """The starts and the goals of trips across a square, as ``[2, trips, 2]``."""
    return rng.uniform(0, side, (2, trips, 2))


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[..., 0], vectors[..., 1])


def _angle(vectors: np.ndarray) -> np.ndarray:
    return np.arctan2(vectors[:, 1], vectors[:, 0])


def _turned(vectors: np.ndarray, angles: np.ndarray) -> np.ndarray:
    turned = (vectors[:, 0] + 1j * vectors[:, 1]) * np.exp(1j * angles)
    return np.column_stack([turned.real, turned.imag])


def _distances(place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offset and the distance of each robot from each other."""
    offset = place[None] - place[:, None]
    distance = _norm(offset)
    distance.flat[:: len(place) + 1] = np.inf
    return offset, distance
