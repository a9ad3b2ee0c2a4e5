"""PPO for one agent, IPPO and MAPPO, on TorchRL's ``GAE`` and ``ClipPPOLoss``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.algorithms.base import ACTION_KINDS, Algorithm, Learner, metric_names
from graphrl.algorithms.networks import Networks
from graphrl.algorithms.turns import estimate_advantages
from graphrl.policy.reuse import Together, reuse
from graphrl.policy.scaling import moments_of, pooled
from graphrl.policy.trust import trusted_steps
from graphrl.settings import as_names, require_range
from graphrl.specs.ids import EMPTY

_STATISTICS = ("entropy", "kl_approx", "clip_fraction")
_REPORTED = ("loss_objective", "loss_critic", *_STATISTICS)

Gather = Callable[[Tensor], list[Tensor]]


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
        critic_only: the names of fields that the actor never sees. The critic then has an encoder
            of its own.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> ippo = gr.PPO(frames_per_batch=32, centralized=False)
        >>> run = gr.train(Swarm, ippo, frames=32, validations=0)
    """

    name = "ppo"
    action_kinds = ACTION_KINDS
    takes_turns = data_parallel = True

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
    critic_only: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "critic_only", as_names(self.critic_only, "critic_only"))
        require_range(self, 1, math.inf, "minibatch_size", "epochs")
        require_range(self, 0, 1, "lmbda", "clip_epsilon")
        require_range(self, 0, math.inf, "entropy_coeff", "critic_coeff")

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.actor(group, memory=self.memory, critic_only=self.critic_only)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return PPOLearner(self, networks, actors)


class PPOLearner(Learner):
    algorithm: PPO
    groups: Sequence[GroupPPO]

    def __init__(
        self, algorithm: PPO, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, actors)
        # Checkpoints name a shared weight by its first path, and those of PPO go through groups.
        policy = self.policy
        del self.policy, self.explorer
        pairs = zip(networks.groups, actors, strict=True)
        self.add_module(
            "groups", nn.ModuleList(GroupPPO(algorithm, networks, *pair) for pair in pairs)
        )
        self.policy = policy
        # Values are nearly free while collecting, as the encoder has just run for the actor.
        self.explorer = Together(*actors, *(own.critic for own in self.groups))
        self.metric_names = metric_names(networks.groups, *_REPORTED)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.algorithm.lr, eps=1e-5, fused=True)]

    def update(self, batch: TensorDictBase, progress: float) -> None:
        batch = batch.copy()
        for own in self.groups:
            own.estimate(batch)
            own.normalize(batch, self.from_each_learner)
        items = batch.exclude("next", "collector")
        if not self.algorithm.memory:  # which needs whole sequences
            items = items.reshape(-1)
        minibatches = self._draw_minibatches(len(items), batch.numel())
        # Counted ahead, so that a step waits neither for the device nor for the other learners.
        counts = np.stack([own.count_agents(items, minibatches) for own in self.groups], 1)
        means = np.mean(self.from_each_learner(counts), 0)
        order = torch.cat(minibatches).to(batch["done"].device).split(list(map(len, minibatches)))
        for index, own_counts, mean_counts in zip(order, counts, means, strict=True):
            self._step(items[index], own_counts, mean_counts)

    def _draw_minibatches(self, items: int, frames: int) -> list[Tensor]:
        count = math.ceil(sum(self.from_each_learner(frames)) / self.algorithm.minibatch_size)
        epochs = (torch.randperm(items) for _ in range(self.algorithm.epochs))
        return [index for order in epochs for index in order.tensor_split(min(count, items))]

    def _step(self, minibatch: TensorDictBase, counts: np.ndarray, means: np.ndarray) -> None:
        """``counts`` and their ``means`` over the learners are ``[groups, (acting, present)]``."""
        losses = []
        with reuse(weights_fixed=True), trusted_steps():
            for own, count, mean in zip(self.groups, counts, means, strict=True):
                if mean[0]:
                    loss, statistics = own.loss(minibatch, *(count / mean).tolist())
                    losses.append(loss)
                    self.report(own.group, **statistics)
        if losses:  # with nobody present, even a zero gradient would move Adam
            self.descend(sum(losses[1:], losses[0]))


class GroupPPO(nn.Module):
    """The critic, advantages and loss of one group."""

    def __init__(
        self, config: PPO, networks: Networks, group: AgentGroup, actor: TensorDictModuleBase
    ) -> None:
        super().__init__()
        self.config, self.group, key = config, group, group.key
        self.critic = networks.critic(
            group,
            share="policy" if config.shared_critic else "critic",
            centralized=config.centralized,
            pooling=config.pooling,
            turns=isinstance(group, SlotGroup),
        )
        # It holds gamma and lmbda, under the names that checkpoints have.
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
        self.clip.set_keys(value=key("state_value"), terminated=key("terminated"), **keys)
        self.clip.loss_mask_key = group.loss_mask_key
        self.clip._has_critic = False  # its one mask would leave out the values of those who wait
        self.register_buffer("moments", torch.zeros(3))  # running 1, target and target squared

    moments: Tensor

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
        estimate_advantages(self.gae, batch, self.group)

    def _values(self, steps: TensorDictBase) -> Tensor:
        chunks = steps.select(*self.critic.in_keys).split(self.config.minibatch_size)
        return torch.cat([self.critic(chunk)[self.critic.out_keys[0]] for chunk in chunks])

    @torch.no_grad()
    def normalize(self, batch: TensorDictBase, gather: Gather = lambda own: [own]) -> None:
        """Standardise over those who acted, and blank the rest. TorchRL's would count them."""
        key, counted = self.group.key, self.group.counts_in_loss(batch).unsqueeze(-1)
        alive = self.group.takes_part(batch).unsqueeze(-1)  # the critic learns from waiting too
        advantage, target = batch[key("advantage")], batch[key("value_target")]
        count, mean, deviation = reduce(pooled, gather(moments_of(target[alive]))).tolist()
        if count:
            seen = self.moments.new_tensor([1, mean, mean**2 + deviation**2])
            _, shift, square = self.moments.lerp_(seen, 0.1) / self.moments[0]
            self.critic.rescale(shift, (square - shift**2).clamp(min=1e-4).sqrt())
        _, mean, deviation = reduce(pooled, gather(moments_of(advantage[counted]))).tolist()
        batch.set(key("advantage"), ((advantage - mean) / (deviation + 1e-6)).where(counted, 0))
        batch.set(key("value_target"), target.where(alive, 0))
        if isinstance(self.group, SlotGroup):
            log_prob, ids = batch[key("action_log_prob")], batch[key("id")]
            batch.set(key("action_log_prob"), log_prob.where(counted.squeeze(-1), 0))
            batch.set(key("id"), ids.where(alive.squeeze(-1), EMPTY))

    def count_agents(self, items: TensorDictBase, minibatches: list[Tensor]) -> np.ndarray:
        """For each minibatch, how many act and how many are present."""
        flags = torch.stack([self.group.counts_in_loss(items), self.group.is_present(items)], -1)
        per_item = flags.reshape(len(items), -1, 2).sum(1).cpu().numpy()
        return np.array([per_item[index.numpy()].sum(0) for index in minibatches])

    def loss(
        self, minibatch: TensorDictBase, policy_weight: float = 1, critic_weight: float = 1
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and what to report. A weight is our agents over those of a mean learner."""
        total = self.moments.new_zeros((), requires_grad=True)
        statistics = dict.fromkeys(_REPORTED, total)
        if policy_weight:
            out = self.clip(minibatch)
            total = policy_weight * (out["loss_objective"] + out["loss_entropy"])
            # TorchRL masks its losses but not its statistics, to which empty slots add zeros.
            factor = policy_weight / self.group.counts_in_loss(minibatch).float().mean()
            statistics |= {name: out[name] * factor for name in _STATISTICS}
            statistics["loss_objective"] = policy_weight * out["loss_objective"]
        if critic_weight:
            critic = self._value_loss(minibatch) * (critic_weight / self.critic.scale**2)
            total = total + self.config.critic_coeff * critic
            statistics["loss_critic"] = critic
        return total, statistics

    def _value_loss(self, minibatch: TensorDictBase) -> Tensor:
        """The mean over all who are present. An empty slot has zeros on both sides."""
        key = self.group.key
        error = self.critic(minibatch.copy())[key("state_value")] - minibatch[key("value_target")]
        return error.square().sum() / self.group.is_present(minibatch).sum()
