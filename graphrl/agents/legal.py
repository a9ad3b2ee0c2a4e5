"""The legal options of many choices, as flat lists.

Every step of every env lists options and looks an action up in them. So each method has a shortcut
for the CPU, beside the plain torch that other devices run.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged.kernels import Array, compiled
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
            return cls._from_arrays(*_true_rows(_flat(flags), rows.lengths.numpy()))
        source = flags.reshape(-1).nonzero().squeeze(1)
        choices = Segments.from_segment_ids(rows.segment_ids[source], rows.count)
        return cls(choices, source - choices.spread(rows.ptr), source)

    @classmethod
    def from_table(cls, flags: Tensor, count: int, width: int) -> LegalActions:
        """As :meth:`from_flags`, for ``count`` segments of one ``width``."""
        if flags.is_cpu:
            return cls._from_arrays(*_true_rows(_flat(flags), np.full(count, width)))
        source = flags.reshape(-1).nonzero().squeeze(1)
        return cls(Segments.from_segment_ids(source // width, count), source % width, source)

    @classmethod
    def _from_arrays(cls, lengths: Array, action: Array, source: Array) -> LegalActions:
        choices = Segments(torch.from_numpy(lengths), len(action))
        return cls(choices, torch.from_numpy(action), torch.from_numpy(source))

    def taken(self, action: Tensor) -> Tensor:
        """Whether each option is the one that ``action``, with a value per choice, takes."""
        return self.action == self.choices.spread(action.reshape(-1).long())

    def includes(self, action: Tensor) -> Tensor:
        """Whether each choice has the option that ``action``, with a value per choice, takes."""
        if not action.is_cpu:
            return self.choices.any(self.taken(action))
        lengths, wanted = self.choices.lengths.numpy(), _flat(action.long())
        return torch.from_numpy(_includes(lengths, self.action.numpy(), wanted))

    def best(self, scores: Tensor) -> Tensor:
        """The action of each choice's best option; 0 if it has none."""
        return torch.cat([self.action, self.action.new_zeros(1)])[self.choices.argmax(scores)]

    def at_random(self) -> Tensor:
        return self.best(torch.rand(self.action.shape, device=self.action.device))

    def select(self, kept: Tensor) -> LegalActions:
        """Only the options for which ``kept`` is true."""
        places = LegalActions.from_flags(kept, self.choices)
        return self._at(places.source, places.choices)

    def matching(self, keys: Tensor, key_count: int, wanted: Tensor) -> LegalActions:
        """A choice for each of the ``wanted`` keys, among the options that have that key.

        ``keys`` has one for each option, from 0 to below ``key_count``.
        """
        if keys.is_cpu:
            lists = self.action.numpy(), self.source.numpy()
            return self._from_arrays(*_matching(*lists, _flat(keys), key_count, _flat(wanted)))
        keys, order = keys.sort(stable=True)
        by_key = Segments.from_segment_ids(keys, key_count)
        choices = Segments(by_key.lengths[wanted])
        return self._at(order[choices.rows(by_key.ptr[wanted])], choices)

    def _at(self, places: Tensor, choices: Segments) -> LegalActions:
        return LegalActions(choices, self.action.take(places), self.source.take(places))

    def with_pass(self, may_pass: Tensor) -> LegalActions:
        """``PASS`` as the last option of each choice for which ``may_pass`` is true."""
        if may_pass.is_cpu:
            lists = self.choices.lengths.numpy(), self.action.numpy(), self.source.numpy()
            return self._from_arrays(*_with_pass(_flat(may_pass), *lists))
        choices = Segments(self.choices.lengths + may_pass.long())
        places = self.choices.rows(choices.ptr[:-1])
        passes = self.action.new_full((choices.total,), PASS)
        action = passes.index_copy(0, places, self.action)
        return LegalActions(choices, action, passes.index_copy(0, places, self.source))


def _flat(values: Tensor) -> Array:
    return values.numpy().ravel()


@compiled
def _true_rows(flags: Array, sizes: Array) -> tuple[Array, Array, Array]:
    if len(flags) != sizes.sum():
        raise ValueError("Expected one flag for each option.")
    lengths, row, found = np.zeros(len(sizes), np.int64), 0, 0
    action, source = np.empty(len(flags), np.int64), np.empty(len(flags), np.int64)
    for choice in range(len(sizes)):
        for place in range(sizes[choice]):
            if flags[row]:
                action[found], source[found] = place, row
                lengths[choice] += 1
                found += 1
            row += 1
    return lengths, action[:found], source[:found]


@compiled
def _matching(
    action: Array, source: Array, keys: Array, key_count: int, wanted: Array
) -> tuple[Array, Array, Array]:
    # The options of each key, as linked lists.
    first, following = np.full(key_count, -1), np.empty(len(keys), np.int64)
    counts, lengths = np.zeros(key_count, np.int64), np.empty(len(wanted), np.int64)
    for option in range(len(keys) - 1, -1, -1):
        key = keys[option]
        if not 0 <= key < key_count:
            raise IndexError("An edge leaves a node outside the graph.")
        following[option], first[key] = first[key], option
        counts[key] += 1
    for choice in range(len(wanted)):
        if not 0 <= wanted[choice] < key_count:
            raise IndexError("An agent is outside its graph.")
        lengths[choice] = counts[wanted[choice]]
    found, filled = np.empty((2, lengths.sum()), np.int64), 0
    for key in wanted:
        option = first[key]
        while option >= 0:
            found[0, filled], found[1, filled] = action[option], source[option]
            option, filled = following[option], filled + 1
    return lengths, found[0], found[1]


@compiled
def _with_pass(
    may_pass: Array, lengths: Array, action: Array, source: Array
) -> tuple[Array, Array, Array]:
    if len(may_pass) != len(lengths):
        raise ValueError("Expected one flag for each agent: whether it may pass.")
    longer, lists = lengths.copy(), np.full((2, len(action) + len(lengths)), PASS)
    option, place = 0, 0
    for choice in range(len(lengths)):
        for _ in range(lengths[choice]):
            lists[0, place], lists[1, place] = action[option], source[option]
            option, place = option + 1, place + 1
        if may_pass[choice]:
            longer[choice] += 1
            place += 1
    return longer, lists[0, :place], lists[1, :place]


@compiled
def _includes(lengths: Array, action: Array, wanted: Array) -> Array:
    if len(wanted) != len(lengths):
        raise ValueError("Expected one action for each choice.")
    found, start = np.zeros(len(lengths), np.bool_), 0
    for choice in range(len(lengths)):
        for option in range(start, start + lengths[choice]):
            if action[option] == wanted[choice]:
                found[choice] = True
        start += lengths[choice]
    return found
