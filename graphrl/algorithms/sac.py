"""Soft actor-critic, on TorchRL's ``SACLoss`` and ``DiscreteSACLoss``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule, SACLoss

from graphrl.agents.groups import AgentGroup
from graphrl.algorithms.base import Learner, metric_names
from graphrl.algorithms.networks import Networks
from graphrl.algorithms.off_policy import OffPolicy, OffPolicyLearner, bind
from graphrl.algorithms.option_losses import OptionSACLoss
from graphrl.policy.q import one_choice
from graphrl.settings import as_names, require_range


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic, for an action of continuous tensors or of one discrete choice.

    Each agent has its own soft value. The arguments up to ``prioritized`` are those of
    :class:`DQN`.

    Args:
        alpha_init: the first weight of the entropy, which is then tuned.
        target_entropy_weight: for a discrete action, the entropy to aim at, as a share of that
            of a uniform choice among the legal options. A continuous one aims at -1 per value.
        critic_only: the names of fields that the actor never sees.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> sac = gr.SAC(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Swarm, sac, frames=8, num_envs=2, validations=0)
    """

    name = "sac"
    action_kinds = ("categorical", "continuous", "selection")

    n_steps: int = 1
    alpha_init: float = 0.1
    target_entropy_weight: float = 0.3
    critic_only: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "critic_only", as_names(self.critic_only, "critic_only"))
        require_range(self, 1e-9, math.inf, "alpha_init")
        require_range(self, 0, 1, "target_entropy_weight")

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        for group in groups:
            if not _is_continuous(group):
                one_choice(group, "SAC takes continuous tensors, or else")
        super().check_groups(groups)

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        """An actor that does not read the ``critic_only`` fields."""
        return networks.actor(group, critic_only=self.critic_only)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        learner = SACLearner(self, networks, actors)
        reported = ("loss_actor", "loss_qvalue", "alpha", "entropy")
        learner.metric_names = metric_names(networks.groups, *reported)
        return learner


def _is_continuous(group: AgentGroup) -> bool:
    return all(part.kind == "continuous" for part in group.parts)


class SACLearner(OffPolicyLearner):
    algorithm: SAC

    def make_loss(
        self, networks: Networks, group: AgentGroup, actor: TensorDictModuleBase
    ) -> LossModule:
        algorithm = self.algorithm
        options = {"alpha_init": algorithm.alpha_init, "deactivate_vmap": True}
        if _is_continuous(group):
            critics = [networks._continuous_q(group) for _ in range(2)]
            values = sum(part.spec.shape.numel() for part in group.parts)
            loss = SACLoss(actor, critics, target_entropy=-values, **options)
            _ = loss.target_entropy  # its buffer appears on first use, and a checkpoint has it
            return bind(loss, group, algorithm.gamma, "state_action_value")
        qs = [networks.q(group) for _ in range(2)]
        loss = OptionSACLoss(actor, qs, action_space="categorical", target_entropy=0.0, **options)
        loss.entropy_share = algorithm.target_entropy_weight
        return bind(loss, group, algorithm.gamma, "action_value")

    def compute_loss(self, loss: LossModule, group: AgentGroup, sample: TensorDictBase) -> Tensor:
        out = loss(sample)
        # TorchRL's mean counts the empty slots, as zeros.
        share = group.counts_in_loss(sample).float().mean()
        terms = {name: out[name] for name in ("loss_actor", "loss_qvalue")}
        self.report(group, **terms, alpha=out["alpha"], entropy=out["entropy"] / share)
        return out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]
