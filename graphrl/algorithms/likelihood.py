"""What REINFORCE and imitation share: raising the weighted log-probability of stored actions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.agents.groups import SlotGroup
from graphrl.algorithms.base import Algorithm, Learner, metric_names
from graphrl.policy.actor import distribution_of
from graphrl.policy.networks import Networks
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps

REAL = ("collector", "mask")
"""In a batch of whole episodes: the steps that are not padding."""


class LikelihoodLearner(Learner):
    """Learns from ``[rows, time]`` batches. With ``memory``, each row is one episode.

    With ``least_squares``, the mean of a continuous action learns as by least squares.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        networks: Networks,
        actors: list[TensorDictModuleBase],
        *,
        minibatch_size: int,
        memory: bool,
        entropy_coeff: float = 0,
        least_squares: bool = False,
    ) -> None:
        super().__init__(algorithm, actors)
        self.groups, self._actors = networks.groups, actors
        self._minibatch_size, self._memory = minibatch_size, memory
        self._entropy_coeff, self._least_squares = entropy_coeff, least_squares
        self._is_only_group = len(networks.env_schema.groups) == 1
        self.metric_names = metric_names(self.groups, "loss", "entropy")

    def returns(self, batch: TensorDictBase, group: AgentGroup) -> Tensor:
        """What a group earned in each whole episode, on the CPU. A team's reward counts once."""
        following = batch["next"]
        if not isinstance(group, SlotGroup) or (group.team and self._is_only_group):
            earned = following["reward"].squeeze(-1)
        else:
            alive = group.takes_part(batch)
            earned = group.signals(following)["reward"].squeeze(-1).where(alive, 0).sum(-1)
            if group.team:
                earned = earned / alive.sum(-1).clamp(min=1)
        discount = self.algorithm.gamma ** torch.arange(batch.shape[1], dtype=torch.float64)
        returns = (earned.where(batch[REAL], 0).cpu() * discount).sum(1)
        if not returns.isfinite().all():  # fit would take a NaN for an episode to leave out
            raise FloatingPointError(f"{group.label} got a reward that is NaN or infinite.")
        return returns

    def fit(self, batch: TensorDictBase, weights: Sequence[Tensor], epochs: int = 1) -> None:
        """``weights`` has one for each group and row. A row whose weight is NaN is left out."""
        items = batch.exclude("next", "collector")
        items["weight"] = _weights_by_step(batch, weights)
        used = ~items["weight"].isnan().all(-1)
        items = self._with_new_memory(items[used.any(1)]) if self._memory else items[used]
        agents = self._count_agents(items)
        frames, lengths = zip(*self.from_each_learner((int(used.sum()), len(items))), strict=True)
        count = min(math.ceil(sum(frames) / self._minibatch_size), max(lengths))
        if not count:
            return
        for _ in range(epochs):
            minibatches = torch.randperm(len(items)).tensor_split(count)
            counts = np.array([agents[index.numpy()].sum(0) for index in minibatches])
            means = np.mean(self.from_each_learner(counts), 0)
            for index, local_counts, mean_counts in zip(minibatches, counts, means, strict=True):
                self._step(items[index.to(used.device)], local_counts, mean_counts)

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

    def _weights(self, items: TensorDictBase, number: int) -> Tensor:
        """The weight of each agent of a group, with NaN for those who do not count."""
        counted, weight = self.groups[number].counts_in_loss(items), items["weight"][..., number]
        if counted.ndim > weight.ndim:
            weight = weight.unsqueeze(-1)
        return weight.where(counted, torch.nan)

    def _count_agents(self, items: TensorDictBase) -> np.ndarray:
        """``[items, groups]``."""
        counted = [~self._weights(items, number).isnan() for number in range(len(self.groups))]
        sums = [flags.unsqueeze(-1).flatten(1).sum(1) for flags in counted]
        return torch.stack(sums, 1).cpu().numpy()

    def _step(self, minibatch: TensorDictBase, counts: np.ndarray, means: np.ndarray) -> None:
        """``counts`` has the agents of each group here, and ``means`` those of a mean learner."""
        total = torch.zeros((), device=minibatch["done"].device, requires_grad=True)
        flat = FlatSteps(minibatch)
        for number in counts.nonzero()[0].tolist():
            total = total + float(counts[number] / means[number]) * self._loss(flat, number)
        if means.any():
            self.descend(total)

    def _loss(self, flat: FlatSteps, number: int) -> Tensor:
        group = self.groups[number]
        weights = self._weights(flat.steps, number)[group.is_present(flat.steps)]
        counted = ~weights.isnan()
        shares = counted / counted.sum()
        distribution = distribution_of(self._actors[number], flat, group)
        likelihood = distribution.fit if self._least_squares else distribution.log_prob
        loss = -(shares * weights.nan_to_num() * likelihood(flat.steps[group.key("action")])).sum()
        self.report(group, loss=loss)
        if not self._entropy_coeff:
            return loss
        entropy = (shares * distribution.entropy()).sum()
        self.report(group, entropy=entropy)
        return loss - self._entropy_coeff * entropy


def _weights_by_step(batch: TensorDictBase, weights: Sequence[Tensor]) -> Tensor:
    """``[rows, time, groups]``: the weight of each step's row, with NaN on the padding."""
    by_row = torch.stack(list(weights), -1).float().to(batch["done"].device)
    by_step = by_row.unsqueeze(1).expand(*batch.shape, -1)
    real = batch.get(REAL, None)
    return by_step if real is None else by_step.where(real.unsqueeze(-1), torch.nan)
