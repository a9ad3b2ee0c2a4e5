"""Plain tensors that carry a mark, which tells a few operations what to do in place of failing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Marked(Tensor):
    """A subclass looks like a plain tensor, and is saved as one."""

    def plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)
