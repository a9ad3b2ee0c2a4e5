"""N-step transitions that follow each agent's trajectory. TorchRL's know only an episode's end."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right

from graphrl.agents.groups import SIGNALS, AgentGroup

STEPS = "steps_to_next_obs"


def n_step(
    batch: TensorDictBase, groups: Sequence[AgentGroup], n: int, gamma: float
) -> TensorDictBase:
    """Move ``"next"`` up to ``n`` steps ahead in an ``[envs, time]`` batch, and sum the rewards.

    A transition stops early at the end of the episode or the batch, and where any agent is
    truncated, since only that graph holds its value.
    """
    following = batch["next"]
    stop = following["done"].squeeze(-1).clone()
    stop[:, -1] = True
    for group in groups:
        truncated = following[group.key("done")] & ~following[group.key("terminated")]
        stop |= truncated.flatten(2).any(-1)
    env = torch.arange(batch.shape[0], device=stop.device).unsqueeze(1)
    last = torch.arange(batch.shape[1], device=stop.device).expand_as(stop)
    signals = [tuple(map(group.key, SIGNALS)) for group in groups]
    if "reward" in following and SIGNALS not in signals:  # a team's, beside its agents'
        signals.append(SIGNALS)
    sums = {key: following[key].clone() for own in signals for key in own}
    steps = torch.ones_like(last)
    for ahead in range(1, n):
        moving = ~stop[env, last]
        last, steps = last + moving, steps + moving
        for reward, done, terminated in signals:
            going = expand_as_right(moving, sums[done]) & ~sums[done]
            sums[reward] += gamma**ahead * following[reward][env, last].where(going, 0)
            for flag in (done, terminated):
                sums[flag] |= going & following[flag][env, last]
    out = batch.copy().set("next", following[env, last].update(sums))
    out.set(STEPS, steps.unsqueeze(-1))
    for group in groups:
        out.set(group.key(STEPS), expand_as_right(steps, sums[group.key("reward")]))
    return out
