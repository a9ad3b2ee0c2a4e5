"""Lets the modules of one forward pass share work on the same graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

T = TypeVar("T")

_scope: ContextVar[tuple[dict[Any, Any], bool] | None] = ContextVar("reuse", default=None)


@contextmanager
def reuse(*, weights_fixed: bool) -> Iterator[None]:
    """Within this block the data is not written to, so its batches are built once.

    With ``weights_fixed``, a shared encoder also runs once. That is wrong for a loss that
    swaps target weights into its networks.
    """
    token = _scope.set(({}, weights_fixed))
    try:
        yield
    finally:
        _scope.reset(token)


def is_reusing() -> bool:
    return _scope.get() is not None


def once(
    name: str, inputs: Sequence[Any] | None, compute: Callable[[], T], *, learned: bool = False
) -> T:
    """``compute()``, or its earlier result for these very ``inputs`` within ``reuse``."""
    scope = _scope.get()
    if scope is None or inputs is None:
        return compute()
    known, weights_fixed = scope
    if learned and not weights_fixed:
        return compute()
    key = (name, learned and torch.is_grad_enabled(), *map(id, inputs))
    if key not in known:
        known[key] = compute(), inputs  # holding the inputs keeps their ids unique
    result, _ = known[key]
    return result


class Together(TensorDictSequential):
    """Runs modules in turn, with one batch and one pass of each encoder for them all."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        with reuse(weights_fixed=True):
            for module in self.module:
                tensordict = module(tensordict)
        return tensordict


def members_of(policy: T) -> list[T]:
    """The modules that a ``Together`` runs, or else the policy itself."""
    if not isinstance(policy, Together):
        return [policy]
    return [own for member in policy.module for own in members_of(member)]
