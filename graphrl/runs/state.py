"""A learner's state as named tensors and plain values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphrl.algorithms.base import Learner
from graphrl.errors import InputError

Tensors = dict[str, Tensor]


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Undo :func:`under`."""
    start = f"{prefix}."
    return {n.removeprefix(start): value for n, value in tensors.items() if n.startswith(start)}


def weights_of(learner: Learner) -> Tensors:
    """All networks, their targets and their normalisers. Nothing in them comes from one graph."""
    return dict(learner.named_parameters()) | dict(learner.named_buffers())


def require_same_weights(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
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


def capture(learner: Learner) -> tuple[dict[str, Any], Tensors]:
    """All that training needs beside the weights: optimiser, random state and replay."""
    header, replay = learner.replay_state()
    tensors = add_prefix("replay", replay) | {"random.cpu": torch.get_rng_state()}
    for name, parameter in learner.named_parameters():
        tensors |= add_prefix(f"optimizer.{name}", learner.optimizer.state.get(parameter, {}))
    device = next(learner.parameters()).device
    if device.type != "cpu":
        tensors[f"random.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return header, tensors


def restore(learner: Learner, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for name, parameter in learner.named_parameters():
        if state := strip_prefix(f"optimizer.{name}", tensors):
            moved = {key: value.to(parameter.device, copy=True) for key, value in state.items()}
            learner.optimizer.state[parameter] = moved
    learner.load_replay_state(header, strip_prefix("replay", tensors))
    torch.set_rng_state(tensors["random.cpu"].clone())
    device = next(learner.parameters()).device
    if device.type != "cpu" and (key := f"random.{device.type}") in tensors:
        torch.get_device_module(device).set_rng_state(tensors[key].clone(), device)
