"""What the training loop needs from an algorithm."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from graphrl.actions.env_schema import EnvSchema
from graphrl.modules.reuse import Together
from graphrl.settings import checked, require_range
from graphrl.specs.groups import AgentGroup

MakeEncoder = Callable[[], nn.Module]


class Learner(nn.Module, abc.ABC):
    """An algorithm's networks and optimiser.

    Attributes:
        policy: what a run saves and evaluates.
        explorer: what collects.
        metric_names: all the names that ``update`` may report.
    """

    policy: TensorDictModuleBase
    explorer: TensorDictModuleBase
    optimizer: torch.optim.Optimizer
    metric_names: set[str]

    @abc.abstractmethod
    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Learn from a ``[envs, time]`` batch, collected at ``progress`` from 0 to 1."""

    def replay_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The stored steps, if the algorithm keeps any."""
        return {}, {}

    def load_replay_state(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(abc.ABC):
    """The hyperparameters of an algorithm."""

    name: ClassVar[str]

    frames_per_batch: int
    lr: float = 1e-3
    anneal_lr: bool = True
    gamma: float = 0.99
    max_grad_norm: float = 1.0
    shared_groups: bool = True

    def __post_init__(self) -> None:
        for key, value in checked(type(self), vars(self), type(self).__name__).items():
            object.__setattr__(self, key, value)
        require_range(self, 1, math.inf, "frames_per_batch")
        require_range(self, 0, math.inf, "lr", "max_grad_norm")
        require_range(self, 0, 1, "gamma")

    @abc.abstractmethod
    def _networks(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[Any]:
        """The acting network of each group."""

    @abc.abstractmethod
    def _learner(
        self, env_schema: EnvSchema, make_encoder: MakeEncoder, device: torch.device
    ) -> Learner:
        pass

    def _policy(self, networks: Sequence[Any]) -> TensorDictModuleBase:
        return networks[0] if len(networks) == 1 else Together(*networks)

    def _per_group(
        self, kind: Any, env_schema: EnvSchema, make_encoder: MakeEncoder, **options: Any
    ) -> list[Any]:
        """A network of this ``kind`` for each group."""
        pairs = zip(env_schema.groups, self._encoders(env_schema, make_encoder), strict=True)
        return [kind(env_schema, group=group.name, encoder=own, **options) for group, own in pairs]

    def _anneal(self, optimizer: torch.optim.Optimizer, progress: float) -> None:
        optimizer.param_groups[0]["lr"] = self.lr * (1 - progress * self.anneal_lr)

    def _encoders(self, env_schema: EnvSchema, make_encoder: MakeEncoder) -> list[nn.Module]:
        if self.shared_groups:
            return [make_encoder()] * len(env_schema.groups)
        return [make_encoder() for _ in env_schema.groups]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> Tensor:
    """One clipped gradient step. Returns the norm of the gradient."""
    optimizer.zero_grad()  # to None, so that Adam leaves the networks of absent groups alone
    loss.backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm or math.inf, foreach=True)
    if not (loss + norm).isfinite():
        raise FloatingPointError(
            f"The loss is {loss.item():g} and its gradient norm is {norm.item():g}, so training "
            "stopped before the weights changed. Scale the features and rewards, or lower lr."
        )
    optimizer.step()
    return norm


def metric_names(env_schema: EnvSchema, *per_group: str) -> set[str]:
    """The names under which :class:`Averages` reports ``per_group``, and the gradient's norm."""
    return {
        "grad_norm",
        *(_prefix(group) + name for group in env_schema.groups for name in per_group),
    }


def _prefix(group: AgentGroup | None) -> str:
    return "" if group is None or group.name is None else f"{group.name}/"


class Averages:
    """The mean of each statistic over the updates on one batch."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = {}

    def add(self, group: AgentGroup | None, **values: Tensor) -> None:
        for name, value in values.items():
            self._values.setdefault(_prefix(group) + name, []).append(value.detach().mean())

    def result(self) -> dict[str, float]:
        return {name: float(torch.stack(values).mean()) for name, values in self._values.items()}
