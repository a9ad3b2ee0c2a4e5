"""Rule-based controllers for MPE and VMAS, and a planner for routing.

benchmarks/tune.py finds the controllers' values.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from tensordict import TensorDictBase

from graphrl.integrations.mpe import COAST
from graphrl.tasks.routing.env import Network

PUSHES = torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])  # of MPE's five actions
UNSEEN = 10  # the distance to a landmark that neither an agent nor its neighbours see


class Assignment(NamedTuple):
    """For ``simple_spread(landmarks=True)``: match agents to landmarks, and steer there."""

    lead: float = 0.1
    """How far to aim along the velocity. The offsets are from where the agent would stop."""
    push: float = 0.05
    """How far one push carries an agent."""
    reach: float = 0.45
    repulsion: float = 0.5

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [self._act(step["graph"]) for step in tensordict.reshape(-1)]
        return tensordict.set(("agents", "action"), torch.stack(actions))

    def _act(self, graph: TensorDictBase) -> torch.Tensor:
        velocity = graph["agents", "velocity"].concat()
        sees, near = graph["agents__sees__landmark"], graph["agents__near__agents"]
        agent, landmark = sees["edge_index"].concat()
        offsets = torch.zeros(len(velocity), len(velocity), 3)
        offsets[..., 2] = UNSEEN
        offsets[agent, landmark] = sees["offset"].concat()
        seen = offsets.clone()
        source, target = near["edge_index"].concat()
        between = near["offset"].concat()[:, :2] + COAST * near["closing"].concat()
        for other, agent, way in zip(source, target, between, strict=True):
            told = (seen[agent, :, 2] == UNSEEN) & (seen[other, :, 2] < UNSEEN)
            vectors = way + seen[other, told, :2]
            offsets[agent, told] = torch.cat([vectors, vectors.norm(dim=1, keepdim=True)], 1)
        agents, landmarks = linear_sum_assignment(offsets[..., 2])
        aim = offsets[agents, landmarks, :2] + self.lead * velocity
        away = _repulsion(near["offset"].concat(), self.reach) * self.repulsion
        aim.index_add_(0, target, away)
        return torch.cdist(aim, self.push * PUSHES).argmin(1)


class Steering(NamedTuple):
    """For ``navigation``: a damped pull to the goal, and a push from near agents."""

    pull: float = 11.0
    damping: float = 1.0
    reach: float = 0.4
    repulsion: float = 12.5
    swerve: float = 0.5

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [self._act(step["graph"]) for step in tensordict.reshape(-1)]
        return tensordict.set(("agents", "action"), torch.stack(actions))

    def _act(self, graph: TensorDictBase) -> torch.Tensor:
        x = graph["x"].concat()
        force = (-self.pull * x[:, 4:6] - self.damping * x[:, 2:4]).renorm(2, 0, 1)
        away = _repulsion(graph["edge_attr"].concat(), self.reach) * self.repulsion
        sideways = torch.stack([-away[:, 1], away[:, 0]], 1)
        force.index_add_(0, graph["edge_index"].concat()[1], away + self.swerve * sideways)
        return force.clamp(-1, 1)


def _repulsion(offsets: torch.Tensor, reach: float) -> torch.Tensor:
    """``offsets`` has the vector to each neighbour, and its length."""
    vector, length = offsets[:, :2], offsets[:, 2:]
    return -vector / length.clamp(min=1e-6) * (reach - length).clamp(min=0)


def planned_delay(network: Network) -> float:
    """Each packet in turn books its earliest arrival, on the links that its elders have left."""
    linked, _, packets = network
    booked: dict[int, np.ndarray] = {}  # by tick
    total = 0
    for born, source, destination in packets.tolist():
        reached, free = [np.arange(len(linked)) == source], []
        while not reached[-1][destination]:
            free.append(linked & ~booked.setdefault(born + len(free), np.zeros_like(linked)))
            reached.append(reached[-1] | free[-1][reached[-1]].any(0))
        total += len(free)
        router = destination
        for ticks in reversed(range(len(free))):
            if not reached[ticks][router]:
                before = np.flatnonzero(reached[ticks] & free[ticks][:, router])[0]
                booked[born + ticks][before, router] = True
                router = before
    return total / len(packets)
