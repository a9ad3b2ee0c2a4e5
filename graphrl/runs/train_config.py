"""All that decides a training, as one typed value."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import torch
from torchrl.envs import EnvBase

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.networks import EncoderChoice, NetworkOptions
from graphrl.errors import InputError
from graphrl.policy.heads import HeadFactory
from graphrl.policy.pooling import ReadoutFactory
from graphrl.settings import require_known, require_seconds

Logger = Literal["csv", "tensorboard", "wandb"]
Backend = Literal["process", "ray"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The plain arguments of ``train``, which explains them. Each is also a key of a config."""

    frames: int | None = None
    seed: int = 0
    num_envs: int = 16
    validations: int = 10
    validation_episodes: int = 16
    validation_steps: int | None = None
    device: torch.device | str = "cpu"
    logger: Logger = "csv"
    workers: int = 0
    backend: Backend = "process"
    address: str | None = None
    seconds: float | None = None
    best: str = "return"
    normalize: bool | None = None
    progress: bool = True
    learners: int = 1
    checks: bool = True

    def __post_init__(self) -> None:
        if self.frames is None and self.seconds is None:
            raise InputError("Training needs frames (how many env steps) or seconds (how long).")
        if self.seconds is not None:
            require_seconds(self.seconds)
        if not isinstance(self.best, str):
            raise TypeError(f"best must be the name of a metric, got {self.best!r}.")
        if not isinstance(self.normalize, bool | None):
            raise TypeError(f"normalize must be True, False or None, got {self.normalize!r}.")
        if not isinstance(self.checks, bool):
            raise TypeError(f"checks must be True or False, got {self.checks!r}.")
        for name in ("frames", "validation_episodes", "validation_steps"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise InputError(f"{name} must be positive, got {getattr(self, name)}.")
        for name in ("validations", "seed"):
            if getattr(self, name) < 0:
                raise InputError(f"{name} must not be negative, got {getattr(self, name)}.")
        self._check_processes()
        require_known(self.logger, get_args(Logger), "logger")
        if self.logger != "csv" and importlib.util.find_spec(self.logger) is None:
            raise ModuleNotFoundError(
                f"logger={self.logger!r} needs a package: pip install {self.logger}"
            )
        object.__setattr__(self, "device", _available(self.device))

    def _check_processes(self) -> None:
        require_known(self.backend, get_args(Backend), "backend")
        if not 0 <= self.workers <= self.num_envs:
            raise InputError(f"workers must be from 0 to num_envs, got {self.workers}.")
        if not (isinstance(self.learners, int) and 1 <= self.learners <= self.num_envs):
            raise InputError(
                f"learners must be from 1 to num_envs ({self.num_envs}), got {self.learners!r}."
            )
        if self.learners * self.workers > self.num_envs:
            raise InputError("Each learner has its own workers, and each of those needs an env.")
        if self.learners > 1 and self.backend == "ray":
            raise InputError(
                "learners does not go with backend='ray'. Across machines, use torchrun."
            )
        if self.address is not None and self.backend != "ray":
            raise InputError("address needs backend='ray'.")


SETTINGS = tuple(field.name for field in fields(Settings))
INSTANCE_KEYS = ("instances", "validation_instances")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The settings, and the arguments of ``train`` that may be code or data.

    ``training/inputs.py`` replaces the last three with what it has read from them.
    """

    env: Callable[..., EnvBase]
    algorithm: Algorithm
    validation: Callable[..., EnvBase] | None = None
    encoder: EncoderChoice = None
    heads: Mapping[str, HeadFactory] | None = None
    readout: ReadoutFactory | None = None
    fixed: Mapping[str, Any] | None = None
    instances: Any = None
    validation_instances: Any = None
    init: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise TypeError(f"algorithm must be an instance such as PPO(), got {self.algorithm!r}.")
        super().__post_init__()
        if self.learners > 1 and not self.algorithm.data_parallel:
            raise InputError(
                f"{type(self.algorithm).__name__} cannot share its updates among learners, as it "
                "is not data_parallel like PPO. To collect in several processes, use workers."
            )

    @property
    def network_options(self) -> NetworkOptions:
        return NetworkOptions(self.encoder, self.heads, self.readout)


def _available(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={str(device)!r} cannot be used: {error}") from None
