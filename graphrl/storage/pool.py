"""The rows of one ragged field in a replay buffer."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Allocator, Store  # users' pickles find Allocator here
from graphrl.ragged.tensor import Ragged, store_and_index, wrap

# New memory is 1.15 times the live rows, so a row is moved about seven times before it is replaced.
# Memory is used again while its size stays between the other two factors.
_SLACK, _LEAST_SLACK, _MOST_SLACK = 1.15, 1.08, 1.2


class Pool:
    """Elements are appended, and the live ones slide to the front when the room runs out.

    Attributes:
        refs: ``[capacity, leaves, ...]``: the element that each stored step has in each leaf.
    """

    def __init__(self, like: Ragged, capacity: int, allocate: Allocator) -> None:
        blank = store_and_index(like.new_zeros((), device=allocate.device))[0]
        self.refs = allocate((capacity, *like.shape[1:]), torch.int64)
        self._allocate, self._dim = allocate, blank.dim
        self._values, self._offsets = blank.values, blank.offsets
        self._count = self._rows = 0
        self._lent: weakref.WeakSet[Store] = weakref.WeakSet()  # stores that share our memory

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + self._offsets.nbytes + self.refs.nbytes

    def _store(self) -> Store:
        values = self._values.narrow(self._dim, 0, self._rows)
        return Store(values, self._offsets[: self._count + 1], self._dim)

    def read(self, slots: Tensor, length: int, *, copy: bool) -> list[Ragged]:
        """Each leaf at ``slots``, of ``length`` stored steps. Later writes leave these alone."""
        store = whole = self._store()
        columns = self.refs.index_select(0, slots).unbind(1)
        if copy:  # in order, so that batching them needs no second gather
            return [wrap(store.select(refs.reshape(-1))).view(refs.shape) for refs in columns]
        if len(slots) < length:  # a few steps must not keep all the rows alive
            store, index = store.trim(torch.stack(columns))
            columns = index.unbind(0)
        if store is whole:
            self._lent.add(store)
        return [wrap(store, refs.clone()) for refs in columns]

    def holds(self, columns: Sequence[Tensor]) -> bool:
        """Whether ``columns``, which :meth:`read` gave for all the steps, are still unedited."""
        stores, indices = zip(*(store_and_index(cast(Ragged, c)) for c in columns), strict=True)
        refs = torch.stack(indices, 1)
        return all(s in self._lent for s in stores) and torch.equal(refs, self.refs[: len(refs)])

    def add(self, elements: Ragged, recent: Tensor, length: int) -> Tensor:
        """Take in what the ``recent`` slots do not hold yet, and return what to put in ``refs``."""
        known = self.refs[recent].reshape(-1)
        known, places = torch.unique(known, return_inverse=True)
        store, index = store_and_index(elements)
        store, index = store.trim(index)
        joined = Store.join([self._store().select(known), store])
        first = joined.first_copies()[len(known) :]
        fresh = torch.unique(first[first >= len(known)])
        new = joined.select(fresh)
        free_rows = self._values.shape[self._dim] - self._rows
        free_elements = len(self._offsets) - 1 - self._count
        if new.rows > free_rows or new.count > free_elements:
            self._compact(new, length)
            known[places] = self.refs[recent].reshape(-1)
        numbers = torch.cat([known, torch.empty_like(first)])
        numbers[fresh] = torch.arange(self._count, self._count + new.count, device=fresh.device)
        self._values.narrow(self._dim, self._rows, new.rows).copy_(new.values)
        self._offsets[self._count :][: new.count + 1] = new.offsets + self._rows
        self._count, self._rows = self._count + new.count, self._rows + new.rows
        return numbers[first[index]]

    def _compact(self, new: Store, length: int) -> None:
        """Drop the elements that no stored step uses, and make room for ``new``."""
        old, refs = self._store(), self.refs[:length]
        used = torch.zeros(old.count, dtype=torch.bool, device=refs.device)
        used[refs] = True
        live = used.nonzero()[:, 0]
        kept = Segments(old.lengths(live))
        growth = min(len(self.refs) / max(length, 1), 4)  # a filling buffer grows in big steps
        values = self._sized(self._values, self._dim, kept.total + new.rows, growth)
        offsets = self._sized(self._offsets, 0, kept.count + new.count + 1, growth)
        for chunk in old.chunks(live):
            piece = old.select(live[chunk])
            values.narrow(self._dim, int(kept.ptr[chunk.start]), piece.rows).copy_(piece.values)
        offsets[: kept.count + 1] = kept.ptr
        refs.copy_((used.cumsum(0) - 1)[refs])
        self._values, self._offsets = values, offsets
        self._count, self._rows = kept.count, kept.total
        self._lent.clear()

    def _sized(self, buffer: Tensor, dim: int, needed: int, growth: float) -> Tensor:
        """``buffer``, if its size suits and nobody still reads it; else a new one."""
        shape = list(buffer.shape)
        if not self._lent and _LEAST_SLACK * needed <= shape[dim] <= _MOST_SLACK * growth * needed:
            return buffer
        shape[dim] = math.ceil(_SLACK * growth * needed)
        return self._allocate(shape, buffer.dtype)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lent": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lent=weakref.WeakSet())
