"""Build a user's network, look into it, and refuse one that cannot be trained."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

M = TypeVar("M", bound=nn.Module)

_is_stored = ContextVar("is_stored", default=False)


def build(factory: Callable[..., nn.Module], name: str, **arguments: object) -> nn.Module:
    """Call a user's factory. The names of the ``arguments`` are only for the message."""
    is_factory = callable(factory) and not isinstance(factory, nn.Module)
    module = factory(*arguments.values()) if is_factory else factory
    if not (is_factory and isinstance(module, nn.Module)):
        raise TypeError(
            f"{name} must be a function from ({', '.join(arguments)}) to a new module, since each "
            f"network needs its own; got {type(module).__name__}."
        )
    return module


def require_by_name(factories: object, name: str, example: str) -> None:
    """A likely slip is to pass one factory bare."""
    if not isinstance(factories, Mapping | None):
        raise TypeError(f"{name} must be a dict such as {example}: {factories!r}.")


def modules_in(network: object, kind: type[M]) -> list[M]:
    """A plain function has none."""
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return [module for module in modules if isinstance(module, kind)]


def descendants(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Several times as fast as ``modules()``, which also builds their names."""
    found = list(modules)
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def has_hooks(module: nn.Module) -> bool:
    """Whether a call does more than its class's ``forward``, so that no shortcut may be taken."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return bool(forward or backward or module._compiled_call_impl or "forward" in vars(module))


def is_transformed() -> bool:
    """Whether a tracer, a compiler, ``torch.func`` or forward mode runs. They need plain torch."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_batch_norm(module: nn.Module) -> bool:
    return "BatchNorm" in type(module).__name__


@contextmanager
def opening_stored() -> Iterator[None]:
    """Within this block a network is built as it was trained, even if that is refused today."""
    token = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(token)


def refuse(reason: str) -> None:
    """Raise for a new network. A stored one has to open, and acts as it always did."""
    if not _is_stored.get():
        raise ValueError(reason)
    warnings.warn(f"This stored policy can act, but not be trained again. {reason}", stacklevel=2)


def are_close(first: Tensor, second: Tensor) -> bool:
    """Whether two outputs of a layer differ only by rounding."""
    tolerance = 1e-3 if first.is_cpu and first.element_size() > 2 else 0.02  # a GPU may use TF32
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def require_rows_apart(name: str, alone: Tensor, batched: Tensor) -> None:
    """``alone`` is a module's output for some rows, and ``batched`` for those and then others."""
    if not are_close(alone, batched[: len(alone)]):
        refuse(
            f"The output of {name} depends on chance, or on the other graphs of its batch, so it "
            "would differ between collecting and learning. Normalise each row by itself, as "
            "torch.nn.LayerNorm does, and give any dropout training=self.training."
        )


def trial_rows(count: int, width: int) -> Tensor:
    """Unlike rows, which grow. They leave the global generator alone."""
    rows = torch.rand(count, width, generator=torch.Generator().manual_seed(0))
    return rows * torch.arange(1, count + 1).unsqueeze(1)
