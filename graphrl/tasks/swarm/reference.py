"""The baseline."""

from __future__ import annotations

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch.nn.functional import normalize

from graphrl.batching.batcher import GraphBatcher
from graphrl.specs.graph import GraphSpec


class Repulsion(NamedTuple):
    """How a robot yields to its neighbours. benchmarks/tune.py finds the values."""

    strength: float = 4.0
    """The push for each unit of length within reach. The goal pulls with 1."""
    reach: float = 0.7
    swerve: float = -0.1
    """The sideways share of the push. All robots turn the same way, which ends stand-offs."""
    look_ahead: float = 0.0
    """A neighbour is taken to have moved by this times its relative velocity."""
    final_pull: float = 0.0
    """Added to the pull as the goal comes near, so that a robot gets there in a crowd."""

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        steps = tensordict.reshape(-1)
        spec = GraphSpec(nodes={"x": 4}, edges={"edge_attr": 5})
        data = GraphBatcher(spec)(steps.select("graph")).data
        goal = data.x[:, :2]
        pull = normalize(goal) * (1 + self.final_pull * (1 - goal.norm(dim=1, keepdim=True)))
        offset = data.edge_attr[:, :2] / 2 + self.look_ahead * data.edge_attr[:, 2:4]
        overlap = (self.reach - offset.norm(dim=1, keepdim=True)).clamp(min=0)
        away = -self.strength * overlap * normalize(offset)
        sideways = torch.stack([-away[:, 1], away[:, 0]], 1)
        velocity = pull.index_add(0, data.edge_index[1], away + self.swerve * sideways)
        velocity = velocity / velocity.norm(dim=1, keepdim=True).clamp(min=1)

        nodes, acting = steps["agents", "node"], steps["agents", "mask"]
        action = velocity.new_zeros(*nodes.shape, 2)
        action[acting] = velocity[(nodes + data.ptr[:-1, None])[acting]].clamp(-1, 1)
        return tensordict.set(("agents", "action"), action.view(*tensordict["agents"].shape, 2))


def steer_with_repulsion(tensordict: TensorDictBase) -> TensorDictBase:
    """Head for the goal, and be pushed away by near robots."""
    return Repulsion()(tensordict)
