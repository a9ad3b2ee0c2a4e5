"""PPO for one agent, IPPO and MAPPO, on TorchRL's ``GAE`` and ``ClipPPOLoss``."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import (
    Algorithm,
    Averages,
    Learner,
    MakeEncoder,
    descend,
    metric_names,
)
from graphrl.algorithms.stock import standardize
from graphrl.modules.actor import GraphActor
from graphrl.modules.critic import GraphCritic
from graphrl.modules.reuse import Together, reuse
from graphrl.settings import require_range
from graphrl.specs.groups import AgentGroup
from graphrl.specs.ids import EMPTY

_STATISTICS = ("entropy", "kl_approx", "clip_fraction")


@dataclass(frozen=True, kw_only=True)
class PPO(Algorithm):
    """Proximal policy optimisation, for every kind of action.

    The agents of a group share their weights. Advantages and value targets are normalised over
    the agents that are present.

    Args:
        frames_per_batch: env steps collected between updates, over all envs.
        lr: Adam's learning rate.
        gamma: the discount.
        max_grad_norm: gradients are clipped to this norm; 0 turns clipping off.
        shared_groups: all groups use one encoder.
        minibatch_size: env steps per gradient step.
        epochs: passes over each batch.
        lmbda: GAE's trace decay.
        clip_epsilon: the clip range of an agent's joint probability ratio.
        entropy_coeff: the weight of the entropy bonus.
        critic_coeff: the weight of the value loss.
        anneal_lr: lower the learning rate linearly to zero.
        centralized: an agent's value sees the pooled graph (MAPPO), not only its node (IPPO).
        pooling: the critic's ``pooling``.
        shared_critic: the critic uses the actor's encoder, which halves the cost of an update.
        memory: give each agent a GRU state, trained through the steps of a batch.
    """

    name = "ppo"

    frames_per_batch: int = 1024
    minibatch_size: int = 256
    epochs: int = 4
    lmbda: float = 0.95
    clip_epsilon: float = 0.2
    entropy_coeff: float = 0.01
    critic_coeff: float = 0.5
    centralized: bool = True
    pooling: Literal["mean", "sum"] = "mean"
    shared_critic: bool = True
    memory: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "minibatch_size", "epochs")
        require_range(self, 0, 1, "lmbda", "clip_epsilon")
        require_range(self, 0, math.inf, "entropy_coeff", "critic_coeff")

    def _networks(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[Any]:
        return self._per_group(GraphActor, env_schema, make_encoder, memory=self.memory)

    def _learner(
        self, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> Learner:
        return PPOLearner(self, env_schema, make_encoder, device)


class PPOLearner(Learner):
    def __init__(
        self, config: PPO, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> None:
        super().__init__()
        self.config = config
        actors = config._networks(env_schema, make_encoder)
        encoders = [actor.trunk.encoder for actor in actors]
        if not config.shared_critic:
            encoders = config._encoders(env_schema, make_encoder)
        self.groups: Any = nn.ModuleList(
            GroupPPO(config, env_schema, *members)
            for members in zip(env_schema.groups, actors, encoders, strict=True)
        )
        self.policy = config._policy(actors)
        # Values are nearly free while collecting, as the encoder has just run for the actor.
        self.explorer = Together(*actors, *(group.critic for group in self.groups))
        self.metric_names = metric_names(env_schema, "loss_objective", "loss_critic", *_STATISTICS)
        self.to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), config.lr, eps=1e-5, fused=True)

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        config, stats = self.config, Averages()
        config._anneal(self.optimizer, progress)
        batch = batch.copy()
        for group in self.groups:
            group.estimate(batch)
            group.normalize(batch)
        for minibatch in self._minibatches(batch.exclude("next", "collector")):
            with reuse(weights_fixed=True):
                losses = [g.loss(minibatch, stats) for g in self.groups if g.alive(minibatch).any()]
            if losses:  # with nobody present, even a zero gradient would move Adam
                total = torch.stack(losses).sum()
                stats.add(None, grad_norm=descend(self.optimizer, total, config.max_grad_norm))
        return stats.result()

    def _minibatches(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        count = math.ceil(batch.numel() / self.config.minibatch_size)
        items = batch if self.config.memory else batch.reshape(-1)  # memory needs whole sequences
        for _ in range(self.config.epochs):
            for index in torch.randperm(len(items)).tensor_split(min(count, len(items))):
                yield items[index]


class GroupPPO(nn.Module):
    """The critic, advantages and loss of one group."""

    def __init__(
        self,
        config: PPO,
        env_schema: EnvSchema,
        group: AgentGroup,
        actor: GraphActor,
        encoder: nn.Module,
    ) -> None:
        super().__init__()
        self.config, self.group, key = config, group, group.key
        self.critic = GraphCritic(
            env_schema,
            group=group.name,
            encoder=encoder,
            centralized=config.centralized,
            pooling=config.pooling,
        )
        self.gae = GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=None, vectorized=False)
        self.clip = ClipPPOLoss(
            actor,
            self.critic,
            clip_epsilon=config.clip_epsilon,
            entropy_coeff=config.entropy_coeff,
            loss_critic_type="l2",
            log_explained_variance=False,
            functional=False,
        )
        keys = {name: key(name) for name in ("advantage", "value_target", "reward", "done")}
        for module in (self.gae, self.clip):
            module.set_keys(value=key("state_value"), terminated=key("terminated"), **keys)
        self.clip.loss_mask_key = group.loss_mask_key
        self.register_buffer("moments", torch.zeros(3))  # running 1, target and target squared

    moments: Tensor

    def alive(self, td: TensorDictBase) -> Tensor:
        """Who acted, ``[*batch, 1]`` or ``[*batch, capacity, 1]``."""
        if self.group.name is None:
            return torch.ones_like(td["done"])
        return td[self.group.key("mask")].unsqueeze(-1)

    @torch.no_grad()
    def estimate(self, batch: TensorDictBase) -> None:
        """Write advantages and value targets, from the values that the explorer wrote."""
        self.group.fill_signals(batch)
        values = batch[self.group.key("state_value")]
        # A next graph is the following step's graph, so only the others need their own pass.
        cut = batch["next", "done"].squeeze(-1).clone()
        cut[:, -1] = True
        following = values.roll(-1, 1)
        following[cut] = self._values(batch["next"][cut])
        batch["next"].set(self.group.key("state_value"), following)
        self.gae(batch, time_dim=1)

    def _values(self, steps: TensorDictBase) -> Tensor:
        chunks = steps.select(*self.critic.in_keys).split(self.config.minibatch_size)
        return torch.cat([self.critic(chunk)[self.critic.out_keys[0]] for chunk in chunks])

    @torch.no_grad()
    def normalize(self, batch: TensorDictBase) -> None:
        """Standardise over those who acted, and blank the rest. TorchRL's would count them."""
        key, alive = self.group.key, self.alive(batch)
        advantage, target = batch[key("advantage")], batch[key("value_target")]
        if alive.any():
            acted = target[alive]
            seen = torch.stack([acted.new_ones(()), acted.mean(), acted.square().mean()])
            _, mean, square = self.moments.lerp_(seen, 0.1) / self.moments[0]
            self.critic._rescale(mean, (square - mean**2).clamp(min=1e-4).sqrt())
        batch.set(key("advantage"), standardize(advantage, alive))
        batch.set(key("value_target"), target.where(alive, 0))
        if self.group.name is not None:
            for name, blank in (("action_log_prob", 0), ("id", EMPTY)):
                batch.set(key(name), batch[key(name)].where(alive.squeeze(-1), blank))

    def loss(self, minibatch: TensorDictBase, stats: Averages) -> Tensor:
        out = self.clip(minibatch)
        critic = out["loss_critic"] / self.critic.scale**2
        # TorchRL masks its losses but not its statistics, to which empty slots add zeros.
        present = self.alive(minibatch).float().mean()
        rescaled = {name: out[name] / present for name in _STATISTICS}
        stats.add(self.group, loss_objective=out["loss_objective"], loss_critic=critic, **rescaled)
        return out["loss_objective"] + out["loss_entropy"] + self.config.critic_coeff * critic
