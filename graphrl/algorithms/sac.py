"""Soft actor-critic, on TorchRL's ``SACLoss`` and ``DiscreteSACLoss``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import SACLoss

from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Averages, Learner, MakeEncoder, metric_names
from graphrl.algorithms.off_policy import OffPolicy, OffPolicyLearner, bind
from graphrl.algorithms.option_losses import OptionSACLoss
from graphrl.modules.actor import GraphActor
from graphrl.modules.q import ContinuousQ, GraphQ, one_choice
from graphrl.settings import require_range
from graphrl.specs.groups import AgentGroup


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic, for an action of continuous tensors or of one discrete choice.

    Each agent has its own soft value. The arguments up to ``prioritized`` are those of
    :class:`DQN`.

    Args:
        alpha_init: the first weight of the entropy, which is then tuned.
        target_entropy_weight: for a discrete action, the entropy to aim at, as a share of that
            of a uniform choice among the legal options. A continuous one aims at -1 per value.
    """

    name = "sac"

    n_steps: int = 1
    alpha_init: float = 0.1
    target_entropy_weight: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1e-9, math.inf, "alpha_init")
        require_range(self, 0, 1, "target_entropy_weight")

    def _networks(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[Any]:
        for group in env_schema.groups:
            if not _continuous(group):
                one_choice(group, "SAC takes continuous tensors, or else")
        return self._per_group(GraphActor, env_schema, make_encoder)

    def _learner(
        self, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> Learner:
        return SACLearner(self, env_schema, make_encoder, device)


def _continuous(group: AgentGroup) -> bool:
    return all(part.kind == "continuous" for part in group.parts)


class SACLearner(OffPolicyLearner):
    def __init__(
        self, config: SAC, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> None:
        super().__init__()
        actors = config._networks(env_schema, make_encoder)
        self.policy = self.explorer = config._policy(actors).to(device)
        options = {"alpha_init": config.alpha_init, "deactivate_vmap": True}
        losses = []
        for actor, group in zip(actors, env_schema.groups, strict=True):
            if _continuous(group):
                qs: list[Any] = [ContinuousQ(env_schema, group, make_encoder()) for _ in range(2)]
                values = sum(part.spec.shape.numel() for part in group.parts)
                loss = SACLoss(actor, qs, target_entropy=-values, **options)
                _ = loss.target_entropy  # its buffer appears on first use, and a checkpoint has it
                losses.append(bind(loss, group, config.gamma, "state_action_value"))
            else:
                qs = [
                    GraphQ(env_schema, group=group.name, encoder=make_encoder()) for _ in range(2)
                ]
                loss = OptionSACLoss(
                    actor, qs, action_space="categorical", target_entropy=0.0, **options
                )
                loss.entropy_share = config.target_entropy_weight
                losses.append(bind(loss, group, config.gamma, "action_value"))
        self.metric_names = metric_names(
            env_schema, "loss_actor", "loss_qvalue", "alpha", "entropy"
        )
        self._start(config, env_schema, losses, device)

    def _loss(
        self, loss: Any, group: AgentGroup, sample: TensorDictBase, stats: Averages
    ) -> Tensor:
        out = loss(sample)
        # TorchRL's mean counts the empty slots, as zeros.
        present = sample[group.key("mask")].float().mean() if group.name else 1
        terms = {name: out[name] for name in ("loss_actor", "loss_qvalue")}
        stats.add(group, **terms, alpha=out["alpha"], entropy=out["entropy"] / present)
        return out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]
