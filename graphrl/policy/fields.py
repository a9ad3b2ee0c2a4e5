"""How a network reads single fields: scaled, and perhaps through a module such as a CNN."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from graphrl.policy.columns import Columns, as_columns, width_of
from graphrl.policy.probing import build, evaluating
from graphrl.policy.scaling import FeatureScaler
from graphrl.specs.fields import Key

FieldFactory = Callable[[TensorSpec], nn.Module]


class FieldReader(nn.Module):
    """Turns fields into the input columns of a layer.

    Args:
        rows: the spec of one row of each field.
        factories: make a user's module for a field. Their keys are joined with dots.
        place: what the fields are under: ``"graph"``, or the name of a group.

    Attributes:
        widths: the number of columns of each field.
        for_users_code: the fields that go straight to a module or layer of the user's.
    """

    def __init__(
        self,
        rows: Mapping[Key, TensorSpec],
        factories: Mapping[str, FieldFactory],
        place: str = "graph",
    ) -> None:
        super().__init__()
        self.rows, self.widths = dict(rows), {key: width_of([row]) for key, row in rows.items()}
        self.scaler = FeatureScaler(rows, place)
        self.networks = nn.ModuleList()
        self._network_of: dict[Key, int] = {}
        for key, row in rows.items():
            if (name := ".".join(key)) in factories:
                self._network_of[key] = len(self.networks)
                self.networks.append(build(factories[name], f"fields[{name!r}]", spec=row.clone()))
                self.widths[key] = self._try_out(key)
        self.for_users_code = set(self._network_of)

    def has_module(self, key: Key) -> bool:
        return key in self._network_of

    def normalize(self, users_code: bool) -> None:
        """Scale the float fields: those for a user's code only if ``users_code``."""
        self.scaler.turn_on(skipped=() if users_code else self.for_users_code)

    def columns(
        self, key: Key, values: Tensor, dtype: torch.dtype, lookups: bool = True
    ) -> Columns:
        if values.is_floating_point():
            values = self.scaler(key, values)
        if key not in self._network_of:
            return as_columns(self.rows[key], values, dtype, lookups)
        if not torch.compiler.is_exporting() and not len(values):  # many layers fail on this
            return values.new_zeros(0, self.widths[key], dtype=dtype)
        copy = values.to(dtype if values.is_floating_point() else values.dtype, copy=True)
        return self.networks[self._network_of[key]](copy)

    def _try_out(self, key: Key) -> int:
        """The width of the output of a field's module."""
        network = self.networks[self._network_of[key]]
        weight = next(network.parameters(), torch.empty(0))
        with torch.random.fork_rng(devices=[]):
            sample = self.rows[key].rand([2]).to(weight.device)
        call = f"{'.'.join(key)!r} got {sample.dtype} values of shape {list(sample.shape)}"
        try:
            with evaluating(network):
                out = self.columns(key, sample, weight.dtype)
        except Exception as error:
            error.add_note(f"The module of the field {call}.")
            raise
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 2:
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"A field's module must return [rows, width]. That of {call}, and gave {found}."
            )
        return out.shape[1]
