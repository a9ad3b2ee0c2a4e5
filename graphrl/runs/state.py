"""A learner's state as named tensors and plain values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from graphrl.algorithms.base import Learner
from graphrl.errors import InputError

Tensors = dict[str, Tensor]
T = TypeVar("T")


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Undo :func:`add_prefix`."""
    start = f"{prefix}."
    return {n.removeprefix(start): value for n, value in tensors.items() if n.startswith(start)}


def weights_of(learner: Learner) -> Tensors:
    """All networks, their targets and their normalisers. Nothing in them comes from one graph."""
    return dict(learner.named_parameters()) | dict(learner.named_buffers())


def require_same_weights(mine: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    for name in sorted(mine.keys() | theirs.keys()):
        shapes = [list(own[name].shape) if name in own else "missing" for own in (mine, theirs)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"The weight {name!r} is {shapes[0]} on one side and {shapes[1]} on the other. "
                "The env's fields and actions, the algorithm and the encoder must agree."
            )


@torch.no_grad()
def load_weights(learner: Learner, weights: Mapping[str, Tensor]) -> None:
    own = weights_of(learner)
    require_same_weights(own, weights)
    for name, value in own.items():
        value.copy_(weights[name])


def _optimized(learner: Learner) -> Iterator[tuple[str, Optimizer, Tensor]]:
    """Each weight of each optimiser, with the prefix of its state in a checkpoint."""
    names = {weight: name for name, weight in learner.named_parameters()}
    for number, optimizer in enumerate(learner.optimizers):
        prefix = f"optimizer{number}" if number else "optimizer"
        for group in optimizer.param_groups:
            for weight in group["params"]:
                yield f"{prefix}.{names[weight]}", optimizer, weight


def capture(learner: Learner) -> tuple[dict[str, Any], Tensors]:
    """All that training needs beside the weights: optimisers, random state and extra state."""
    values, extra = learner.extra_state()
    tensors = add_prefix("replay", extra) | {"random.cpu": torch.get_rng_state()}
    for prefix, optimizer, weight in _optimized(learner):
        state = optimizer.state.get(weight, {})
        if not all(isinstance(value, Tensor) for value in state.values()):
            raise TypeError(f"{type(optimizer).__name__} has state other than tensors to save.")
        tensors |= add_prefix(prefix, state)
    device = next(learner.parameters()).device
    if device.type != "cpu":
        tensors[f"random.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return values, tensors


def restore(learner: Learner, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for prefix, optimizer, weight in _optimized(learner):
        if state := strip_prefix(prefix, tensors):
            moved = {key: value.to(weight.device, copy=True) for key, value in state.items()}
            optimizer.state[weight] = moved
    learner.load_extra_state(values, strip_prefix("replay", tensors))
    torch.set_rng_state(tensors["random.cpu"].clone())
    device = next(learner.parameters()).device
    if device.type != "cpu" and (key := f"random.{device.type}") in tensors:
        torch.get_device_module(device).set_rng_state(tensors[key].clone(), device)
