"""Fields of any spec as the input columns of a linear layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, MultiCategorical, TensorSpec
from torchrl.data.tensor_specs import BoxList, CategoricalBox

from graphrl.specs.leaves import NodeIndex

_MOST_ONE_HOT = 64


@dataclass(frozen=True)
class Lookup:
    """Columns with one-hot codes that are too wide to build.

    Attributes:
        times: their ``[rows, outputs]`` product with an ``[outputs, width]`` weight.
        codes: for those of a single field, the columns that hold a one in each row.
    """

    width: int
    times: Callable[[Tensor], Tensor]
    codes: Tensor | None = None


Columns = Tensor | Lookup


def _classes(row: TensorSpec) -> int:
    """The width of a one-hot code, or 0 for values that are used as they are."""
    if isinstance(row, MultiCategorical):
        return _most_values(row.space) if torch.compiler.is_exporting() else int(row.nvec.max())
    return int(row.space.n) if isinstance(row, Categorical) and row.space.n > 2 else 0


def _most_values(space: BoxList | CategoricalBox) -> int:
    """Slower than the tensor ``nvec``, which an exporter would take for data."""
    return max(map(_most_values, space.boxes)) if isinstance(space, BoxList) else int(space.n)


def width_of(rows: Sequence[TensorSpec]) -> int:
    return sum(row.shape.numel() * (_classes(row) or 1) for row in rows)


def as_columns(row: TensorSpec, value: Tensor, dtype: torch.dtype, lookups: bool = True) -> Columns:
    """``[rows, *row.shape]`` values as ``[rows, width]`` floats."""
    classes = _classes(row)
    if lookups and classes > _MOST_ONE_HOT:
        return _lookup(value.long().reshape(value.shape[0], row.shape.numel()), classes)
    if isinstance(row, NodeIndex):  # the number is arbitrary; only its presence has meaning
        value = value >= 0
    elif classes:
        value = nn.functional.one_hot(value.long(), classes)
    return value.reshape(value.shape[0], width_of([row])).to(dtype)


def _lookup(codes: Tensor, classes: int) -> Lookup:
    if not torch.compiler.is_exporting() and ((codes < 0) | (codes >= classes)).any():
        raise ValueError(f"A categorical value is outside its range of 0 to {classes - 1}.")
    columns = codes + classes * torch.arange(codes.shape[1], device=codes.device)
    return Lookup(classes * codes.shape[1], lambda weight: weight.T[columns].sum(1), columns)


def join(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if len(tensors) == len(parts):
        return torch.cat(tensors, -1)
    parts = tuple(parts)
    widths = [part.width if isinstance(part, Lookup) else part.shape[1] for part in parts]

    def product(weight: Tensor) -> Tensor:
        first, *others = map(times, parts, weight.split(widths, 1))
        return sum(others, first)

    return Lookup(sum(widths), product)


def times(columns: Columns, weight: Tensor) -> Tensor:
    return columns.times(weight) if isinstance(columns, Lookup) else columns @ weight.T


def mix_rows(mix: Callable[[Tensor], Tensor], columns: Columns) -> Columns:
    """``mix(columns)``, for a function that only picks or averages rows."""
    if isinstance(columns, Tensor):
        return mix(columns)
    return Lookup(columns.width, lambda weight: mix(columns.times(weight)))


def project(layer: nn.Module, columns: Columns) -> Tensor:
    """Apply a linear layer."""
    if isinstance(columns, Tensor):
        return layer(columns)
    assert isinstance(layer, nn.Linear)
    product = columns.times(layer.weight)
    return product if layer.bias is None else product + layer.bias


def weight_of(layer: nn.Module) -> Tensor:
    """A linear layer's weight. It is called first, as pruning computes that in a hook."""
    linear = cast(nn.Linear, layer)
    linear(linear.weight[:0])
    return linear.weight


def pointed_at(embeddings: Tensor, rows: Tensor) -> Tensor:
    """The embeddings of the nodes in a ``NodeIndex`` field side by side, with zeros for -1."""
    padded = torch.cat([embeddings, embeddings.new_zeros(1, embeddings.shape[1])])
    return padded[rows].flatten(1)


def output_layer(inputs: int, outputs: int) -> nn.Linear:
    """Starts near zero, so that a new policy is near uniform and a new value near nothing."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.01)
        layer.bias.zero_()
    return layer
