"""Fields of any spec as the input columns of a linear layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torchrl.data import Categorical, MultiCategorical, TensorSpec

from graphrl.policy.modes import evaluating
from graphrl.policy.probing import build, has_hooks, require_rows_apart
from graphrl.policy.scaling import FeatureScaler
from graphrl.specs.fields import Key
from graphrl.specs.leaves import NodeIndex

FieldFactory = Callable[[TensorSpec], nn.Module]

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


def as_tensor(columns: Columns, like: Tensor) -> Tensor:
    """The columns of one field in full, for a user's layer."""
    if isinstance(columns, Tensor):
        return columns
    assert columns.codes is not None
    zeros = like.new_zeros(columns.codes.shape[0], columns.width)
    return zeros.scatter(1, columns.codes, like.new_ones(columns.codes.shape))


def join(parts: Sequence[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if len(tensors) == len(parts):
        return torch.cat(tensors, -1)
    parts = tuple(parts)
    widths = [part.width if isinstance(part, Lookup) else part.shape[1] for part in parts]

    def product(weight: Tensor) -> Tensor:
        first, *others = map(_times, parts, weight.split(widths, 1))
        return sum(others, first)

    return Lookup(sum(widths), product)


def _times(columns: Columns, weight: Tensor) -> Tensor:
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
    hooked = cast(nn.Linear, layer)
    if has_hooks(hooked):
        hooked(hooked.weight[:0])
    return hooked.weight


def pointed_at(values: Tensor, rows: Tensor) -> Tensor:
    """The ``values`` of the nodes in a ``NodeIndex`` field side by side, with zeros for -1."""
    return torch.cat([values, values.new_zeros(1, values.shape[1])])[rows].flatten(1)


def linear(inputs: int, outputs: int, bias: bool = True, gain: float = 1) -> nn.Linear:
    """A layer that starts orthogonal and without a bias.

    Torch's own start shrinks the signal and adds a constant, so that deep layers give all nodes
    nearly one embedding, and agents that begin alike never find a reason to differ.
    """
    layer = nn.Linear(inputs, outputs, bias)
    with torch.no_grad():
        layer.weight.copy_(
            nn.init.orthogonal_(torch.empty(outputs, inputs, dtype=torch.float32), gain)
        )
        if bias:
            layer.bias.zero_()
    return layer


def output_layer(inputs: int, outputs: int) -> nn.Linear:
    """Starts small, so that a new policy is near uniform and a new value near nothing."""
    return linear(inputs, outputs, gain=0.01)


class FieldReader(nn.Module):
    """Turns fields into the input columns of a layer.

    Args:
        rows: the spec of one row of each field.
        factories: make a user's module for a field. Their keys are joined with dots.
        place: what the fields are under: ``"graph"``, or the name of a group.

    Attributes:
        widths: the number of columns of each field.
        for_users_code: the edge fields that go to a user's layer, which may take them as weights.
    """

    def __init__(
        self,
        rows: Mapping[Key, TensorSpec],
        factories: Mapping[str, FieldFactory],
        place: str = "graph",
    ) -> None:
        super().__init__()
        self.rows, self._classes = dict(rows), {key: _classes(row) for key, row in rows.items()}
        self.widths = {key: rows[key].shape.numel() * (self._classes[key] or 1) for key in rows}
        with_modules = [key for key in rows if ".".join(key) in factories]
        ids = [key for key in with_modules if not rows[key].dtype.is_floating_point]  # to embed
        scaled = {key: row for key, row in rows.items() if key not in ids}
        self.scaler = FeatureScaler(scaled, place, with_modules)
        self.networks = nn.ModuleList()
        self._network_of: dict[Key, int] = {}
        for key, row in rows.items():
            if (name := ".".join(key)) in factories:
                self._network_of[key] = len(self.networks)
                self.networks.append(build(factories[name], f"fields[{name!r}]", spec=row.clone()))
                self.widths[key] = self._try_out(key)
        self.for_users_code = set[Key]()

    def has_module(self, key: Key) -> bool:
        return key in self._network_of

    def normalize(self) -> None:
        self.scaler.turn_on(weights=self.for_users_code - self._network_of.keys())

    def columns(self, key: Key, values: Tensor, dtype: torch.dtype) -> Columns:
        """``[rows, *shape]`` values as ``[rows, width]`` floats."""
        values = self.scaler(key, values)
        if key in self._network_of:
            if not torch.compiler.is_exporting() and not len(values):  # many layers fail on this
                return values.new_zeros(0, self.widths[key], dtype=dtype)
            copy = values.to(dtype if values.is_floating_point() else values.dtype, copy=True)
            return self.networks[self._network_of[key]](copy)
        row, classes = self.rows[key], self._classes[key]
        if classes > _MOST_ONE_HOT:
            return _lookup(values.long().reshape(values.shape[0], row.shape.numel()), classes)
        if isinstance(row, NodeIndex):  # the number is arbitrary; only its presence has meaning
            values = values >= 0
        elif classes:
            values = nn.functional.one_hot(values.long(), classes)
        return values.reshape(values.shape[0], self.widths[key]).to(dtype)

    def _try_out(self, key: Key) -> int:
        """The width of the output of a field's module."""
        network = self.networks[self._network_of[key]]
        weight = next(network.parameters(), torch.empty(0))
        with torch.random.fork_rng(devices=[]):
            sample, others = (self.rows[key].rand([n]).to(weight.device) for n in (2, 6))
        call = f"{'.'.join(key)!r} got {sample.dtype} values of shape {list(sample.shape)}"
        try:
            with evaluating(network):
                out = self.columns(key, sample, weight.dtype)
                batched = self.columns(key, torch.cat([sample, others]), weight.dtype)
        except Exception as error:
            error.add_note(f"The module of the field {call}.")
            raise
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 2:
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"A field's module must return [rows, width]. That of {call}, and gave {found}."
            )
        require_rows_apart(f"the module of {'.'.join(key)!r}", out, cast(Tensor, batched))
        return out.shape[1]


def _classes(row: TensorSpec) -> int:
    """The width of a one-hot code, or 0 for values that are used as they are."""
    if isinstance(row, MultiCategorical):
        return int(row.nvec.max())
    return int(row.space.n) if isinstance(row, Categorical) and row.space.n > 2 else 0


def _lookup(codes: Tensor, classes: int) -> Lookup:
    is_checked = codes.is_cpu and not torch.compiler.is_exporting()
    if is_checked and ((codes < 0) | (codes >= classes)).any():
        raise ValueError(f"A categorical value is outside its range of 0 to {classes - 1}.")
    # On a device, gather refuses such a value, and the host does not have to wait for that.
    every_column = torch.arange(codes.shape[1] * classes, device=codes.device)
    columns = every_column.view(-1, classes).T.gather(0, codes)
    return Lookup(classes * codes.shape[1], lambda weight: weight.T[columns].sum(1), columns)
