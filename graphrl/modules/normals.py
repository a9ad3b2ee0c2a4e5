"""The distribution of a continuous action within its bounds."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import logsigmoid, softplus

from graphrl.actions.part import ActionPart

_POINTS, _WEIGHTS = (torch.tensor(a).float() for a in np.polynomial.hermite_e.hermegauss(15))
_OPEN = 1e30  # many envs write the largest float for no bound


def _bounds(part: ActionPart) -> list[np.ndarray]:
    bounds = part.format.bounds or (-math.inf, math.inf)
    return [np.broadcast_to(bound, part.format.shape).astype(float).ravel() for bound in bounds]


def open_side(part: ActionPart) -> np.ndarray:
    """For each value: 1 if it has only a lower bound, -1 if only an upper one, and else 0."""
    low, high = _bounds(part)
    return (high - low >= _OPEN) * ((low > -_OPEN / 2).astype(int) - (high < _OPEN / 2))


class Squashed:
    """Independent normals, squashed between two bounds by tanh, or past one by softplus.

    TorchRL's ``TanhNormal`` has no entropy, and cannot leave some values unbounded.
    """

    has_rsample = True

    def __init__(self, part: ActionPart, loc: Tensor, scale: Tensor) -> None:
        self.normal = Normal(loc, scale, validate_args=False)
        side = open_side(part)
        self.low, self.high, self.side = (
            torch.from_numpy(array).to(loc.dtype).to(loc.device) for array in (*_bounds(part), side)
        )
        self.bounded = self.high - self.low < _OPEN
        self.centre = torch.where(self.bounded, (self.high + self.low) / 2, 0.0)
        self.radius = torch.where(self.bounded, (self.high - self.low) / 2, 1.0).clamp(min=1e-30)
        self.bound = torch.where(self.side > 0, self.low, self.high.where(self.side < 0, 0))
        self.softened = bool(side.any())

    def _squash(self, raw: Tensor) -> Tensor:
        action = torch.where(self.bounded, self.centre + self.radius * raw.tanh(), raw)
        if self.softened:
            action = action.where(
                self.side == 0, self.bound + self.side * softplus(self.side * raw)
            )
        return action.clamp(self.low, self.high)

    def _unsquash(self, action: Tensor) -> Tensor:
        unit = ((action - self.centre) / self.radius).clamp(-1 + 1e-6, 1 - 1e-6)
        raw = torch.where(self.bounded, unit.atanh(), action)
        if self.softened:
            gap = (self.side * (action - self.bound)).clamp(min=1e-12)
            raw = raw.where(self.side == 0, self.side * (gap + (-(-gap).expm1()).log()))
        return raw

    def _log_slope(self, raw: Tensor) -> Tensor:
        slope = self.bounded * (self.radius.log() + 2 * (math.log(2) - raw - softplus(-2 * raw)))
        if self.softened:
            slope = slope + self.side.abs() * logsigmoid(self.side * raw)
        return slope

    def _log_prob(self, raw: Tensor) -> Tensor:
        return self.normal.log_prob(raw) - self._log_slope(raw)

    def sample(self) -> Tensor:
        return self._squash(self.normal.rsample())

    def draw(self) -> tuple[Tensor, Tensor]:
        """A differentiable sample and its log-probability, exact even where tanh saturates."""
        raw = self.normal.rsample()
        return self._squash(raw), self._log_prob(raw)

    def mode(self) -> Tensor:
        return self._squash(self.normal.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        loc = self.normal.loc
        return self._log_prob(self._unsquash(action.reshape(loc.shape).to(loc.dtype)))

    def entropy(self) -> Tensor:
        # Gauss-Hermite quadrature of the squashing term: accurate, and without sampling noise.
        loc, scale = self.normal.loc, self.normal.scale
        slopes = self._log_slope(loc + scale * _POINTS.to(loc)[:, None, None])
        weights = (_WEIGHTS / _WEIGHTS.sum()).to(loc)[:, None, None]
        return self.normal.entropy() + (weights * slopes).sum(0)

    def kl(self, other: Squashed) -> Tensor:
        return kl_divergence(self.normal, other.normal)


class Clamped(Squashed):
    """For policies from the first release, which clamp at a single bound.

    An action at that bound has the probability of all that lies beyond it.
    """

    def __init__(self, part: ActionPart, loc: Tensor, scale: Tensor) -> None:
        super().__init__(part, loc, scale)
        self.softened = False

    def _log_prob(self, raw: Tensor) -> Tensor:
        at_bound = (self.side != 0) & (self.side * (raw - self.bound) <= 0)
        beyond = self.side * (self.bound - self.normal.loc) / self.normal.scale
        return torch.special.log_ndtr(beyond).where(at_bound, super()._log_prob(raw))
