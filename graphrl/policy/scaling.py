"""The running statistics of one field, and the scaling that follows from them.

*Moments* are a ``[3, *row]`` tensor: the count, mean and standard deviation of each column.
*Statistics* are ``[4, *row]``: the moments, and the gain that a centred value is multiplied by.
"""

from __future__ import annotations

import re
import zlib

import torch
from torch import Tensor
from torchrl.data import Categorical, OneHot, TensorSpec

from graphrl.specs.fields import Key
from graphrl.specs.leaves import NodeIndex

_LINEAR_UP_TO = 5.0
_MOST_GROWTH = 0.1
_FAR = 20  # deviations


def buffer_name(key: Key) -> str:
    """The same in every network. A field's own name may hold characters that a buffer's cannot."""
    return f"statistics_{zlib.crc32(repr(key).encode()):08x}"


def field_name(key: Key) -> str:
    """How a message names a field, whose key starts with ``"graph"`` or with a group."""
    return ".".join(key[1:] if key[0] == "graph" else key)


def is_statistics(path: str) -> bool:
    """Whether an entry of a ``state_dict`` is such a buffer."""
    return bool(re.search(r"\bstatistics_[0-9a-f]{8}$", path))


def is_amount(row: TensorSpec) -> bool:
    """Whether a field holds quantities, and not categories or nodes."""
    return not isinstance(row, Categorical | OneHot | NodeIndex)


def no_statistics(row: TensorSpec) -> Tensor:
    return torch.zeros(4, *row.shape, dtype=torch.promote_types(row.dtype, torch.float32))


def scale(values: Tensor, statistics: Tensor) -> Tensor:
    """``(values - mean) * gain``, which beyond 5 grows only as a logarithm.

    So an outlier does little harm and, unlike with clipping, a larger value stays larger.
    """
    _, mean, _, gain = statistics
    standard = (values - mean).mul_(gain)
    inner = standard.clamp(-_LINEAR_UP_TO, _LINEAR_UP_TO)
    excess = standard - inner
    return inner + excess.abs().log1p() * excess.sign()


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

    The gain is one over the deviation, and 0 for a column that has been constant. The weights of
    such a column are still random, so it enters gently once it varies. Its constant past counts
    for no more than the new rows, which would else all be outliers, and its gain rises in steps.
    """
    count, mean, deviation, old_gain = statistics.cpu().double()
    is_first = count == 0
    count = count.where(old_gain > 0, count.minimum(moments[0].clamp(min=1)))
    count, mean, deviation = pooled(torch.stack([count, mean, deviation]), moments)
    limits = torch.finfo(statistics.dtype)
    varies = deviation > (limits.eps * mean.abs()).clamp(min=limits.tiny)
    gain = torch.where(varies, 1 / deviation, 0)
    gain = gain.where(is_first, gain.minimum(old_gain + _MOST_GROWTH * gain))
    return torch.stack([count, mean, deviation, gain]).to(statistics.dtype)


def is_far(statistics: Tensor, moments: Tensor) -> Tensor:
    """For each column, whether new rows lie somewhere else than all that were seen."""
    _, mean, deviation, gain = statistics.cpu().double()
    count, new_mean, new_deviation = moments
    return (gain > 0) & (count > 0) & ((new_mean - mean).abs() > _FAR * deviation + new_deviation)
