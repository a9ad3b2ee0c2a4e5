"""How a network reads single fields: scaled, and perhaps through a module such as a CNN."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from graphrl.policy.features import Columns, as_columns, width_of
from graphrl.policy.probing import build, evaluating
from graphrl.policy.scaling import buffer_name, is_amount, is_far, moments_of, no_statistics, scale
from graphrl.specs.fields import Key

FieldFactory = Callable[[TensorSpec], nn.Module]


class FieldModules(nn.ModuleList):
    """Turns fields into columns, by their own modules if they have any.

    A float field is scaled if there is a buffer with its statistics.

    Args:
        rows: the spec of one row of each field.
        factories: by the field's key, joined with dots.
        place: what the keys are under: ``"graph"``, or the name of a group.

    Attributes:
        for_users_code: the fields that go straight to a module or layer of the user's.
    """

    def __init__(
        self,
        rows: Mapping[Key, TensorSpec],
        factories: Mapping[str, FieldFactory],
        place: str = "graph",
    ) -> None:
        super().__init__()
        self.place = place
        self._floats = {
            key: buffer_name((place, *key))
            for key, row in rows.items()
            if row.dtype.is_floating_point and is_amount(row)
        }
        self._scaled: set[Key] = set()
        self.rows, self.widths = dict(rows), {key: width_of([row]) for key, row in rows.items()}
        self._places: dict[Key, int] = {}
        for key, row in rows.items():
            if (name := ".".join(key)) in factories:
                self._places[key] = len(self)
                self.append(build(factories[name], f"fields[{name!r}]", spec=row.clone()))
                self.widths[key] = self._probe(key)
        self.for_users_code = set(self._places)

    def has_module(self, key: Key) -> bool:
        return key in self._places

    def is_scaled(self, key: Key) -> bool:
        return key in self._scaled

    def normalize(self, users_code: bool) -> None:
        """Scale the float fields: those for a user's code only if ``users_code``."""
        self._scale_only(self._floats.keys() - (() if users_code else self.for_users_code))

    def _scale_only(self, keys: Collection[Key], device: torch.device | None = None) -> None:
        for key, name in self._floats.items():
            if key in keys and key not in self._scaled:
                self.register_buffer(name, no_statistics(self.rows[key]).to(device))
            elif key in self._scaled and key not in keys:
                delattr(self, name)
        self._scaled = set(keys)

    def scale_as_stored(self, stored: Collection[str], prefix: str, device: torch.device) -> None:
        """Have statistics for just the fields that have some in a ``state_dict``."""
        self._scale_only([k for k, name in self._floats.items() if prefix + name in stored], device)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        # Statistics move but keep their dtype: in bfloat16, a mean of 1,000 is off by up to 2.
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in list(self.named_buffers(recurse=False)):
            if after.dtype != before[name].dtype:
                setattr(self, name, before[name].to(after.device))
        return self

    def is_unlike_training(self, key: Key, values: Tensor) -> bool:
        if key not in self._scaled:
            return False
        return bool(is_far(getattr(self, self._floats[key]), moments_of(values)).any())

    def scaled(self, key: Key, values: Tensor) -> Tensor:
        return scale(values, getattr(self, self._floats[key])) if key in self._scaled else values

    def columns(
        self, key: Key, values: Tensor, dtype: torch.dtype, lookups: bool = True
    ) -> Columns:
        values = self.scaled(key, values)
        if key not in self._places:
            return as_columns(self.rows[key], values, dtype, lookups)
        if not torch.compiler.is_exporting() and not len(values):  # many layers fail on this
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


def scale_as_stored(
    first_layer: str, network: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """A hook for ``register_load_state_dict_pre_hook``: weights bring their scaling, or none.

    A ``state_dict`` without the weight of ``first_layer`` is a partial one, and changes nothing.
    """
    if f"{prefix}{first_layer}.weight" in state_dict:
        device = network.get_parameter(f"{first_layer}.weight").device
        for name, child in network.named_children():
            if isinstance(child, FieldModules):
                child.scale_as_stored(state_dict, f"{prefix}{name}.", device)
