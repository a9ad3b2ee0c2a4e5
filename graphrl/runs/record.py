"""What a run writes down: the names of its parts, and its metrics."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchrl.record.loggers import CSVLogger

from graphrl.algorithms.base import Algorithm
from graphrl.errors import InputError
from graphrl.factories import parameters_of
from graphrl.modules.gnn.encoder import GraphEncoder
from graphrl.runs.agreement import Fingerprints, encoder_fingerprints, fingerprints_of
from graphrl.runs.dashboards import open_tensorboard, open_wandb
from graphrl.runs.folder import Metrics
from graphrl.runs.loading import CUSTOM, EncoderChoice, as_setting, dump_algorithm
from graphrl.settings import checked, require_known


def describe(
    env: Callable[..., Any],
    validation: Callable[..., Any] | None,
    algorithm: Algorithm,
    encoder: EncoderChoice,
) -> dict[str, Any]:
    """These arguments of ``train`` as the sections of a config."""
    name, arguments = _describe_env(env)
    other_name, others = _describe_env(validation or env)
    same_class = validation in (None, env) or (name is not None and other_name == name)
    changed = {key: value for key, value in others.items() if value != arguments.get(key)}
    settings = None if callable(encoder) else _with_defaults(GraphEncoder, encoder or {})
    return {
        "env": name,
        "env_args": arguments,
        "validation_args": changed if same_class else CUSTOM,
        "algorithm": dump_algorithm(algorithm),
        "encoder": CUSTOM if settings is None else settings,
    }


def default_settings(env: Callable[..., Any], algorithm: Algorithm) -> dict[str, Any]:
    """What :func:`describe` would write for the arguments that were left out."""
    fields = {field.name: field.default for field in dataclasses.fields(algorithm)}
    described = dump_algorithm(algorithm)
    for name, default in fields.items():
        if default is not dataclasses.MISSING:
            described[name] = as_setting(default)
    return {
        "env_args": _with_defaults(env, {}),
        "algorithm": described,
        "encoder": _with_defaults(GraphEncoder, {}),
    }


def fingerprint_code(
    config: Mapping[str, Any],
    env: Callable[..., Any],
    validation: Callable[..., Any] | None,
    encoder: EncoderChoice,
) -> Fingerprints:
    """Digests of the arguments that ``config`` could not describe."""
    prints: Fingerprints = {}
    if config["env"] is None:
        prints |= fingerprints_of("env", env)
    if config["validation_args"] == CUSTOM and validation is not None:
        prints |= fingerprints_of("validation", validation)
    if config["encoder"] == CUSTOM and encoder is not None:
        prints |= encoder_fingerprints(encoder)
    return prints


def _describe_env(make_env: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    """``"module:Class"`` and its arguments, if these are enough to make the env again."""
    given: Mapping[str, Any] = {}
    if isinstance(make_env, functools.partial):
        names = list(parameters_of(make_env).values())[: len(make_env.args)]
        if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in names):
            given = {p.name: value for p, value in zip(names, make_env.args, strict=False)}
            given, make_env = {**given, **make_env.keywords}, make_env.func
    name = getattr(make_env, "__qualname__", "")
    packages = getattr(make_env, "__module__", "").split(".")
    for depth in range(1, len(packages) + 1):  # the shortest path is the public one
        module = ".".join(packages[:depth])
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is make_env:
            arguments = _with_defaults(make_env, given)
            return (None, {}) if arguments is None else (f"{module}:{name}", arguments)
    return None, {}


def _with_defaults(target: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Arguments as plain values, or None if one is not. Defaults too, as they may change."""
    defaults = {
        name: parameter.default
        for name, parameter in parameters_of(target).items()
        if isinstance(parameter.default, int | float | str | tuple) and name != "num_envs"
    }
    try:
        plain: dict[str, Any] = json.loads(json.dumps(arguments := defaults | dict(given)))
        # A tuple or an int key may not come back as it was, and the env would silently differ.
        return plain if plain == arguments or checked(target, plain, "") == arguments else None
    except (TypeError, ValueError):
        return None


def check_logger(name: str, out: Path | None) -> None:
    require_known(name, ("csv", "tensorboard", "wandb"), "logger")
    if name != "csv" and out is None:
        raise InputError(f"logger={name!r} needs a run folder: pass out=.")
    if name != "csv" and importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"logger={name!r} needs a package: pip install {name}")


class Log:
    """Metrics in memory and, for a run folder, in TorchRL's CSV logger and one other.

    ``earlier`` are the rows up to the checkpoint that a resumed run goes on from.
    """

    def __init__(
        self, name: str, out: Path | None, config: dict[str, Any], earlier: Metrics
    ) -> None:
        self.metrics = earlier
        self._csv = None if out is None else CSVLogger("metrics", str(out))
        self._wandb = self._tensorboard = None
        if out is not None and name == "wandb":
            self._wandb = open_wandb(out, config)
        if out is not None and name == "tensorboard":
            frames = max((rows[-1][0] for rows in earlier.values()), default=0)
            self._tensorboard = open_tensorboard(out, frames)

    def write(self, frames: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.metrics.setdefault(name, []).append((frames, value))
        for logger in (self._csv, self._wandb):
            if logger is not None:
                logger.log_metrics(dict(values), step=frames)
        if self._tensorboard is not None:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, frames)
            self._tensorboard.flush()  # else a killed run lacks rows that its checkpoint has

    def close(self) -> None:
        if self._csv is not None:
            for file in self._csv.experiment.files.values():
                file.close()
        if self._wandb is not None:
            self._wandb.experiment.finish()
        if self._tensorboard is not None:
            self._tensorboard.close()
