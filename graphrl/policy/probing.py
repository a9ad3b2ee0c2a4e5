"""Build a user's network, look into it, and run it without changing it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch_geometric import nn as pyg

M = TypeVar("M", bound=nn.Module)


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


@contextmanager
def eval_mode(network: object) -> Iterator[None]:
    """Each submodule gets its mode back afterwards."""
    roots = [network] if isinstance(network, nn.Module) else []
    training = [module for module in descendants(roots) if module.training]
    if training:
        roots[0].eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Within this block the network is in eval mode, and keeps no gradient and no graph."""
    caching = [module for module in network.modules() if _caches(module)]
    for module in caching:
        vars(module)["cached"] = False
    try:
        with eval_mode(network), torch.no_grad():
            yield
    finally:
        for module in caching:
            vars(module)["cached"] = True


def _caches(module: nn.Module) -> bool:
    return vars(module).get("cached") is True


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


def batch_dependence(module: nn.Module) -> str | None:
    """Why one module makes a graph's output depend on the call, if it does."""
    dropout = vars(module).get("p" if "Dropout" in type(module).__name__ else "dropout")
    if is_batch_norm(module):
        return "normalises over the batch"
    if isinstance(module, pyg.LayerNorm) and module.mode == "graph":
        return "normalises over the whole batch unless it is given `batch`"
    if _caches(module):
        return "caches the first graph"
    if isinstance(dropout, float) and dropout > 0:
        return "uses dropout"
    return None


def warn_if_batch_dependent(network: nn.Module) -> None:
    """Such a network skews PPO's ratio."""
    for module in network.modules():
        if cause := batch_dependence(module):
            warnings.warn(
                f"{type(module).__name__} {cause}, so a graph's output will differ between "
                "collection and training.",
                stacklevel=2,
            )
            return
