"""N-step transitions that follow each agent's life. TorchRL's know only the episode's end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from graphrl.specs.groups import AgentGroup

STEPS = "steps_to_next_obs"


def n_step(
    batch: TensorDictBase, groups: Sequence[AgentGroup], n: int, gamma: float
) -> TensorDictBase:
    """Move ``"next"`` up to ``n`` steps ahead in an ``[envs, time]`` batch, and sum the rewards.

    A transition stops early at the end of the episode or the batch, and where any agent is
    truncated, since only that graph holds its value.
    """
    following = batch["next"]
    keys: list[Any] = [group.key for group in groups if group.name is not None]
    stop = following["done"].squeeze(-1).clone()
    stop[:, -1] = True
    for key in keys:
        stop |= (following[key("done")] & ~following[key("terminated")]).flatten(2).any(-1)
    env = torch.arange(batch.shape[0], device=stop.device).unsqueeze(1)
    last = torch.arange(batch.shape[1], device=stop.device).expand_as(stop)
    names = ("reward", "done", "terminated")
    signals = [[key(name) for name in names] for key in keys] + [list(names)] * (
        "reward" in following
    )
    sums = {key: following[key].clone() for own in signals for key in own}
    steps = torch.ones_like(last)
    for ahead in range(1, n):
        moving = ~stop[env, last]
        last, steps = last + moving, steps + moving
        for reward, done, terminated in signals:
            going = moving.view(*moving.shape, *[1] * (sums[done].ndim - 2)) & ~sums[done]
            sums[reward] += gamma**ahead * following[reward][env, last].where(going, 0)
            for flag in (done, terminated):
                sums[flag] |= going & following[flag][env, last]
    out = (
        batch.copy().set("next", following[env, last].update(sums)).set(STEPS, steps.unsqueeze(-1))
    )
    for key in keys:
        out.set(key(STEPS), steps[..., None, None].expand_as(sums[key("reward")]))
    return out
