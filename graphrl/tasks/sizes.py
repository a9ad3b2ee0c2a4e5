"""The size arguments of generators."""

from __future__ import annotations

import numpy as np

from graphrl.errors import InputError

Size = int | tuple[int, int]


def size_range(size: Size, name: str, least: int) -> tuple[int, int]:
    """A size or an inclusive range of sizes, as a checked range."""
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2 or not all(isinstance(end, int) for end in pair):
        raise InputError(f"{name} must be an int or a pair of ints, got {size!r}.")
    if not least <= pair[0] <= pair[1]:
        raise InputError(f"{name} must be at least {least}, with the low end first; got {size!r}.")
    return pair[0], pair[1]


def draw_size(rng: np.random.Generator, sizes: tuple[int, int]) -> int:
    return int(rng.integers(*sizes, endpoint=True))
