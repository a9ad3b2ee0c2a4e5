"""The baseline."""

from __future__ import annotations

from tensordict import TensorDictBase


def steer_straight(tensordict: TensorDictBase) -> TensorDictBase:
    """Head for the goal at full speed, whoever is in the way."""
    goal = tensordict["agents", "observation"]
    return tensordict.set(
        ("agents", "action"), goal / goal.norm(dim=-1, keepdim=True).clamp(min=1e-6)
    )
