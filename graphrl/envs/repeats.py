"""Share the store of a field that did not change since the last step."""

from __future__ import annotations

import torch
from torch import Tensor

from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, wrap
from graphrl.specs.fields import Key


class Repeats:
    def __init__(self) -> None:
        self._last: dict[Key, Store] = {}

    def pack(self, key: Key, values: Tensor, offsets: Tensor, dim: int) -> Ragged:
        """One element per offset. Takes ownership of ``values``."""
        last = self._last.get(key)
        if last is None or not (
            torch.equal(last.offsets, offsets) and torch.equal(last.values, values)
        ):
            last = self._last[key] = Store(values, offsets, dim)
        return wrap(last)
