"""Returns that follow each agent's trajectory. TorchRL's know only an episode's end."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

from graphrl.agents.core import AgentGroup
from graphrl.agents.groups import SIGNALS

STEPS = "steps_to_next_obs"


def estimate_advantages(
    batch: TensorDictBase, group: AgentGroup, gamma: float, lmbda: float
) -> tuple[Tensor, Tensor]:
    """GAE's advantages and value targets, from the ``"state_value"`` of ``[envs, time]`` steps.

    The trace decays once for each action, so an action gets all rewards up to the agent's next
    one, discounted by env steps. The values of the steps on which it waits cancel out, unless the
    batch or a truncation ends on one.
    """
    following, key = batch["next"], group.key
    reward, done, terminated = (following[key(name)] for name in SIGNALS)
    decay = torch.where(group.acts(following).unsqueeze(-1), lmbda, 1.0)
    values = batch[key("state_value")], following[key("state_value")]
    return generalized_advantage_estimate(
        reward.new_full((), gamma), decay, *values, reward, done, terminated, time_dim=1
    )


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
    sums = {key: following[key].clone() for keys in signals for key in keys}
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


class RewardScale(nn.Module):
    """Divides rewards by ``min(largest reward so far, 3 * their root mean square)``.

    So most rewards end up from -1 to 1, which SAC's first entropy weight suits, and an outlier
    does not shrink the rest to nothing. Zeros do not count, so that a rare reward and a dense one
    come out alike. Nothing is subtracted, as that would change whether it pays to end an episode.
    """

    count: Tensor
    root_mean_square: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("count", "root_mean_square", "largest"):
            self.register_buffer(name, torch.zeros(()))

    def add(self, rewards: Tensor) -> None:
        paid = rewards[rewards != 0].cpu().double()
        if len(paid):
            count = float(self.count)
            squares = count * float(self.root_mean_square) ** 2 + float(paid.square().sum())
            self.count.add_(len(paid))
            self.root_mean_square.fill_((squares / (count + len(paid))) ** 0.5)
            self.largest.clamp_(min=float(paid.abs().max()))

    def forward(self, rewards: Tensor) -> Tensor:
        size = self.largest.minimum(3 * self.root_mean_square)
        return rewards / size.where(size > 0, 1)
