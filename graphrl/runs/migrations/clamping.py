"""Policies of version 1 clamp an action that has a single bound, where later ones use softplus."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from graphrl.agents.core import ActionPart
from graphrl.policy.normals import Squash, SquashedNormal, open_side


class _Clamp(Squash):
    def __init__(self, part: ActionPart, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(part, dtype, device)
        self._has_softplus = False


class ClampedNormal(SquashedNormal):
    """An action at its single bound has the probability of all that lies beyond it."""

    name, squash_type = "clamped", _Clamp

    def _log_prob(self, raw: Tensor) -> Tensor:
        side, bound = self.squash.side, self.squash.bound
        at_bound = (side != 0) & (side * (raw - bound) <= 0)
        beyond = side * (bound - self.normal.loc) / self.normal.scale
        return torch.special.log_ndtr(beyond).where(at_bound, super()._log_prob(raw))


NORMALS = {normal.name: normal for normal in (SquashedNormal, ClampedNormal)}


def has_single_bound(parts: Iterable[ActionPart]) -> bool:
    floats = [part for part in parts if part.spec.dtype.is_floating_point]
    return any(open_side(part).any() for part in floats)
