"""Double DQN, VDN and QMIX, on TorchRL's ``DQNLoss`` and ``QMixerLoss``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import ValueEstimators

from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Averages, Learner, MakeEncoder, metric_names
from graphrl.algorithms.off_policy import OffPolicy, OffPolicyLearner, bind
from graphrl.algorithms.option_losses import OptionDQNLoss, OptionQMixerLoss
from graphrl.modules.mixers import MonotonicMixer, SumMixer
from graphrl.modules.q import GraphQ, one_choice
from graphrl.settings import require_range
from graphrl.specs.groups import AgentGroup


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Double DQN with n-step returns, for one discrete choice per agent.

    The agents of a group share their weights and learn from their own rewards.

    Args:
        frames_per_batch: env steps collected between updates, over all envs.
        lr: Adam's learning rate.
        anneal_lr: lower the learning rate linearly to zero.
        gamma: the discount.
        max_grad_norm: gradients are clipped to this norm; 0 turns clipping off.
        shared_groups: all groups use one encoder.
        minibatch_size: env steps per gradient step.
        updates: gradient steps per batch.
        buffer_size: env steps kept for replay.
        warmup_frames: env steps collected before the first update.
        n_steps: the most rewards in one target. A target stays within its batch.
        tau: how far the target network moves at each gradient step.
        prioritized: replay steps with a large TD error more often.
        eps_init: the chance of a random legal action at first.
        eps_end: that chance after annealing.
        eps_fraction: the share of the run over which it anneals.
    """

    name = "dqn"

    eps_init: float = 1.0
    eps_end: float = 0.05
    eps_fraction: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 1, "eps_init", "eps_end")
        require_range(self, 1e-9, 1, "eps_fraction")

    def _networks(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[Any]:
        for group in env_schema.groups:
            one_choice(group, type(self).__name__)
        return [q.policy() for q in self._per_group(GraphQ, env_schema, make_encoder)]

    def _learner(
        self, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> Learner:
        return QLearner(self, env_schema, make_encoder, device)

    def _loss(
        self, q: GraphQ, env_schema: EnvSchema, group: AgentGroup, make_encoder: MakeEncoder
    ) -> Any:
        loss = OptionDQNLoss(
            q, loss_function="smooth_l1", double_dqn=True, action_space="categorical"
        )
        loss.set_keys(value=group.key("chosen_action_value"))
        return bind(loss, group, self.gamma, "action_value")


@dataclass(frozen=True, kw_only=True)
class VDN(DQN):
    """Team Q-learning for one group: the team's value is the sum of its agents'.

    The team earns the root reward, or else the sum of its agents' rewards. An agent that
    is truncated leaves the team, as one that terminates does. The arguments are those of
    :class:`DQN`.
    """

    name = "vdn"

    def _networks(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[Any]:
        names = [group.name for group in env_schema.groups if group.name is not None]
        if len(names) != 1 or len(env_schema.groups) != 1:
            raise ValueError(
                f"{type(self).__name__} mixes one group of agents, and this env has "
                f"{names or 'a single agent'}. Use DQN."
            )
        return super()._networks(env_schema, make_encoder)

    def _mixer(self, env_schema: EnvSchema, group: AgentGroup, make_encoder: MakeEncoder) -> Any:
        return SumMixer(group)

    def _loss(
        self, q: GraphQ, env_schema: EnvSchema, group: AgentGroup, make_encoder: MakeEncoder
    ) -> Any:
        mixer = self._mixer(env_schema, group, make_encoder)
        loss = OptionQMixerLoss(q, mixer, loss_function="smooth_l1", action_space="categorical")
        loss.set_keys(
            local_value=group.key("chosen_action_value"),
            action_value=group.key("action_value"),
            action=group.key("action"),
        )
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.gamma)
        return loss


@dataclass(frozen=True, kw_only=True)
class QMIX(VDN):
    """As :class:`VDN`, with a learned monotonic mixer that takes any number of agents."""

    name = "qmix"

    def _mixer(self, env_schema: EnvSchema, group: AgentGroup, make_encoder: MakeEncoder) -> Any:
        return MonotonicMixer(env_schema, group, make_encoder())


class QLearner(OffPolicyLearner):
    config: DQN

    def __init__(
        self, config: DQN, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> None:
        super().__init__()
        greedy = config._networks(env_schema, make_encoder)
        self._actors = [actor.q.policy(config.eps_init) for actor in greedy]
        self.policy, self.explorer = (
            config._policy(own).to(device) for own in (greedy, self._actors)
        )
        losses = [
            config._loss(actor.q, env_schema, group, make_encoder)
            for actor, group in zip(self._actors, env_schema.groups, strict=True)
        ]
        self.metric_names = metric_names(env_schema, "loss") | {"epsilon"}
        self._start(config, env_schema, losses, device)

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        config = self.config
        left = max(1 - progress / config.eps_fraction, 0)
        epsilon = config.eps_end + (config.eps_init - config.eps_end) * left
        for actor in self._actors:
            actor.epsilon.fill_(epsilon)
        return super().update(batch, progress) | {"epsilon": epsilon}

    def _transitions(self, batch: TensorDictBase) -> TensorDictBase:
        if isinstance(self.config, VDN) and "reward" not in batch["next"]:
            rewards = batch["next", self.env_schema.groups[0].key("reward")]
            batch = batch.copy().set(("next", "reward"), rewards.sum(-2))
        return super()._transitions(batch)

    def _loss(
        self, loss: Any, group: AgentGroup, sample: TensorDictBase, stats: Averages
    ) -> Tensor:
        value: Tensor = loss(sample)["loss"]
        sample["td_error"] = sample["td_error"].sqrt()  # these losses give its square
        stats.add(group, loss=value)
        return value
