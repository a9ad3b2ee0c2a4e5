"""REINFORCE with a baseline for each instance, as in POMO, and what imitation shares with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from graphrl.agents.core import NOT_PADDING, AgentGroup
from graphrl.agents.schema import SlotGroup
from graphrl.algorithms.base import ACTION_KINDS, Algorithm, Learner, draw_minibatches, metric_names
from graphrl.envs.accounts import discount, duration_of
from graphrl.inference.seats import FIXED, RIVALS
from graphrl.policy.actor import distribution_of
from graphrl.policy.networks import Networks
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps
from graphrl.settings import require_range


class LikelihoodAlgorithm(Algorithm):
    """Raises the weighted log-probability of stored actions. A subclass has these settings."""

    action_kinds = ACTION_KINDS
    takes_turns = data_parallel = True

    minibatch_size: int
    memory: bool

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.actor(group, memory=self.memory)


class LikelihoodLearner(Learner):
    """Learns from ``[rows, time]`` batches. With memory, each row is one episode.

    With ``least_squares``, the mean of a continuous action learns as by least squares.
    """

    algorithm: LikelihoodAlgorithm

    def __init__(
        self,
        algorithm: LikelihoodAlgorithm,
        networks: Networks,
        actors: list[TensorDictModuleBase],
        entropy_coeff: float = 0,
        least_squares: bool = False,
    ) -> None:
        super().__init__(algorithm, actors)
        self.groups, self._actors = networks.groups, actors
        self._entropy_coeff, self._least_squares = entropy_coeff, least_squares
        self._is_only_group = len(networks.env_schema.groups) == 1
        self.metric_names = metric_names(self.groups, "loss", "entropy")

    def returns(self, batch: TensorDictBase, group: AgentGroup) -> Tensor:
        """What a group earned in each whole episode, on the CPU. A team's reward counts once."""
        if not isinstance(group, SlotGroup) or (group.team and self._is_only_group):
            return self._discounted(batch, group, batch["next", "reward"]).squeeze(-1)
        return self.returns_by_slot(batch, group).sum(-1)

    def returns_by_slot(self, batch: TensorDictBase, group: AgentGroup) -> Tensor:
        """``[episodes, capacity]``. The agents of a team share its reward out."""
        alive = group.takes_part(batch)
        earned = group.signals(batch["next"])["reward"].squeeze(-1).where(alive, 0)
        if group.team:
            earned = earned / alive.sum(-1, keepdim=True).clamp(min=1)
        return self._discounted(batch, group, earned)

    def _discounted(self, batch: TensorDictBase, group: AgentGroup, earned: Tensor) -> Tensor:
        """From ``[episodes, time, columns]`` rewards to their sums, as seen from the start."""
        duration = duration_of(batch).cpu().double()
        weights = discount(self.algorithm.gamma, duration.cumsum(1) - duration)
        returns = (earned.where(batch[NOT_PADDING].unsqueeze(-1), 0).cpu() * weights).sum(1)
        if not returns.isfinite().all():  # fit would take a NaN for an episode to leave out
            raise FloatingPointError(f"{group.label} got a reward that is NaN or infinite.")
        return returns

    def fit(self, batch: TensorDictBase, weights: Sequence[Tensor], epochs: int = 1) -> None:
        """Each group has a weight for each row, or for each of its slots. NaN leaves one out."""
        items, device = batch.exclude("next", "collector").copy(), batch["done"].device
        real = batch.get(NOT_PADDING, torch.ones(batch.shape, dtype=torch.bool, device=device))
        used = torch.zeros_like(real)
        for group, weight in zip(self.groups, weights, strict=True):
            weight = weight.float().to(device).view(len(batch), 1, -1)
            weight = weight.where(real.unsqueeze(-1), torch.nan)
            used |= ~weight.isnan().all(-1)
            counted = group.counts_in_loss(batch)
            weight = weight.where(counted.reshape(*batch.shape, -1), torch.nan)
            items[group.key("weight")] = weight.view(counted.shape)
        items = self._with_new_memory(items[used.any(1)]) if self.algorithm.memory else items[used]
        is_counted = [~items[group.key("weight")].isnan() for group in self.groups]
        agents = torch.stack([flags.unsqueeze(-1).flatten(1).sum(1) for flags in is_counted], 1)
        frames, size = int(used.sum()), self.algorithm.minibatch_size
        for index, counts, means in draw_minibatches(self, agents, frames, size, epochs):
            self._step(items[index], counts, means)

    def _with_new_memory(self, episodes: TensorDictBase) -> TensorDictBase:
        """Equal stored states make an actor run its memory along each row, from its start."""
        for group, actor in zip(self.groups, self._actors, strict=True):
            present, width = group.is_present(episodes), policies_in(actor)[0].trunk.width
            for name in ("memory", "next_memory"):
                zeros = torch.zeros(*present.shape, width, device=present.device)
                episodes.set(group.key(name), zeros)
            if not isinstance(group, SlotGroup):
                episodes.set("is_init", torch.zeros_like(episodes["done"]))
        return episodes

    def _step(self, minibatch: TensorDictBase, counts: np.ndarray, means: np.ndarray) -> None:
        """``counts`` has the agents of each group here, and ``means`` those of a mean learner."""
        total = torch.zeros((), device=minibatch["done"].device, requires_grad=True)
        flat = FlatSteps(minibatch)
        for number in means.nonzero()[0].tolist():
            if counts[number]:
                terms = self._terms(flat, number, float(means[number]))
            else:  # these count in the mean that is logged, as they do in the mean gradient
                names = ("loss", "entropy") if self._entropy_coeff else ("loss",)
                terms = dict.fromkeys(names, total.new_zeros(()))
            self.report(self.groups[number], **terms)
            total = total + terms["loss"] - self._entropy_coeff * terms.get("entropy", 0)
        if means.any():
            self.descend(total)

    def _terms(self, flat: FlatSteps, number: int, count: float) -> dict[str, Tensor]:
        """A group's loss, and its entropy if that has a weight, as sums over ``count``."""
        group = self.groups[number]
        weights = flat.steps[group.key("weight")][group.is_present(flat.steps)]
        counted = ~weights.isnan()
        shares = counted / count
        distribution = distribution_of(self._actors[number], flat, group)
        likelihood = distribution.fit if self._least_squares else distribution.log_prob
        loss = -(shares * weights.nan_to_num() * likelihood(flat.steps[group.key("action")])).sum()
        if not self._entropy_coeff:
            return {"loss": loss}
        return {"loss": loss, "entropy": (shares * distribution.entropy()).sum()}


@dataclass(frozen=True, kw_only=True)
class REINFORCE(LikelihoodAlgorithm):
    """Policy gradients without a critic, for every kind of action.

    Each instance is played several times. An episode's advantage is its return less the mean of
    its instance, over the deviation of these differences in the batch. The agents of a group
    share the sum of their rewards, unless that is always 0: each then learns from its own.
    :class:`Algorithm` explains the arguments that are not listed here.

    Args:
        frames_per_batch: the least env steps between updates. Each env plays whole episodes.
        gamma: discounts each reward from the start of its episode.
        samples: the episodes of each instance.
        minibatch_size: env steps per gradient step. Each step is learned from once.
        entropy_coeff: the weight of the entropy bonus.
        memory: give each agent a GRU state, trained through whole episodes.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> reinforce = gr.REINFORCE(samples=4, frames_per_batch=32)
        >>> run = gr.train(VertexCover, reinforce, frames=32, num_envs=4, validations=0)
    """

    name = "reinforce"

    frames_per_batch: int = 1024
    gamma: float = 1.0
    samples: int = 8
    minibatch_size: int = 1024
    entropy_coeff: float = 0.0
    memory: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 2, math.inf, "samples")
        require_range(self, 1, math.inf, "minibatch_size")
        require_range(self, 0, math.inf, "entropy_coeff")

    @property
    def episodes_per_instance(self) -> int:
        return self.samples

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return REINFORCELearner(self, networks, actors, self.entropy_coeff)


class REINFORCELearner(LikelihoodLearner):
    algorithm: REINFORCE

    def update(self, batch: TensorDictBase, progress: float) -> None:
        self.fit(batch, [self.advantages(self._own_returns(batch, group)) for group in self.groups])

    def _own_returns(self, batch: TensorDictBase, group: AgentGroup) -> Tensor:
        """Each slot's, if they are rivals: in self-play, or where their sum is always 0."""
        if not isinstance(group, SlotGroup) or group.team:
            return self.returns(batch, group)
        by_slot = self.returns_by_slot(batch, group)
        are_seats = len(self.groups) == 1 and group.key(FIXED, RIVALS) in batch.keys(True)
        is_zero_sum = (by_slot.sum(1).abs() <= 1e-6 * by_slot.abs().sum(1)).all()
        return by_slot if are_seats or is_zero_sum else by_slot.sum(1)

    def advantages(self, returns: Tensor) -> Tensor:
        by_instance = returns.unflatten(0, (-1, self.algorithm.samples))
        by_instance = by_instance - by_instance[:, :1]  # so that equal returns give exact zeros
        ahead = (by_instance - by_instance.mean(1, keepdim=True)).flatten(0, 1)
        deviation = torch.cat(self.from_each_learner(ahead.flatten())).square().mean().sqrt()
        return ahead / deviation if deviation else ahead
