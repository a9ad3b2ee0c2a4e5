"""The distribution of a continuous action within its bounds."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import logsigmoid, softplus

from graphrl.agents.core import ActionPart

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
        self._all_bounded, self._has_softplus = bool(self.bounded.all()), bool(side.any())
        self._log_four_radii = self.radius.log() + math.log(4)

    def _where_bounded(self, bounded: Tensor, otherwise: Tensor | float) -> Tensor:
        return bounded if self._all_bounded else bounded.where(self.bounded, otherwise)

    def __call__(self, raw: Tensor) -> Tensor:
        action = self._where_bounded(self.centre + self.radius * raw.tanh(), raw)
        if self._has_softplus:
            softened = self.bound + self.side * softplus(self.side * raw)
            action = action.where(self.side == 0, softened)
        return action.clamp(self.low, self.high)

    def inverse(self, action: Tensor) -> Tensor:
        unit = ((action - self.centre) / self.radius).clamp(-1 + 1e-6, 1 - 1e-6)
        raw = self._where_bounded(unit.atanh(), action)
        if self._has_softplus:
            gap = (self.side * (action - self.bound)).clamp(min=1e-12)
            raw = raw.where(self.side == 0, self.side * (gap + (-(-gap).expm1()).log()))
        return raw

    def log_slope(self, raw: Tensor) -> Tensor:
        slope = self._where_bounded(self._log_four_radii - 2 * (raw + softplus(-2 * raw)), 0.0)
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
