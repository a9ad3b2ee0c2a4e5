"""Random trips across a square arena."""

from __future__ import annotations

import numpy as np


def generate(rng: np.random.Generator, trips: int, side: float) -> tuple[np.ndarray, np.ndarray]:
    """The start and the goal of each trip, ``[trips, 2]`` each."""
    starts, goals = rng.uniform(0, side, (2, trips, 2))
    return starts, goals
