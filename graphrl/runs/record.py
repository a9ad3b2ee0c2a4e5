"""What a run writes down about its env, algorithm and networks."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.imitation import Imitation
from graphrl.algorithms.networks import NetworkOptions
from graphrl.errors import InputError
from graphrl.factories import parameters_of
from graphrl.inference.fixed import FixedActor
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.runs.agreement import Fingerprints, fingerprints_of
from graphrl.runs.algorithm_section import dump_algorithm
from graphrl.runs.fixed_groups import dump_fixed, fixed_fingerprints, name_in_config
from graphrl.runs.names import CUSTOM, as_setting, import_path
from graphrl.runs.state import Tensors
from graphrl.runs.train_config import INSTANCE_KEYS, SETTINGS, TrainConfig
from graphrl.settings import checked
from graphrl.storage.files import write_file


@dataclasses.dataclass(frozen=True)
class Record:
    """What each checkpoint of a run says about it.

    Attributes:
        fingerprints: digests of the code and data that ``config`` cannot name. Version 1 has None.
        fixed: the description of each fixed group's policy, and their weights.
    """

    config: dict[str, Any]
    env_schema: dict[str, Any]
    fingerprints: Fingerprints | None
    fixed: tuple[dict[str, Any], Tensors] = ({}, {})

    @classmethod
    def of(cls, given: TrainConfig, env_schema: EnvSchema, fixed: Sequence[FixedActor]) -> Record:
        env, validation = given.env, given.validation or given.env
        (name, arguments), (other_name, others) = describe_env(env), describe_env(validation)
        same_class = validation == env or (name is not None and other_name == name)
        changed = {key: value for key, value in others.items() if value != arguments.get(key)}
        if given.instances is not None and given.validation is not None and not changed:
            # Unlike no validation env, one that equals the env makes up its own episodes.
            changed, same_class = others, same_class and bool(others)
        networks, fingerprints = describe_networks(given.network_options)
        config = {
            "env": name,
            "env_args": arguments,
            "validation_args": changed if same_class else CUSTOM,
            "algorithm": dump_algorithm(given.algorithm),
            **networks,
            # Not the address: a cluster can run code here, so only the user names one.
            **{key: getattr(given, key) for key in SETTINGS if key != "address"},
            "device": str(given.device),
            "init": None if given.init is None else given.init.name,
            "fixed": {n: name_in_config(own) for n, own in (given.fixed or {}).items()} or None,
        }
        fingerprints |= fixed_fingerprints(fixed)
        for key in INSTANCE_KEYS:
            config[key] = None
            if (source := getattr(given, key)) is not None:
                config[key] = _describe_instances(source.given)
                fingerprints |= fingerprints_of(key, source.identity())
        fingerprints |= _algorithm_fingerprints(given.algorithm)
        if name is None:
            fingerprints |= fingerprints_of("env", env)
        if not same_class:
            fingerprints |= fingerprints_of("validation", validation)
        return cls(config, dump_env_schema(env_schema), fingerprints, dump_fixed(fixed, env_schema))

    def write(self, path: Path, tensors: Mapping[str, Tensor], more: Mapping[str, Any]) -> None:
        """Write a checkpoint, with ``more`` in its header."""
        own = {"config": self.config, "layout": self.env_schema, "fingerprints": self.fingerprints}
        fixed, weights = self.fixed
        write_file(path, "checkpoint", {**own, "fixed": fixed, **more}, {**tensors, **weights})


def _algorithm_fingerprints(algorithm: Algorithm) -> Fingerprints:
    """Digests of the settings that a config cannot hold, and of a file to imitate."""
    prints: Fingerprints = {}
    for key, value in vars(algorithm).items():
        if not isinstance(value, str) and as_setting(value) == CUSTOM:
            prints |= fingerprints_of(f"algorithm.{key}", value)
    if isinstance(algorithm, Imitation) and algorithm.rollout is not None:
        with Path(algorithm.rollout).expanduser().open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        prints |= fingerprints_of("algorithm.rollout", digest)
    return prints


def _describe_instances(given: object) -> str | list[str]:
    """Paths, or the name of a function, if these are enough to get the instances again."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, list | tuple) and all(isinstance(own, str | os.PathLike) for own in given):
        return [os.fspath(own) for own in given]
    return import_path(given) or CUSTOM


def default_settings(given: TrainConfig) -> dict[str, Any]:
    """What a record's config would hold for the arguments that were left out."""
    algorithm = dump_algorithm(given.algorithm)
    for field in dataclasses.fields(given.algorithm):
        if field.default is not dataclasses.MISSING:
            algorithm[field.name] = as_setting(field.default)
    networks, _ = describe_networks(NetworkOptions())
    env = given.env.func if isinstance(given.env, functools.partial) else given.env
    return {"env_args": _with_defaults(env, {}), "algorithm": algorithm, **networks}


def describe_networks(options: NetworkOptions) -> tuple[dict[str, Any], Fingerprints]:
    """Their keys in a config, and the fingerprints of those that are "custom" there."""
    encoder = options.encoder
    settings = None if callable(encoder) else _with_defaults(GraphEncoder, encoder or {})
    if settings is not None:
        options = dataclasses.replace(options, encoder=None)
    custom = {name: CUSTOM for name, code in vars(options).items() if code not in (None, {})}
    return {"encoder": settings} | custom, network_fingerprints(options)


def network_fingerprints(options: NetworkOptions) -> Fingerprints:
    """Digests of the options that are given."""
    prints: Fingerprints = {}
    if callable(options.encoder):
        prints |= fingerprints_of("encoder", options.encoder)
    elif options.encoder is not None:
        prints |= fingerprints_of("encoder", functools.partial(GraphEncoder, **options.encoder))
    for name, head in (options.heads or {}).items():
        prints |= fingerprints_of(f"heads.{name}", head)
    if options.readout is not None:
        prints |= fingerprints_of("readout", options.readout)
    return prints


def stored_network_options(
    config: Mapping[str, Any], given: NetworkOptions, path: Path | str, function: str = "load_run"
) -> NetworkOptions:
    """The options of a stored run. The caller has to give those that were code."""
    for name, value in vars(given).items():
        if value is None and config.get(name) == CUSTOM:
            raise InputError(f"{path} used a custom {name}. Pass the same {name}= to {function}.")
        if value not in (None, {}) and name not in config:
            raise InputError(f"{path} was trained without {name}=, so leave that out.")
    if given.encoder is None:
        return dataclasses.replace(given, encoder=config["encoder"])
    return given


def describe_env(make_env: Callable[..., EnvBase]) -> tuple[str | None, dict[str, Any]]:
    """``"module:Class"`` and its arguments, if these are enough to make the env again."""
    given: Mapping[str, Any] = {}
    if isinstance(make_env, functools.partial):
        names = list(parameters_of(make_env).values())[: len(make_env.args)]
        if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in names):
            given = {p.name: value for p, value in zip(names, make_env.args, strict=False)}
            given, make_env = {**given, **make_env.keywords}, make_env.func
    name = import_path(make_env)
    arguments = None if name is None else _with_defaults(make_env, given)
    return (None, {}) if arguments is None else (name, arguments)


def _with_defaults(target: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Arguments as plain values, or None if one is not. Defaults too, as they may change."""
    defaults = {
        name: parameter.default
        for name, parameter in parameters_of(target).items()
        if isinstance(parameter.default, int | float | str | tuple) and name != "num_envs"
    }
    arguments = defaults | dict(given)
    try:
        plain: dict[str, Any] = json.loads(json.dumps(arguments))
        # A tuple or an int key may not come back as it was, and the env would silently differ.
        return plain if plain == arguments or checked(target, plain, "") == arguments else None
    except (TypeError, ValueError):
        return None
