"""A checkpoint, and a learner's state as the named tensors and plain values that it holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from graphrl.agents.as_json import load_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
from graphrl.policy.distributions import SquashedNormal
from graphrl.policy.gnn.encoder import current_defaults
from graphrl.storage.files import write_file

Tensors = dict[str, Tensor]


class NetworkForm(NamedTuple):
    """What stored weights decide about their networks, beside the run's settings.

    Attributes:
        normal: the name of the distribution of continuous values.
        encoder_defaults: for the arguments that a user's code leaves out of a ``GraphEncoder``.
    """

    normal: str
    encoder_defaults: dict[str, Any]

    @classmethod
    def today(cls, env_schema: EnvSchema) -> NetworkForm:
        return cls(SquashedNormal.name, current_defaults(env_schema.has_private_nodes))


@dataclass(frozen=True)
class Checkpoint:
    """A header and tensors, as "Stored files" in ``docs/architecture.md`` describes them."""

    header: dict[str, Any]
    tensors: Tensors

    @property
    def config(self) -> dict[str, Any]:
        return self.header["config"]

    @property
    def form(self) -> NetworkForm:
        return NetworkForm(self.header["normal"], self.header["encoder_defaults"])

    @property
    def env_schema(self) -> EnvSchema:
        return load_env_schema(self.header["schema"])

    def weights(self, prefix: str, module: nn.Module) -> Tensors:
        """The ``state_dict`` under ``prefix``, with the names that ``module`` has for it."""
        return strip_prefix(prefix, self.tensors)

    def learner_state(self, learner: Learner) -> Tensors:
        """The tensors of its weights, its optimisers, its random state and its extra state."""
        return self.tensors

    def only(self, prefix: str) -> Checkpoint:
        """A copy with just the tensors under ``prefix``, which keeps no file mapped."""
        names = [name for name in self.tensors if name.startswith(f"{prefix}.")]
        return replace(self, tensors={name: self.tensors[name].clone() for name in names})

    def write(self, path: Path, tensors: Tensors, **header: object) -> None:
        """Write it with these tensors and header entries beside its own."""
        write_file(path, "checkpoint", self.header | header, self.tensors | tensors)


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Undo :func:`add_prefix`."""
    start = f"{prefix}."
    return {n.removeprefix(start): value for n, value in tensors.items() if n.startswith(start)}


def weights_of(learner: Learner) -> Tensors:
    """All networks, their targets and their normalisers. Nothing in them comes from one graph."""
    return dict(learner.named_parameters()) | dict(learner.named_buffers())


def first_difference(
    there: Mapping[str, object], here: Mapping[str, object], label: str
) -> str | None:
    """Say which entry differs first. Its name fills the ``{}`` in ``label``."""
    for name in sorted(there.keys() | here.keys()):
        old, new = there.get(name, "missing"), here.get(name, "missing")
        if old != new:
            return f"{label.format(name)} is {old} there, and {new} here"
    return None


def weight_difference(stored: Mapping[str, Tensor], built: Mapping[str, Tensor]) -> str | None:
    there, here = ({name: list(side[name].shape) for name in side} for side in (stored, built))
    return first_difference(there, here, "the weight {!r}")


def has_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    state = module.state_dict()
    return all(
        name in state and state[name].equal(value.to(state[name]))
        for name, value in weights.items()
    )


def require_same_weights(built: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    if difference := weight_difference(stored, built):
        raise InputError(
            f"The stored weights do not fit: {difference}. The env's fields and actions, the "
            "algorithm and the encoder must agree."
        )


@torch.no_grad()
def load_weights(learner: Learner, weights: Mapping[str, Tensor]) -> None:
    built = weights_of(learner)
    require_same_weights(built, weights)
    for name, value in built.items():
        value.copy_(weights[name])


def optimized(learner: Learner) -> Iterator[tuple[str, Optimizer, Tensor]]:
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
    tensors = add_prefix("extra", extra) | {"random.cpu": torch.get_rng_state()}
    for prefix, optimizer, weight in optimized(learner):
        state = optimizer.state.get(weight, {})
        if not all(isinstance(value, Tensor) for value in state.values()):
            raise TypeError(f"{type(optimizer).__name__} has state other than tensors to save.")
        tensors |= add_prefix(prefix, state)
    device = next(learner.parameters()).device
    if device.type != "cpu":
        tensors[f"random.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return values, tensors


def restore(learner: Learner, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for prefix, optimizer, weight in optimized(learner):
        if state := strip_prefix(prefix, tensors):
            moved = {key: value.to(weight.device, copy=True) for key, value in state.items()}
            optimizer.state[weight] = moved
    learner.load_extra_state(values, strip_prefix("extra", tensors))
    torch.set_rng_state(tensors["random.cpu"].clone())
    device = next(learner.parameters()).device
    if device.type != "cpu" and (key := f"random.{device.type}") in tensors:
        torch.get_device_module(device).set_rng_state(tensors[key].clone(), device)
