"""A limit on the mean of a cost, and the Lagrange multiplier that enforces it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.envs.accounts import cost_of
from graphrl.errors import InputError

_INTEGRAL_GAIN, _PROPORTIONAL_GAIN, _LARGEST = 0.2, 0.5, 20


def checked_limits(limits: object) -> dict[str, float] | None:
    if limits is None:
        return None
    if not isinstance(limits, Mapping) or not all(isinstance(name, str) for name in limits):
        raise InputError(
            f"limits must be a dict by cost, such as {{'overload': 2.0}}; got {limits!r:.60}."
        )
    for name, limit in limits.items():
        if isinstance(limit, bool) or not isinstance(limit, Real) or not math.isfinite(limit):
            raise InputError(f"limits[{name!r}] must be a finite number, got {limit!r}.")
    return {name: float(limits[name]) for name in sorted(limits)} or None


def relative_excess(cost: float, limit: float) -> float:
    """From -1 to 1, so that it has no unit. It is above 0 if the cost is over the limit."""
    if math.isclose(cost, limit, rel_tol=1e-6):  # costs are float32
        return 0
    return max(min((cost - limit) / max(abs(cost), abs(limit)), 1), -1)


class Multiplier(nn.Module):
    """The weight of a cost's advantage against the reward's, where both have a deviation of 1.

    It follows the excess over the limit and the sum of the excesses so far. The sum alone would
    swing about its goal.
    """

    integral: Tensor
    value: Tensor

    def __init__(self, name: str, limit: float) -> None:
        super().__init__()
        self.name, self._limit = name, limit
        self.register_buffer("integral", torch.zeros(()))
        self.register_buffer("value", torch.zeros(()))
        self._so_far = torch.zeros((), dtype=torch.float64)

    def totals(self, batch: TensorDictBase) -> Tensor:
        """The cost of each episode that ends in this batch, which goes on from the last."""
        costs, ends = cost_of(batch, self.name).cpu(), batch["next", "done"].cpu()
        totals = []
        for cost, done in zip(costs.unbind(1), ends.unbind(1), strict=True):
            so_far = self._so_far + cost.double()
            totals.append(so_far[done])
            self._so_far = so_far.masked_fill(done, 0)
        return torch.cat(totals)

    def follow(self, mean_cost: float) -> None:
        # A cost of 0 cannot fall below a limit of 0, and the weight must still be able to.
        excess = relative_excess(mean_cost, self._limit) or -0.1
        self.integral.add_(_INTEGRAL_GAIN * excess).clamp_(0, _LARGEST)
        self.value.copy_((self.integral + _PROPORTIONAL_GAIN * excess).clamp(min=0))
