"""Fields of any spec as float columns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, MultiCategorical, TensorSpec

from graphrl.data.leaf_specs import NodeIndex


def _classes(row: TensorSpec) -> int:
    """The width of a one-hot code, or 0 for values that are used as they are."""
    if isinstance(row, MultiCategorical):
        return int(row.nvec.max())
    return int(row.space.n) if isinstance(row, Categorical) and row.space.n > 2 else 0


def width_of(rows: Sequence[TensorSpec]) -> int:
    return sum(row.shape.numel() * (_classes(row) or 1) for row in rows)


def as_columns(row: TensorSpec, value: Tensor) -> Tensor:
    """``[rows, *row.shape]`` values as ``[rows, width]`` floats."""
    if isinstance(row, NodeIndex):  # the number is arbitrary; only its presence has meaning
        value = value >= 0
    elif classes := _classes(row):
        value = nn.functional.one_hot(value.long(), classes)
    return value.reshape(value.shape[0], width_of([row])).float()


def join(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), -1)


def output_layer(inputs: int, outputs: int) -> nn.Linear:
    """Starts near zero, so that a new policy is near uniform and a new value near nothing."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.01)
        layer.bias.zero_()
    return layer
