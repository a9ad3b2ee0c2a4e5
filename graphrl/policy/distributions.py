"""The distribution of one part of an action: continuous, discrete, or a user's."""

from __future__ import annotations

import functools
import math
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Normal,
    TransformedDistribution,
    kl_divergence,
)
from torch.nn.functional import logsigmoid, softplus

from graphrl.agents.core import ActionPart
from graphrl.agents.legal import LegalActions

_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
OPEN_SPAN = 1e30
"""Bounds this far apart count as open, since many envs write the largest float for no bound."""


def _bounds(part: ActionPart) -> list[np.ndarray]:
    bounds = part.format.bounds or (-math.inf, math.inf)
    return [np.broadcast_to(bound, part.format.shape).astype(float).ravel() for bound in bounds]


def open_side(part: ActionPart) -> np.ndarray:
    """For each value: 1 if it has only a lower bound, -1 if only an upper one, and else 0."""
    low, high = _bounds(part)
    has_low, has_high = low > -OPEN_SPAN / 2, high < OPEN_SPAN / 2
    return np.where(high - low >= OPEN_SPAN, has_low.astype(int) - has_high.astype(int), 0)


class Squash:
    """From any number into the bounds: between two by tanh, and past one by softplus."""

    def __init__(self, part: ActionPart, dtype: torch.dtype, device: torch.device) -> None:
        side, weights = open_side(part), _WEIGHTS / _WEIGHTS.sum()
        self.low, self.high, self.side, self.points, self.weights = (
            torch.from_numpy(array).to(dtype).to(device)
            for array in (*_bounds(part), side, _POINTS[:, None, None], weights[:, None, None])
        )
        self.bounded = self.high - self.low < OPEN_SPAN
        self.centre = torch.where(self.bounded, (self.high + self.low) / 2, 0.0)
        self.radius = torch.where(self.bounded, (self.high - self.low) / 2, 1.0).clamp(min=1e-30)
        self.bound = torch.where(self.side > 0, self.low, self.high.where(self.side < 0, 0))
        self._has_softplus = bool(side.any())
        self._log_four_radii = self.radius.log() + math.log(4)

    def __call__(self, raw: Tensor) -> Tensor:
        action = torch.where(self.bounded, self.centre + self.radius * raw.tanh(), raw)
        if self._has_softplus:
            softened = self.bound + self.side * softplus(self.side * raw)
            action = action.where(self.side == 0, softened)
        return action.clamp(self.low, self.high)

    def inverse(self, action: Tensor) -> Tensor:
        unit = ((action - self.centre) / self.radius).clamp(-1 + 1e-6, 1 - 1e-6)
        raw = torch.where(self.bounded, unit.atanh(), action)
        if self._has_softplus:
            gap = (self.side * (action - self.bound)).clamp(min=1e-12)
            raw = raw.where(self.side == 0, self.side * (gap + (-(-gap).expm1()).log()))
        return raw

    def log_slope(self, raw: Tensor) -> Tensor:
        slope = (self._log_four_radii - 2 * (raw + softplus(-2 * raw))).where(self.bounded, 0)
        if self._has_softplus:
            slope = slope + self.side.abs() * logsigmoid(self.side * raw)
        return slope


@functools.lru_cache(maxsize=256)
def _squash(
    kind: type[Squash], part: ActionPart, dtype: torch.dtype, device: torch.device
) -> Squash:
    with torch.inference_mode(False):  # a later call may need gradients
        return kind(part, dtype, device)


class SquashedNormal:
    """Independent normals, squashed into the bounds.

    TorchRL's ``TanhNormal`` has no entropy, and cannot leave some values unbounded.
    """

    name, squash_type, has_rsample = "squashed", Squash, True

    def __init__(self, part: ActionPart, loc: Tensor, scale: Tensor) -> None:
        self.normal = Normal(loc, scale, validate_args=False)
        self.squash = _squash(self.squash_type, part, loc.dtype, loc.device)

    def _log_prob(self, raw: Tensor) -> Tensor:
        return self.normal.log_prob(raw) - self.squash.log_slope(raw)

    def sample(self) -> Tensor:
        return self.squash(self.normal.rsample())

    def draw(self) -> tuple[Tensor, Tensor]:
        """A differentiable sample and its log-probability, exact even where tanh saturates."""
        raw = self.normal.rsample()
        return self.squash(raw), self._log_prob(raw)

    def mode(self) -> Tensor:
        return self.squash(self.normal.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        loc = self.normal.loc
        return self._log_prob(self.squash.inverse(action.reshape(loc.shape).to(loc.dtype)))

    def fit(self, action: Tensor) -> Tensor:
        """``log_prob``, weighted so that the mean learns as by least squares.

        Plain likelihood explains a rare action by a wide deviation, and then hardly moves its mean.
        """
        variance = self.normal.variance.detach()
        return self.log_prob(action) * variance / variance.mean(0)

    def entropy(self) -> Tensor:
        # Gauss-Hermite quadrature of the squashing term: accurate, and without sampling noise.
        squash = self.squash
        slopes = squash.log_slope(self.normal.loc + self.normal.scale * squash.points)
        return self.normal.entropy() + (squash.weights * slopes).sum(0)

    def kl(self, other: SquashedNormal) -> Tensor:
        return kl_divergence(self.normal, other.normal)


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

    def __init__(self, part: ActionPart, dist: Distribution) -> None:
        self.part, self.dist, self.has_rsample = part, dist, dist.has_rsample

    def sample(self) -> Tensor:
        return self._within_bounds(self.dist.rsample() if self.has_rsample else self.dist.sample())

    def draw(self) -> tuple[Tensor, Tensor]:
        if not self.has_rsample:
            raise ValueError(
                f"The head of {self.part.name!r} gave a {type(self.dist).__name__}, which has no "
                "rsample, so no gradient could reach it. Use another distribution, or PPO."
            )
        action = self.sample()
        return action, self.dist.log_prob(action)

    def mode(self) -> Tensor:
        return self._within_bounds(greedy_value(self.dist))

    def log_prob(self, action: Tensor) -> Tensor:
        return self.dist.log_prob(action.reshape(self.dist.batch_shape + self.dist.event_shape))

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
        if self.part.format.bounds is not None and not torch.compiler.is_exporting():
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


PartDistribution: TypeAlias = Choices | SquashedNormal | UsersDistribution
"""The numbers that one gives for a unit, such as an agent, are summed."""
