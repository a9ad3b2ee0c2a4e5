"""The running statistics of fields of numbers, and the scaling that follows from them.

*Moments* are a ``[3, *row]`` tensor: the count, mean and standard deviation of each column.
A *summary* is ``[5, *row]``: the moments without the outliers, and the lowest and highest value.
*Statistics* are ``[7, *row]``: those moments, the gain that a centred value is multiplied by, the
mode, and the lowest and highest value. The mode is 0 for a field that stays raw, 1 for one that is
centred, -1 for one that is only divided by its size, and 2 for a centred one whose outliers count.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Self
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec

from graphrl.policy.probing import is_transformed
from graphrl.specs.fields import Key
from graphrl.specs.leaves import NodeIndex

ROWS, GAIN, MODE = 7, 3, 4
WITH_OUTLIERS = 2
SUMMARY = [0, 1, 2, 5, 6]
"""The rows of the statistics that are a summary."""
_LINEAR_UP_TO = 5.0
_MOST_GROWTH = 0.1
_FAR = 20  # deviations
# Factors of size. A clock or a queue is small early in a long episode, so shrinking says less.
_LARGER_UNIT, _SMALLER_UNIT = 5, 1 / 50
_SAMPLED_VALUES = 2**15


class FeatureScaler(nn.Module):
    """Holds the statistics of each field of numbers in a buffer, so weights bring their scaling.

    Args:
        rows: the spec of one row of each field.
        place: what the fields are under: ``"graph"``, or the name of a group.
        for_users: the fields that a user's encoder or module gets in their own shape.
    """

    def __init__(
        self, rows: Mapping[Key, TensorSpec], place: str = "graph", for_users: Collection[Key] = ()
    ) -> None:
        super().__init__()
        self.place, self._for_users = place, set(for_users)
        self.rows = {
            key: row
            for key, row in rows.items()
            if is_amount(row) and row.dtype != torch.bool
            if not (key in for_users and _may_be_ids_or_pixels(row))
        }
        self._names = {key: attribute_name(place, *key) for key in self.rows}
        for key, row in self.rows.items():
            exact = row.dtype if row.dtype.is_floating_point else torch.float64
            dtype = torch.promote_types(exact, torch.float32)
            self.register_buffer(self._names[key], torch.zeros(ROWS, *row.shape, dtype=dtype))

    def statistics(self, key: Key) -> Tensor:
        return getattr(self, self._names[key])

    def turn_on(self, weights: Collection[Key] = ()) -> None:
        """The ``weights`` keep their sign, as do a user's images. A trained scaler stays as is."""
        if any(statistics[0].any() for statistics in self.buffers()):
            return
        for key, row in self.rows.items():
            is_image = key in self._for_users and row.ndim > 1
            self.statistics(key)[MODE] = -1 if is_image or key in weights else 1

    def is_scaled(self, key: Key) -> bool:
        return key in self.rows and bool(self.statistics(key)[MODE].any())

    def forward(self, key: Key, values: Tensor) -> Tensor:
        if key not in self.rows:
            return values
        statistics = self.statistics(key)
        _, mean, deviation, gain, mode, _, _ = statistics
        # On a device a branch waits, which is worth it only to give a user's code raw integers.
        may_wait = statistics.is_cpu or (key in self._for_users and not values.is_floating_point())
        if may_wait and not is_transformed() and (sign := float(mode.sum())) >= 0:
            return scale(values, mean, gain) if sign else values
        size = mean.abs() + deviation
        size = size.max() if size.ndim > 1 else size  # one factor for all of an image
        gain = gain.where(mode > 0, 1 / size.where(size > 0, 1))
        scaled = scale(values, mean * (mode > 0), gain)
        return scaled.where(mode != 0, values.to(scaled.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(statistics: Tensor) -> Tensor:
            """In bfloat16, a mean of 1,000 is off by up to 2."""
            try:
                moved = fn(statistics)
                return moved if moved.dtype == statistics.dtype else statistics.to(moved.device)
            except TypeError:  # Apple's mps has no float64
                return fn(statistics.float())

        return super()._apply(keeping_dtype, recurse)


def _may_be_ids_or_pixels(row: TensorSpec) -> bool:
    is_count = not isinstance(row, Bounded) and row.dtype != torch.uint8 and row.ndim < 2
    return not (row.dtype.is_floating_point or is_count)


def attribute_name(*names: str) -> str:
    """Such as ``graph/x``. It has no dot, and so can name a buffer or a submodule."""
    return "/".join(quote(name, safe="").replace(".", "%2E") for name in names)


def is_statistics(path: str) -> bool:
    """Whether an entry of a ``state_dict`` is a buffer of a :class:`FeatureScaler`."""
    return bool(re.search(r"scaler\.[^.]+/[^.]+$", path))


def field_name(key: Key) -> str:
    """How a message names a field, whose key starts with ``"graph"`` or with a group."""
    return ".".join(key[1:] if key[0] == "graph" else key)


def is_amount(row: TensorSpec) -> bool:
    """Whether a field holds quantities, and not categories or nodes."""
    return not isinstance(row, Categorical | OneHot | NodeIndex)


def scale(values: Tensor, mean: Tensor, gain: Tensor) -> Tensor:
    """``(values - mean) * gain``, which beyond 5 grows only as a logarithm.

    So an outlier does little harm and, unlike with clipping, a larger value stays larger.
    """
    standard = (values - mean).mul_(gain)
    standard = standard if values.is_floating_point() else standard.float()
    inner = standard.clamp(-_LINEAR_UP_TO, _LINEAR_UP_TO)
    excess = standard - inner
    return inner + (excess.abs() + 1).log() * excess.sign()


def moments_of(rows: Tensor) -> Tensor:
    rows = rows.detach().cpu().double()
    if not rows.numel():
        return rows.new_zeros(3, *rows.shape[1:])
    deviation, mean = torch.std_mean(rows, 0, correction=0)
    return torch.stack([torch.full_like(mean, len(rows)), mean, deviation])


def pooled(first: Tensor, second: Tensor) -> Tensor:
    """The moments of two sets of rows together."""
    (count, mean, deviation), (more, other_mean, other_deviation) = first, second
    share = more / (count + more).clamp(min=1)
    gap = other_mean - mean
    variance = (1 - share) * (deviation**2 + share * gap**2) + share * other_deviation**2
    return torch.stack([count + more, mean + share * gap, variance.sqrt()])


def summary_of(rows: Tensor, with_outliers: bool = False) -> Tensor:
    eps = torch.finfo(rows.dtype).eps if rows.is_floating_point() else 0
    rows = rows.detach().cpu().double()
    if not rows.numel():
        return rows.new_zeros(len(SUMMARY), *rows.shape[1:])
    low, high = rows.amin(0), rows.amax(0)
    median, spread = _median_and_spread(rows, low, high, eps)
    is_outlier = (rows - median).abs_() > (torch.inf if with_outliers else _FAR * spread)
    count = len(rows) - is_outlier.sum(0).double()
    mean = median + (rows - median).masked_fill_(is_outlier, 0).sum(0) / count
    variance = (rows - mean).masked_fill_(is_outlier, 0).square_().sum(0) / count
    return torch.stack([count, mean, variance.sqrt(), low, high])


def _median_and_spread(rows: Tensor, low: Tensor, high: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The spread is the upper quartile of the distances from the median, or NaN without any.

    The median itself does not count, so that rare values among zeros are no outliers. Nor does the
    farthest value, as a stand-in for infinity may be common.
    """
    if len(rows) > (most := max(_SAMPLED_VALUES // low.numel(), 64)):
        rows = rows[torch.randint(len(rows), (most,), generator=torch.Generator().manual_seed(0))]
    median = rows.median(0).values
    distances, farthest = (rows - median).abs(), torch.maximum(high - median, median - low)
    counts = (distances > 8 * eps * median.abs()) & (distances < farthest)
    return median, distances.where(counts, torch.nan).nanquantile(0.75, 0, interpolation="lower")


def merged(first: Tensor, second: Tensor) -> Tensor:
    """The summary of two sets of rows together."""
    *_, low, high = first.where(first[0] > 0, second)  # an empty set has no range
    *_, other_low, other_high = second.where(second[0] > 0, first)
    moments = pooled(first[:3], second[:3])
    return torch.stack([*moments, low.minimum(other_low), high.maximum(other_high)])


def updated(statistics: Tensor, summary: Tensor) -> Tensor:
    """``statistics`` after more rows.

    The gain is ``1 / deviation``, or 0 while a column has been constant. The weights that read
    such a column are still random, so its gain rises in steps once it varies. Its constant past
    then counts for at most as many rows as the new ones, which would else all be outliers.
    """
    old = statistics.cpu().double()
    past, old_gain, is_first = old[SUMMARY], old[GAIN], old[0] == 0
    past[0] = past[0].where(old_gain > 0, past[0].minimum(summary[0].clamp(min=1)))
    count, mean, deviation, low, high = merged(past, summary)
    limits = torch.finfo(statistics.dtype)
    varies = deviation > (limits.eps * mean.abs()).clamp(min=limits.tiny)
    gain = torch.where(varies, 1 / deviation, 0)
    gain = gain.where(is_first, gain.minimum(old_gain + _MOST_GROWTH * gain))
    return torch.stack([count, mean, deviation, gain, old[MODE], low, high]).to(statistics.dtype)


def has_other_units(statistics: Tensor, summary: Tensor) -> Tensor:
    """For each column, whether new rows lie elsewhere, or are of another size, than those seen."""
    seen, mean, deviation, gain, *_ = statistics.cpu().double()
    count, new_mean, new_deviation, *_ = summary
    ratio = (new_mean.abs() + new_deviation) / (mean.abs() + deviation)
    is_resized = (ratio > _LARGER_UNIT) | (ratio < _SMALLER_UNIT)
    is_shifted = (new_mean - mean).abs() > _FAR * deviation + new_deviation
    varied, varies = gain > 0, new_deviation > 0
    return (seen > 0) & (count > 0) & ((varied & is_shifted) | ((varied == varies) & is_resized))


def familiar_range(statistics: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the bounds beyond which a value is far from all that were seen."""
    _, mean, deviation, _, _, low, high = statistics.cpu().double()
    margin = _FAR * deviation + 8 * torch.finfo(statistics.dtype).eps * mean.abs()
    low, high = 2 * low - mean - margin, 2 * high - mean + margin
    return (low.min(), high.max()) if mean.ndim > 1 else (low, high)  # any pixel may light up
