"""Run a network in eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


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
