"""Operations on runs of rows that NumPy or a compiled loop does faster than torch on the CPU.

On small int arrays, a call to NumPy costs a fraction of one to torch. Run ``i`` of some rows is
``ptr[i]:ptr[i + 1]``. Functions that take a ``ptr`` are for the CPU only: ``Segments`` and
``Store`` call them, and have the plain torch that other devices run.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

Array = np.ndarray[Any, Any]
"""A contiguous NumPy array. Always give a loop the same dtypes, so that it is compiled once."""
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Sums may be reordered, so that they vectorise. NaN keeps its meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


class _OptionalCache(FunctionCache):
    """Numba's cache on disk, whose faults cost only the time to compile again."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(sig, data)


def compiled(loop: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Compile at the first call, and keep the result on disk. Nothing checks its indices."""
    dispatcher = numba.njit(loop, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no folder for the cache can be written to
        dispatcher._cache = _OptionalCache(loop)
    return dispatcher


def inlined(helper: Callable[..., _Result]) -> Callable[..., _Result]:
    """Compile a helper that allocates nothing into its callers, without reference counting."""
    return numba.njit(helper, forceinline=True, _nrt=False, **_OPTIONS)


def arange(end: int, device: torch.device) -> Tensor:
    if device.type == "cpu" and not torch.compiler.is_exporting():
        return torch.from_numpy(np.arange(end, dtype=np.int64))
    return torch.arange(end, device=device)


def offsets(lengths: Tensor) -> Tensor:
    """The running sum of ``lengths``, after a zero."""
    if not lengths.is_cpu or torch.compiler.is_exporting():
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    ends = np.zeros(lengths.shape[0] + 1, np.int64)
    lengths.numpy().cumsum(out=ends[1:])
    return torch.from_numpy(ends)


def count_each(numbers: Tensor, limit: int) -> Tensor:
    """How often each number below ``limit`` occurs. On a GPU, ``bincount`` waits for the host."""
    if numbers.is_cpu and not torch.compiler.is_exporting():
        return torch.bincount(numbers, minlength=limit)
    return numbers.new_zeros(limit).scatter_add_(0, numbers, torch.ones_like(numbers))


def is_sorted_below(numbers: Tensor, limit: int) -> bool:
    """Whether the numbers never fall, and are from 0 to below ``limit``."""
    if not len(numbers):
        return True
    array: Any = numbers.numpy() if numbers.is_cpu else numbers
    return not ((array[1:] < array[:-1]).any() | (array[0] < 0) | (array[-1] >= limit))


def stable_argsort(keys: Tensor, limit: int) -> Tensor:
    """For keys from 0 to below ``limit``."""
    if keys.is_cpu and limit <= 2**16:  # narrow keys sort in fewer passes
        return torch.from_numpy(keys.numpy().astype("uint16").argsort(kind="stable"))
    return keys.int().argsort(stable=True)


@compiled
def add_to_runs(lines: Array, ptr: Array, amounts: Array) -> None:
    """Add each run's amount to its rows, in each of the int64 ``[lines, total]``."""
    for line in lines:
        for run in range(len(ptr) - 1):
            rows, amount = line[ptr[run] : ptr[run + 1]], amounts[run]
            for place in range(len(rows)):
                rows[place] += amount


def copy_runs(
    values: Tensor, dim: int, offsets: Tensor, index: Tensor, ptr: Tensor
) -> Tensor | None:
    """Along ``dim``, run ``i`` of the result is copied from row ``offsets[index[i]]`` on.

    None if the values cannot be copied as a few lines of bytes.
    """
    if values.dtype == torch.bfloat16 or values.requires_grad or dim > 1:
        return None
    array, bounds = values.numpy(), ptr.numpy()
    lines = array if dim else array[None]
    if not (array.size and bounds[-1] and len(lines) < 5 and lines[0].flags.c_contiguous):
        return None
    out = np.empty((len(lines), bounds[-1], *lines.shape[2:]), array.dtype)
    starts = offsets.numpy().take(index.numpy())
    for line, copy in zip(lines, out, strict=True):
        _copy_runs(_bytes(line), copy.nbytes // len(copy), starts, bounds, _bytes(copy))
    return torch.from_numpy(out if dim else out[0])


def _bytes(array: Array) -> Array:
    return array.ravel().view(np.uint8)


@compiled
def _copy_runs(data: Array, row_size: int, starts: Array, ptr: Array, out: Array) -> None:
    for run in range(len(starts)):
        copy = out[ptr[run] * row_size : ptr[run + 1] * row_size]
        original = data[starts[run] * row_size :]
        if starts[run] < 0 or len(original) < len(copy):
            raise IndexError("An element lies outside the values of its Ragged.")
        for byte in range(len(copy)):
            copy[byte] = original[byte]


@compiled
def argmax_of_runs(values: Array, ptr: Array) -> Array:
    """The first row with each run's maximum; ``len(values)`` if it is empty or has a NaN."""
    best = np.full(len(ptr) - 1, len(values), np.int64)
    for run in range(len(best)):
        rows = values[ptr[run] : ptr[run + 1]]
        if len(rows) and not np.isnan(rows[rows.argmax()]):
            best[run] = ptr[run] + rows.argmax()
    return best
