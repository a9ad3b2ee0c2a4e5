"""What a class or function takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable


def parameters_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    while isinstance(factory, functools.partial):
        factory = factory.func
    if isinstance(factory, type):  # the metaclass of TorchRL's envs hides the signature
        return dict(list(inspect.signature(factory.__init__).parameters.items())[1:])  # type: ignore[misc]
    return dict(inspect.signature(factory).parameters)
