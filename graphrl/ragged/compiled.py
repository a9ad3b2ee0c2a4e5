"""How loops are compiled."""

from __future__ import annotations

from typing import Any

import numba

Array = Any
"""A contiguous NumPy array. Always give a loop the same dtypes, so that it is compiled once."""

# Sums may be reordered, so that they vectorise. NaN keeps its meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def compiled(function: Any) -> Any:
    """Compile at the first call, and keep the result on disk. Nothing checks its indices."""
    try:
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # no folder for the cache can be written to
        return numba.njit(function, nogil=True, **_OPTIONS)


def inlined(function: Any) -> Any:
    """For a helper that allocates nothing. Counting its references would take most of the time."""
    return numba.njit(function, forceinline=True, _nrt=False, **_OPTIONS)
