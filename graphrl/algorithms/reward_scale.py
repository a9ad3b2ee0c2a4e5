"""Bring rewards of any size near 1, for the algorithms that learn action values."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class RewardScale(nn.Module):
    """Divides by the root mean square of the rewards so far that are not zero.

    Without the zeros, a rare reward and a dense one come out alike.
    Nothing is subtracted, as that would change whether it pays to end an episode.
    """

    count: Tensor
    size: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("size", torch.ones(()))

    def add(self, rewards: Tensor) -> None:
        paid = rewards[rewards != 0].cpu().double()
        if len(paid):
            count, size = float(self.count), float(self.size)
            squares = count * size**2 + float(paid.square().sum())
            self.count.add_(len(paid))
            self.size.fill_((squares / (count + len(paid))) ** 0.5)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / self.size
