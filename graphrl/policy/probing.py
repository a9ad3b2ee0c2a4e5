"""Build a user's network, and run it without changing it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch_geometric import nn as pyg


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


@contextmanager
def eval_mode(network: object) -> Iterator[None]:
    """Each submodule gets its own mode back afterwards. A plain function has none."""
    if not isinstance(network, nn.Module):
        yield
        return
    modes = {module: module.training for module in network.modules()}
    if not any(modes.values()):
        yield
        return
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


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
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks
    return bool(hooks or module._compiled_call_impl or "forward" in vars(module))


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
