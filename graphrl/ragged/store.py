"""The immutable list of variable-length tensors that a ``Ragged`` points into."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.ragged import kernels
from graphrl.ragged.segments import Segments

BYTES_AT_ONCE = 2**21
"""How much to copy at a time. Many steps can share one element, so a full copy may be huge."""
ONE_PROCESS = (
    "A LazyMemmapStorage of graphs serves one process, as others would not see its new rows. Let "
    "this process extend the buffer, and send clone() of its steps."
)


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Store:
    """Elements concatenated along ``dim``: element ``i`` is ``offsets[i]:offsets[i + 1]``."""

    values: Tensor
    offsets: Tensor
    dim: int

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Tensor, dim: int) -> Store:
        return cls(values, Segments(lengths.to(values.device)).ptr, dim)

    @classmethod
    def join(cls, stores: Sequence[Store]) -> Store:
        first = stores[0]
        for store in stores[1:]:
            first.check_same_kind(store)
        values = torch.cat([store.values for store in stores], first.dim)
        lengths = torch.cat([store.offsets.diff() for store in stores])
        return cls.from_lengths(values, lengths, first.dim)

    @property
    def count(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def rows(self) -> int:
        return self.values.shape[self.dim]

    @property
    def element_shape(self) -> tuple[int, ...]:
        """The shape of an element, with -1 on the ragged axis."""
        shape = self.values.shape
        return (*shape[: self.dim], -1, *shape[self.dim + 1 :])

    @property
    def bytes_per_row(self) -> int:
        return math.prod(size for size in self.element_shape if size >= 0) * self.values.itemsize

    def check_same_kind(self, other: Store) -> None:
        mine = (self.element_shape, self.values.dtype, self.values.device)
        theirs = (other.element_shape, other.values.dtype, other.values.device)
        if mine != theirs:
            raise ValueError(
                "Ragged tensors must agree in element shape, dtype and device: "
                f"got {mine} and {theirs}."
            )

    def require_valid(self, index: Tensor) -> None:
        """For a store from a file, as compiled loops will follow its offsets."""
        if self.offsets[0] or self.offsets[-1] != self.rows or (self.offsets.diff() < 0).any():
            raise ValueError("its offsets do not fit its values")
        if ((index < 0) | (index >= self.count)).any():
            raise ValueError("an entry points outside its store")

    def lengths(self, index: Tensor) -> Tensor:
        if index.is_cpu and index.ndim:  # NumPy is faster on small arrays
            bounds, places = self.offsets.numpy(), index.numpy()
            return torch.from_numpy(bounds[1:][places] - bounds[places])
        return self.offsets.take(index + 1) - self.offsets.take(index)

    def gather(self, index: Tensor, segments: Segments) -> Tensor:
        """Copy out the elements at the flat ``index``, whose lengths are ``segments``."""
        if self.values.is_cpu:
            copy = kernels.copy_runs(self.values, self.dim, self.offsets, index, segments.ptr)
            if copy is not None:
                return copy
        return self.values.index_select(self.dim, segments.rows(self.offsets.take(index)))

    def select(self, index: Tensor) -> Store:
        segments = Segments(self.lengths(index))
        return Store(self.gather(index, segments), segments.ptr, self.dim)

    def chunks(self, index: Tensor) -> list[slice]:
        """Split a flat index into ranges whose elements are small enough to copy."""
        return Segments(self.lengths(index) * self.bytes_per_row).chunks(BYTES_AT_ONCE)

    def any_per_element(self, flags: Tensor) -> Tensor:
        """For ``flags`` in the shape of the values."""
        per_row = flags.movedim(self.dim, 0).unsqueeze(-1).flatten(1).any(1)
        return Segments(self.offsets.diff()).any(per_row)

    def equals_at(self, index: Tensor, other: Store, other_index: Tensor) -> bool:
        """Whether the two have the same elements, each at its flat index."""
        if self is other and torch.equal(index, other_index):
            return True
        segments = Segments(self.lengths(index))
        if not torch.equal(segments.lengths, other.lengths(other_index)):
            return False
        return torch.equal(self.gather(index, segments), other.gather(other_index, segments))

    def trim(self, index: Tensor) -> tuple[Store, Tensor]:
        """Keep each element that ``index`` uses, once, and renumber ``index`` to match."""
        used, renumbered = torch.unique(index, return_inverse=True)
        if used.shape[0] == self.count:
            return self, index
        return self.select(used), renumbered

    def first_copies(self) -> Tensor:
        """For each element, the number of the first element with the same content."""
        elements, rows = Segments(self.offsets.diff()), self.values.movedim(self.dim, 0)
        if not rows.numel():  # elements without content still differ in length
            return elements.first_copies(rows.new_zeros((self.rows, 1), dtype=torch.uint8))
        if self.dim == 1 and rows.ndim == 2 and rows.shape[1] < 5:
            rows = torch.stack(self.values.unbind(0), 1)  # far faster than a transposing copy
        # Comparing bytes is exact, even for NaN and -0.0.
        row_bytes = rows.reshape(-1).contiguous().view(torch.uint8).view(self.rows, -1)
        return elements.first_copies(row_bytes)


@dataclass(frozen=True)
class Allocator:
    """Makes tensors on a device, or mapped to nameless files in a folder."""

    device: torch.device
    folder: Path | None

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.folder is None or not size:
            return torch.empty(shape, dtype=dtype, device=self.device)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error, not a bus fault
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = np.memmap(file, np.uint8, "r+", shape=size)
        return torch.from_numpy(mapped).view(dtype).view(tuple(shape))


class Cell:
    """What a ``Ragged`` shares with its views, so that a write through one reaches all.

    A write appends the new elements to the store, and points the index at them. Once about half of
    the store has been overwritten, the unused elements are dropped.

    Attributes:
        root: the index, of which each view's index is a view.
        shared: whether ``share_memory_`` was called, after which writes are refused.
        mapping: for rows that go to files, what makes these, and the process that has them.
    """

    __slots__ = ("_buffers", "_overwritten", "mapping", "root", "shared", "store")

    def __init__(self, store: Store, root: Tensor) -> None:
        self.store = store
        self.root = root
        self.shared = False
        self.mapping: tuple[Allocator, int] | None = None
        self._buffers: tuple[Tensor, Tensor] | None = None
        self._overwritten = 0

    def write(self, target: Tensor, where: Any, store: Store, index: Tensor) -> None:
        """Point ``target[where]``, a view of the root, at the elements ``index`` of ``store``."""
        if self.shared:
            raise RuntimeError(
                "A Ragged tensor in shared memory or in a file is read-only, because others would "
                "not see the new rows. Write to a clone(), or pass use_buffers=False to the "
                "collector or ParallelEnv."
            )
        self.require_own_process()
        old = target[where]
        self._overwritten += old.numel() + int(self.store.lengths(old).sum())
        if store is not self.store:
            self.store.check_same_kind(store)
            store, index = store.trim(index)
            index = index + self.store.count
            self._append(store)
        target[where] = index.clone()
        if 2 * self._overwritten > self.store.rows + self.root.numel():
            self._compact()

    def require_own_process(self) -> None:
        if self.mapping is not None and self.mapping[1] != os.getpid():
            raise RuntimeError(ONE_PROCESS)

    def _compact(self) -> None:
        """Drop the unused elements. The others move a few at a time, as they may be on disk."""
        old, self._overwritten = self.store, 0
        used, renumbered = torch.unique(self.root, return_inverse=True)
        if len(used) < old.count:
            self.store, self._buffers = old.select(used[:0]), None
            for chunk in old.chunks(used):
                self._append(old.select(used[chunk]))
            self.root.copy_(renumbered)

    def _append(self, new: Store) -> None:
        # Earlier stores see only their own prefix of the buffers, so they stay immutable.
        old, dim = self.store, new.dim
        rows, count = old.rows + new.rows, old.count + new.count
        if (
            self._buffers is None
            or self._buffers[0].shape[dim] < rows
            or self._buffers[1].shape[0] <= count
        ):
            shape = [rows * 3 // 2 if size < 0 else size for size in old.element_shape]
            allocate = self.mapping[0] if self.mapping else Allocator(old.values.device, None)
            room = allocate(shape, old.values.dtype)
            self._buffers = room, old.offsets.new_empty(count * 3 // 2 + 1)
            self._buffers[0].narrow(dim, 0, old.rows).copy_(old.values)
            self._buffers[1][: old.count + 1] = old.offsets
        values, offsets = self._buffers
        values.narrow(dim, old.rows, new.rows).copy_(new.values)
        offsets[old.count + 1 : count + 1] = new.offsets[1:] + old.rows
        self.store = Store(values.narrow(dim, 0, rows), offsets[: count + 1], dim)
