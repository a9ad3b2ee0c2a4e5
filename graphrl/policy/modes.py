"""Run a network in eval mode: for one call, for a trial, or for good."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeVar, cast

import torch
from torch import nn

from graphrl.policy.probing import descendants, modules_in

T = TypeVar("T")


@contextmanager
def eval_view(network: T) -> Iterator[T]:
    """Yields the network in eval mode, and leaves its own modes to any other thread that uses it.

    A submodule in training mode is stood in for by a twin, which shares its weights and hooks.
    """
    twins: list[tuple[nn.Module, nn.Module, dict[str, object]]] = []

    def view(module: nn.Module) -> nn.Module:
        if not any(member.training for member in descendants([module])):
            return module
        is_bound = module._compiled_call_impl or "forward" in vars(module)
        if is_bound or isinstance(module, torch.jit.ScriptModule):  # a twin would run the original
            return copy.deepcopy(module).eval()
        children = {name: m if m is None else view(m) for name, m in module._modules.items()}
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), training=False, _modules=children)
        twins.append((module, twin, dict(vars(twin))))
        return twin

    try:
        yield cast(T, view(network)) if isinstance(network, nn.Module) else network
    finally:
        for module, twin, before in twins:  # a user's policy may keep a state in its attributes
            changed = {k: v for k, v in vars(twin).items() if k not in before or before[k] is not v}
            vars(module).update(changed)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """For a trial of a new network: in eval mode, and without gradients."""
    _stop_caching(network)
    training = [module for module in network.modules() if module.training]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _stop_caching(network: nn.Module) -> None:
    """With ``cached=True``, a PyG layer would use the edges of its first graph for all others."""
    for attributes in map(vars, network.modules()):
        if attributes.get("cached") is True:
            attributes.update({name: None for name in attributes if name.startswith("_cached")})
            attributes["cached"] = False


class Repeatable(nn.Module):
    """A module that stays in eval mode, with all the layers in it.

    A loss compares its outputs with those at collection, which dropout and the statistics of a
    batch would change. A subclass calls ``self.eval()`` once it has its layers.
    """

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for layer in modules_in(self, nn.RNNBase):  # cuDNN has no gradients in eval mode
            layer.dropout, layer.training = 0.0, True
        return self
