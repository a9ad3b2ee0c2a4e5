"""The legal options of many choices, as flat lists.

Every step of every env lists options and looks an action up in them. On the CPU, NumPy does that in
a fraction of the time of the torch operations beside it, which other devices run.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.segments import Segments

PASS = -1
"""The action, and the source, of the option to select nothing."""


@dataclass(frozen=True)
class LegalActions:
    """The legal options of some choices.

    Attributes:
        choices: how the options split into choices.
        action: the action that takes each option.
        source: where each option is: a node or edge of the batch, or a flat categorical output.
    """

    choices: Segments
    action: Tensor
    source: Tensor

    @classmethod
    def from_flags(cls, flags: Tensor, rows: Segments) -> LegalActions:
        """A choice for each segment of ``rows``, among the rows whose flag is true.

        An option's action is its place in the segment.
        """
        if flags.is_cpu:
            return cls._from_flag_array(_flat(flags), rows.ptr.numpy())
        source = flags.reshape(-1).nonzero().squeeze(1)
        choices = Segments.from_segment_ids(rows.segment_ids[source], rows.count)
        return cls(choices, source - choices.spread(rows.ptr), source)

    @classmethod
    def from_table(cls, flags: Tensor, count: int, width: int) -> LegalActions:
        """As :meth:`from_flags`, for ``count`` segments of one ``width``."""
        if flags.numel() != count * width:
            raise ValueError(f"Expected a mask of {count} by {width}, got {list(flags.shape)}.")
        if flags.is_cpu:
            return cls._from_flag_array(_flat(flags), np.arange(0, count * width + 1, width))
        source = flags.reshape(-1).nonzero().squeeze(1)
        return cls(Segments.from_segment_ids(source // width, count), source % width, source)

    @classmethod
    def _from_flag_array(cls, flags: np.ndarray, ptr: np.ndarray) -> LegalActions:
        (source,) = flags.nonzero()
        starts = source.searchsorted(ptr)
        lengths = starts[1:] - starts[:-1]
        return cls._from_arrays(lengths, source - ptr[:-1].repeat(lengths), source)

    @classmethod
    def _from_arrays(
        cls, lengths: np.ndarray, action: np.ndarray, source: np.ndarray
    ) -> LegalActions:
        choices = Segments(torch.from_numpy(lengths), len(action))
        return cls(choices, torch.from_numpy(action), torch.from_numpy(source))

    def taken(self, action: Tensor) -> Tensor:
        """Whether each option is the one that ``action``, with a value per choice, takes."""
        return self.action == self.choices.spread(action.reshape(-1).long())

    def includes(self, action: Tensor) -> Tensor:
        """Whether each choice has the option that ``action``, with a value per choice, takes."""
        if not action.is_cpu:
            return self.choices.any(self.taken(action))
        lengths, found = self.choices.lengths.numpy(), np.zeros(self.choices.count, bool)
        (taken,) = (self.action.numpy() == _flat(action.long()).repeat(lengths)).nonzero()
        found[lengths.cumsum().searchsorted(taken, "right")] = True
        return torch.from_numpy(found)

    def best(self, scores: Tensor) -> Tensor:
        """The action of each choice's best option; 0 if it has none."""
        return torch.cat([self.action, self.action.new_zeros(1)])[self.choices.argmax(scores)]

    def at_random(self) -> Tensor:
        return self.best(torch.rand(self.action.shape, device=self.action.device))

    def select(self, kept: Tensor) -> LegalActions:
        """Only the options for which ``kept`` is true."""
        places = LegalActions.from_flags(kept, self.choices)
        return self._at(places.source, places.choices)

    def of_choices(self, index: Tensor) -> LegalActions:
        """The choices at ``index``, which may repeat."""
        if index.is_cpu:
            lengths, picked = self.choices.lengths.numpy(), index.numpy()
            kept = lengths[picked]
            shift = (lengths.cumsum()[picked] - kept.cumsum()).repeat(kept)
            places = shift + np.arange(len(shift))
            return self._from_arrays(kept, self.action.numpy()[places], self.source.numpy()[places])
        choices = Segments(self.choices.lengths[index])
        return self._at(choices.rows(self.choices.ptr[index]), choices)

    def regroup(self, choice: Tensor, count: int) -> LegalActions:
        """The same options in ``count`` other choices. ``choice`` has the new one of each."""
        choice, order = choice.sort(stable=True)
        return self._at(order, Segments.from_segment_ids(choice, count))

    def _at(self, places: Tensor, choices: Segments) -> LegalActions:
        return LegalActions(choices, self.action.take(places), self.source.take(places))

    def with_pass(self, may_pass: Tensor) -> LegalActions:
        """``PASS`` as the last option of each choice for which ``may_pass`` is true."""
        if may_pass.is_cpu:
            lengths, extra = self.choices.lengths.numpy(), may_pass.numpy()
            moved = np.arange(self.choices.total) + (extra.cumsum() - extra).repeat(lengths)
            lists = np.full((2, self.choices.total + np.count_nonzero(extra)), PASS)
            lists[0, moved], lists[1, moved] = self.action.numpy(), self.source.numpy()
            return self._from_arrays(lengths + extra, lists[0], lists[1])
        choices = Segments(self.choices.lengths + may_pass.long())
        places = self.choices.rows(choices.ptr[:-1])
        passes = self.action.new_full((choices.total,), PASS)
        action = passes.index_copy(0, places, self.action)
        return LegalActions(choices, action, passes.index_copy(0, places, self.source))


def _flat(values: Tensor) -> np.ndarray:
    return values.numpy().ravel()
