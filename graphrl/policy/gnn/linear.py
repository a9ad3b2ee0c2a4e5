"""Linear layers with fewer passes over memory. One that has hooks is called as it is."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from graphrl.policy.gnn.fused import fits_loops
from graphrl.policy.probing import is_watched


def layer_plus(layer: Any, x: Tensor, other: Tensor) -> Tensor:
    """``layer(x) + other``."""
    out = layer(x)
    return out + other if is_watched(layer) or out.dtype != other.dtype else out.add_(other)


def add_product(total: Tensor, layer: Any, x: Tensor) -> Tensor:
    """``total + layer(x)``, for a layer without a bias. It may take the memory of ``total``."""
    if is_watched(layer) or not fits_loops(total, x):
        return total + layer(x)
    return total.addmm_(x, layer.weight.T)


def weight_of(layer: Any) -> Tensor:
    """Pruning and spectral norm compute the weight anew in a hook, which only a call runs."""
    if layer._forward_pre_hooks:
        layer(layer.weight[:0])
    return layer.weight
