"""Read a run's metrics: whether it is still learning, and why it may not have learned."""

from __future__ import annotations

import math

import numpy as np

from graphrl.inference.episode_stats import standard_error
from graphrl.runs.folder import Metrics

_FEW_BATCHES = 10


def _values(metrics: Metrics, name: str) -> np.ndarray:
    return np.array([value for _, value in metrics.get(name, ())])


def _is_higher(later: np.ndarray, earlier: np.ndarray) -> bool:
    if min(len(later), len(earlier)) < 2:
        return False
    noise = math.hypot(standard_error(later), standard_error(earlier))
    return bool(later.mean() - earlier.mean() > 2 * noise)


def is_rising(metrics: Metrics) -> bool:
    """Whether the return in the last quarter of the batches is above that in the one before."""
    *_, before, last = np.array_split(_values(metrics, "train/return"), 4)
    return _is_higher(last, before)


def likeliest_cause(metrics: Metrics) -> str:
    """Why a run has not beaten random play, and what to try."""
    returns, batches = _values(metrics, "train/return"), len(metrics.get("seconds", ()))
    first, *_, last = np.array_split(returns, 4)
    if len(returns) > 1 and returns.min() == returns.max():
        return (
            f"The mean return was {returns[0]:g} in every batch, so no action seemed better than "
            "another. Check that act() pays, and reward progress if success is rare."
        )
    if batches < _FEW_BATCHES:
        return f"It ended with batch {batches}, which is too soon. Raise frames or seconds."
    if _is_higher(last, first):
        return (
            f"The return in training did rise, from {first.mean():.4g} to {last.mean():.4g}. So "
            "validation differs from training, or has too few episodes to show that. Train on more "
            "instances that are like its own, or raise validation_episodes."
        )
    for name in metrics:
        values = _values(metrics, name)
        if name.endswith("/kl_approx") and np.median(values) > 0.05:
            return f"Its updates were too large: {name} was {np.median(values):.2g}. Lower lr."
        if name.endswith("/entropy") and 0 <= np.median(values) < 0.05 * values[0]:
            return (
                f"It stopped exploring early: {name} fell from {values[0]:.2g} to "
                f"{np.median(values):.2g}. Raise entropy_coeff, or lower lr."
            )
    if not len(returns):
        return "No episode ended in training. Shorten the episodes, or raise frames or seconds."
    return (
        f"The return in training stayed near {returns.mean():.4g}, so nothing that the policy sees "
        "told it which action pays. Add the fields that a rule would use, or reward each step."
    )
