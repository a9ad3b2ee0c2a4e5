"""The baseline."""

from __future__ import annotations

from tensordict import TensorDictBase


def steer_straight(step: TensorDictBase) -> TensorDictBase:
    """Head for the goal at full speed, whoever is in the way."""
    goal = step["agents", "observation"]
    return step.set(("agents", "action"), goal / goal.norm(dim=-1, keepdim=True).clamp(min=1e-6))
