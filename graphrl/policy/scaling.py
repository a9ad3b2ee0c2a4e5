"""The running statistics of float fields, and the scaling that follows from them.

*Moments* are a ``[3, *row]`` tensor: the count, mean and standard deviation of each column.
*Statistics* are ``[5, *row]``: the moments, the gain that a centred value is multiplied by, and a
flag that is 1 if the field is scaled at all.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Self
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, OneHot, TensorSpec

from graphrl.policy.probing import is_transformed
from graphrl.specs.fields import Key
from graphrl.specs.leaves import NodeIndex

IS_SCALED = 4
"""The row of the statistics that holds the flag."""
_LINEAR_UP_TO = 5.0
_MOST_GROWTH = 0.1
_FAR = 20  # deviations


class FeatureScaler(nn.Module):
    """Holds the statistics of each float field in a buffer, so weights bring their own scaling.

    Args:
        rows: the spec of one row of each field.
        place: what the fields are under: ``"graph"``, or the name of a group.
    """

    def __init__(self, rows: Mapping[Key, TensorSpec], place: str = "graph") -> None:
        super().__init__()
        self.place = place
        self.rows = {
            key: row for key, row in rows.items() if row.dtype.is_floating_point and is_amount(row)
        }
        self._names = {key: attribute_name(place, *key) for key in self.rows}
        for key, row in self.rows.items():
            dtype = torch.promote_types(row.dtype, torch.float32)
            self.register_buffer(self._names[key], torch.zeros(5, *row.shape, dtype=dtype))

    def statistics(self, key: Key) -> Tensor:
        return getattr(self, self._names[key])

    def turn_on(self, skipped: Collection[Key] = ()) -> None:
        for key in self.rows.keys() - skipped:
            self.statistics(key)[IS_SCALED] = 1

    def is_scaled(self, key: Key) -> bool:
        return key in self.rows and bool(self.statistics(key)[IS_SCALED].any())

    def forward(self, key: Key, values: Tensor) -> Tensor:
        if key not in self.rows:
            return values
        statistics = self.statistics(key)
        if statistics.is_cpu and not is_transformed():  # elsewhere, a branch would wait or fail
            return scale(values, statistics) if statistics[IS_SCALED].any() else values
        return scale(values, statistics).where(statistics[IS_SCALED] > 0, values)

    def is_unlike_training(self, key: Key, values: Tensor) -> bool:
        return bool(is_far(self.statistics(key), moments_of(values)).any())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Statistics move but keep their dtype: in bfloat16, a mean of 1,000 is off by up to 2.
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, after in list(self.named_buffers()):
            if after.dtype != before[name].dtype:
                setattr(self, name, before[name].to(after.device))
        return self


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


def scale(values: Tensor, statistics: Tensor) -> Tensor:
    """``(values - mean) * gain``, which beyond 5 grows only as a logarithm.

    So an outlier does little harm and, unlike with clipping, a larger value stays larger.
    """
    _, mean, _, gain, _ = statistics
    standard = (values - mean).mul_(gain)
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


def updated(statistics: Tensor, moments: Tensor) -> Tensor:
    """``statistics`` after more rows.

    The gain is ``1 / deviation``, or 0 while a column has been constant. The weights that read
    such a column are still random, so its gain rises in steps once it varies. Its constant past
    then counts for at most as many rows as the new ones, which would else all be outliers.
    """
    count, mean, deviation, old_gain, is_scaled = statistics.cpu().double()
    is_first = count == 0
    count = count.where(old_gain > 0, count.minimum(moments[0].clamp(min=1)))
    count, mean, deviation = pooled(torch.stack([count, mean, deviation]), moments)
    limits = torch.finfo(statistics.dtype)
    varies = deviation > (limits.eps * mean.abs()).clamp(min=limits.tiny)
    gain = torch.where(varies, 1 / deviation, 0)
    gain = gain.where(is_first, gain.minimum(old_gain + _MOST_GROWTH * gain))
    return torch.stack([count, mean, deviation, gain, is_scaled]).to(statistics.dtype)


def is_far(statistics: Tensor, moments: Tensor) -> Tensor:
    """For each column, whether new rows lie somewhere else than all that were seen."""
    _, mean, deviation, gain, _ = statistics.cpu().double()
    count, new_mean, new_deviation = moments
    return (gain > 0) & (count > 0) & ((new_mean - mean).abs() > _FAR * deviation + new_deviation)
