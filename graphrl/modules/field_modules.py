"""Modules that a user gives to single fields, such as a CNN for an image."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from graphrl.modules.features import Columns, as_columns, width_of
from graphrl.modules.probing import build, evaluating
from graphrl.specs.fields import Key

FieldFactory = Callable[[TensorSpec], nn.Module]


class FieldModules(nn.ModuleList):
    """Turns fields into columns, by their own modules if they have any.

    Args:
        rows: the spec of one row of each field.
        factories: by the field's key, joined with dots.
    """

    def __init__(
        self, rows: Mapping[Key, TensorSpec], factories: Mapping[str, FieldFactory]
    ) -> None:
        super().__init__()
        self.rows, self.widths = dict(rows), {key: width_of([row]) for key, row in rows.items()}
        self._places: dict[Key, int] = {}
        for key, row in rows.items():
            if (name := ".".join(key)) in factories:
                self._places[key] = len(self)
                self.append(build(factories[name], f"fields[{name!r}]", spec=row.clone()))
                self.widths[key] = self._probe(key)

    def has_module(self, key: Key) -> bool:
        return key in self._places

    def columns(
        self, key: Key, values: Tensor, dtype: torch.dtype, lookups: bool = True
    ) -> Columns:
        if key not in self._places:
            return as_columns(self.rows[key], values, dtype, lookups)
        if not len(values):  # many layers fail on this
            return values.new_zeros(0, self.widths[key], dtype=dtype)
        own = values.to(dtype if values.is_floating_point() else values.dtype, copy=True)
        return self[self._places[key]](own)

    def _probe(self, key: Key) -> int:
        weight = next(self[-1].parameters(), torch.empty(0))
        with torch.random.fork_rng(devices=[]):
            sample = self.rows[key].rand([2]).to(weight.device)
        given = f"{'.'.join(key)!r} got {sample.dtype} values of shape {list(sample.shape)}"
        try:
            with evaluating(self[-1]):
                out = self.columns(key, sample, weight.dtype)
        except Exception as error:
            error.add_note(f"The module of the field {given}.")
            raise
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 2:
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"A field's module must return [rows, width]. That of {given}, and gave {found}."
            )
        return out.shape[1]
