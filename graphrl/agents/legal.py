"""The legal options of many choices."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from graphrl.ragged.segments import Segments

PASS = -1
"""The action, and the source, of the option to select nothing."""


@dataclass(frozen=True)
class LegalActions:
    """The legal options of some choices, as flat lists.

    Attributes:
        choices: how the options split into choices.
        action: the action that takes each option.
        source: where each option is: a node or edge of the batch, or a flat categorical output.
    """

    choices: Segments
    action: Tensor
    source: Tensor

    def taken(self, action: Tensor) -> Tensor:
        """Whether each option is the one that ``action``, with a value per choice, takes."""
        return self.action == self.choices.spread(action.reshape(-1).long())

    def best(self, scores: Tensor) -> Tensor:
        """The action of each choice's best option; 0 if it has none."""
        return torch.cat([self.action, self.action.new_zeros(1)])[self.choices.argmax(scores)]

    def at_random(self) -> Tensor:
        return self.best(torch.rand(self.action.shape, device=self.action.device))

    def select(self, kept: Tensor) -> LegalActions:
        """Only the options for which ``kept`` is true."""
        index = kept.nonzero().squeeze(1)
        choices = Segments.from_segment_ids(self.choices.segment_ids[index], self.choices.count)
        return LegalActions(choices, self.action[index], self.source[index])

    def with_pass(self, may_pass: Tensor) -> LegalActions:
        """``PASS`` as the last option of each choice for which ``may_pass`` is true."""
        choices = Segments(self.choices.lengths + may_pass.long())
        places = self.choices.rows(choices.ptr[:-1])
        passes = self.action.new_full((choices.total,), PASS)
        action, source = (passes.index_copy(0, places, own) for own in (self.action, self.source))
        return LegalActions(choices, action, source)
