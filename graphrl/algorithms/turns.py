"""Advantages for agents that wait between their actions."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import generalized_advantage_estimate

from graphrl.agents.groups import SIGNALS, AgentGroup


def estimate_advantages(gae: GAE, batch: TensorDictBase, group: AgentGroup) -> None:
    """As ``gae(batch)`` on ``[envs, time]`` steps, with a trace that decays once for each action.

    An action so gets all rewards up to the agent's next one, discounted by env steps. The values
    of the waiting steps cancel out, unless the batch or a truncation ends on one.
    """
    following, key = batch["next"], group.key
    reward, done, terminated = (following[key(name)] for name in SIGNALS)
    acts_next = group.acts(following).unsqueeze(-1)
    advantage, target = generalized_advantage_estimate(
        gae.gamma,
        torch.where(acts_next, gae.lmbda, 1),
        batch[key("state_value")],
        following[key("state_value")],
        reward,
        done,
        terminated,
        time_dim=1,
    )
    batch.set(key("advantage"), advantage).set(key("value_target"), target)
