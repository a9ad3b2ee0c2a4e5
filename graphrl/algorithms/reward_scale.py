"""Bring rewards of any size near 1, for the algorithms that learn action values."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class RewardScale(nn.Module):
    """Divides by the largest reward so far, or by three root mean squares if that is less.

    So most rewards end up from -1 to 1, which SAC's first entropy weight suits, and an outlier
    does not shrink the rest to nothing. Zeros do not count, so that a rare reward and a dense one
    come out alike. Nothing is subtracted, as that would change whether it pays to end an episode.
    """

    count: Tensor
    root_mean_square: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("count", "root_mean_square", "largest"):
            self.register_buffer(name, torch.zeros(()))

    def add(self, rewards: Tensor) -> None:
        paid = rewards[rewards != 0].cpu().double()
        if len(paid):
            count = float(self.count)
            squares = count * float(self.root_mean_square) ** 2 + float(paid.square().sum())
            self.count.add_(len(paid))
            self.root_mean_square.fill_((squares / (count + len(paid))) ** 0.5)
            self.largest.clamp_(min=float(paid.abs().max()))

    def forward(self, rewards: Tensor) -> Tensor:
        size = self.largest.minimum(3 * self.root_mean_square)
        return rewards / size.where(size > 0, 1)
