"""The distribution of one part of an action. ``normals.py`` has our continuous one."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    TransformedDistribution,
    kl_divergence,
)

from graphrl.agents.core import ActionPart
from graphrl.agents.legal import LegalActions


class PartDistribution(Protocol):
    """The distribution of one part. The numbers that it gives for a unit are summed."""

    has_rsample: bool

    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor: ...


class Choices:
    """Independent categorical choices, each over its own legal options."""

    has_rsample = False

    def __init__(self, options: LegalActions, scores: Tensor) -> None:
        self.options, self.scores, self._has_grad = options, scores, torch.is_grad_enabled()

    @cached_property
    def log_probs(self) -> Tensor:
        with torch.set_grad_enabled(self._has_grad):  # sample() may ask first, under no_grad
            return self.options.choices.log_softmax(self.scores)

    def sample(self) -> Tensor:
        noise = torch.empty_like(self.log_probs).exponential_().log()
        return self.options.best(self.log_probs.detach() - noise)

    def mode(self) -> Tensor:
        return self.options.best(self.scores)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.options.choices.sum(self.log_probs * self.options.taken(action))

    def entropy(self) -> Tensor:
        return -self.options.choices.sum(self.log_probs.exp() * self.log_probs)

    def kl(self, other: Choices) -> Tensor:
        return self.options.choices.sum(self.log_probs.exp() * (self.log_probs - other.log_probs))


class UsersDistribution:
    """The torch distribution that a user's head gave for a continuous part."""

    def __init__(self, part: ActionPart, dist: object, units: int) -> None:
        self.part, self.shape = part, (units, *part.format.shape)
        expected = f"The head of {part.name!r} must return a torch distribution"
        if not isinstance(dist, Distribution):
            raise ValueError(f"{expected}, got a {type(dist).__name__}.")
        if (found := (*dist.batch_shape, *dist.event_shape)) != self.shape:
            raise ValueError(f"{expected} of shape {list(self.shape)}, got {list(found)}.")
        self.dist, self.has_rsample = dist, dist.has_rsample

    def sample(self) -> Tensor:
        return self._within_bounds(self.dist.rsample() if self.has_rsample else self.dist.sample())

    def draw(self) -> tuple[Tensor, Tensor]:
        action = self.sample()
        return action, self.dist.log_prob(action)

    def mode(self) -> Tensor:
        return self._within_bounds(greedy_value(self.dist))

    def log_prob(self, action: Tensor) -> Tensor:
        return self.dist.log_prob(action.reshape(self.shape))

    def entropy(self) -> Tensor:
        try:
            return self.dist.entropy()
        except NotImplementedError:  # as for a transformed distribution
            if not self.has_rsample:
                raise
            return -self.dist.log_prob(self.dist.rsample())

    def kl(self, other: UsersDistribution) -> Tensor:
        return kl_divergence(self.dist, other.dist)

    def _within_bounds(self, action: Tensor) -> Tensor:
        """Clamping would give the action another density than the one that is learned from."""
        if self.part.format.bounds is not None:
            low, high = (torch.as_tensor(bound).to(action) for bound in self.part.format.bounds)
            if ((action < low) | (action > high)).any():
                raise ValueError(
                    f"The head of {self.part.name!r} gave a value outside the action's bounds. Use "
                    "a distribution with that support, such as Beta or TorchRL's TanhNormal."
                )
        return action


def greedy_value(dist: Distribution) -> Tensor:
    """The mean, as many distributions have no finite mode. TorchRL's name their own."""
    if (value := getattr(dist, "deterministic_sample", None)) is not None:
        return value
    if not isinstance(dist, TransformedDistribution):
        return dist.mean
    return ComposeTransform(dist.transforms)(greedy_value(dist.base_dist))
