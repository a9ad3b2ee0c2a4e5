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

from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.imitation import Imitation
from graphrl.envs.random_policy import RandomPolicy
from graphrl.errors import InputError
from graphrl.inference.fixed import RANDOM, FixedActor
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.networks import NetworkOptions
from graphrl.runs.algorithm_section import dump_algorithm, makes_built_in_actors, settings_of
from graphrl.runs.checkpoint import Tensors
from graphrl.runs.fingerprints import Fingerprints, fingerprints_of
from graphrl.runs.names import CUSTOM, as_setting, import_path
from graphrl.runs.policies import Entry, describe_actors, dump_fixed, is_rebuilt, normal_of
from graphrl.runs.train_config import INSTANCE_KEYS, SETTINGS, TrainConfig
from graphrl.settings import checked, parameters_of
from graphrl.storage.files import write_file

CODE_OPTIONS = ("encoder", "heads", "readout")


@dataclasses.dataclass(frozen=True)
class Record:
    """What each checkpoint of a run says about it.

    Attributes:
        fingerprints: digests of the code and data that ``config`` cannot name.
        actors: the entry of each group that learns, as ``policies.py`` explains.
        normal: the name of the distribution of continuous actions.
        fixed: what plays each fixed group.
    """

    config: dict[str, Any]
    env_schema: EnvSchema
    fingerprints: Fingerprints
    actors: list[Entry]
    normal: str
    fixed: dict[str, Entry | str | None] = dataclasses.field(default_factory=dict)
    fixed_weights: Tensors = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        settings: TrainConfig,
        env_schema: EnvSchema,
        policy: nn.Module,
        actors: Mapping[str | None, nn.Module],
        fixed: Sequence[FixedActor],
    ) -> Record:
        config, fingerprints = _describe_training(settings)
        players, fixed_weights = dump_fixed(fixed)
        for actor in fixed:
            if players[str(actor.group.name)] is None:
                fingerprints |= fingerprints_of(
                    f"fixed.{actor.group.name}", _identity(actor.policy)
                )

        entries, options = describe_actors(policy, actors), settings.network_options
        if config["encoder"] != CUSTOM:
            options = dataclasses.replace(options, encoder=None)
        is_ours = makes_built_in_actors(settings.algorithm)
        if not (is_ours or is_rebuilt(list(actors.values()), entries, options)):
            entries = [entry | {"config": None} for entry in entries]
        normal = normal_of(policy)
        return cls(config, env_schema, fingerprints, entries, normal, players, fixed_weights)

    def write(self, path: Path, tensors: Mapping[str, Tensor], more: Mapping[str, object]) -> None:
        """Write a checkpoint, with ``more`` in its header."""
        header = {
            "config": self.config,
            "schema": dump_env_schema(self.env_schema),
            "fingerprints": self.fingerprints,
            "actors": self.actors,
            "normal": self.normal,
            "fixed": self.fixed,
        }
        write_file(path, "checkpoint", {**header, **more}, {**tensors, **self.fixed_weights})


def _describe_training(settings: TrainConfig) -> tuple[dict[str, Any], Fingerprints]:
    """The config of a run, and the fingerprints of what it calls "custom"."""
    name, arguments = describe_env(settings.env)
    validation_args = _describe_validation(settings)
    networks, fingerprints = describe_networks(settings.network_options)
    fixed = {group: _describe_player(player) for group, player in (settings.fixed or {}).items()}
    config = {
        "env": name,
        "env_args": arguments,
        "validation_args": validation_args,
        "algorithm": dump_algorithm(settings.algorithm),
        **networks,
        # Not the address: a cluster can run code here, so only the user names one.
        **{key: getattr(settings, key) for key in SETTINGS if key != "address"},
        "device": str(settings.device),
        "init": None if settings.init is None else settings.init.name,
        "fixed": fixed or None,
    }
    for key in INSTANCE_KEYS:
        config[key] = None
        if (source := getattr(settings, key)) is not None:
            config[key] = _describe_instances(source.argument)
            fingerprints |= fingerprints_of(key, source.identity())
    fingerprints |= _algorithm_fingerprints(settings.algorithm)
    if name is None:
        fingerprints |= fingerprints_of("env", settings.env)
    if validation_args == CUSTOM:
        fingerprints |= fingerprints_of("validation", settings.validation)
    return config, fingerprints


def _describe_validation(settings: TrainConfig) -> dict[str, Any] | str:
    """The arguments that turn the env into the validation env, or "custom" if none do."""
    if settings.validation is None:
        return {}
    name, arguments = describe_env(settings.env)
    other_name, others = describe_env(settings.validation)
    if settings.validation != settings.env and (name is None or other_name != name):
        return CUSTOM
    changed = {key: value for key, value in others.items() if value != arguments.get(key)}
    if changed or settings.instances is None:
        return changed
    return others or CUSTOM  # {} would mean no validation env, and so validation on the instances


def _describe_player(player: object) -> str:
    """``"random"``, a folder or ``module:function``, if one of these gives a fixed policy again."""
    if isinstance(player, RandomPolicy):
        return RANDOM
    if not callable(player):
        player = getattr(player, "path", player)  # that of a run
    if isinstance(player, str | os.PathLike):
        return os.fspath(player)
    return import_path(player) or CUSTOM


def _identity(player: object) -> object:
    """What the digest of a fixed policy covers."""
    if isinstance(player, nn.Module):
        return [type(player), list(player.state_dict().values())]
    return player


def _algorithm_fingerprints(algorithm: Algorithm) -> Fingerprints:
    """Digests of the settings that a config cannot hold, and of a file to imitate."""
    prints: Fingerprints = {}
    for key, value in settings_of(algorithm).items():
        if not isinstance(value, str) and as_setting(value) == CUSTOM:
            prints |= fingerprints_of(f"algorithm.{key}", value)
    if isinstance(algorithm, Imitation) and algorithm.rollout is not None:
        with Path(algorithm.rollout).expanduser().open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        prints |= fingerprints_of("algorithm.rollout", digest)
    return prints


def _describe_instances(source: object) -> str | list[str]:
    """Paths, or the name of a function, if these are enough to get the instances again."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, list | tuple) and all(isinstance(p, str | os.PathLike) for p in source):
        return [os.fspath(path) for path in source]
    return import_path(source) or CUSTOM


def describe_networks(options: NetworkOptions) -> tuple[dict[str, Any], Fingerprints]:
    """Their keys in a config, and the fingerprints of those that are "custom" there."""
    encoder = options.encoder
    settings = None if callable(encoder) else with_defaults(GraphEncoder, encoder or {})
    if settings is not None:
        options = dataclasses.replace(options, encoder=None)
    custom = {name: CUSTOM for name in CODE_OPTIONS if getattr(options, name) not in (None, {})}
    return {"encoder": settings} | custom, network_fingerprints(options)


def network_fingerprints(options: NetworkOptions) -> Fingerprints:
    """Digests of the options that are not None."""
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


def require_same_code(
    config: Mapping[str, Any], options: NetworkOptions, source: object, function: str
) -> None:
    """A run holds no code, so the caller of ``function`` has to pass it again."""
    for name in CODE_OPTIONS:
        value = getattr(options, name)
        if value is None and config.get(name) == CUSTOM:
            raise InputError(f"{source} used a custom {name}. Pass the same {name}= to {function}.")
        if value not in (None, {}) and name not in config:
            raise InputError(f"{source} was trained without {name}=, so leave that out.")


def describe_env(make_env: Callable[..., EnvBase]) -> tuple[str | None, dict[str, Any]]:
    """``"module:Class"`` and its arguments, if these are enough to make the env again."""
    kind, passed = split_partial(make_env)
    name = import_path(kind)
    arguments = None if name is None else with_defaults(kind, passed)
    return (None, {}) if arguments is None else (name, arguments)


def split_partial(
    make_env: Callable[..., EnvBase],
) -> tuple[Callable[..., EnvBase], dict[str, Any]]:
    """The class or function in a ``partial``, and the arguments that it gets, by name."""
    if isinstance(make_env, functools.partial):
        first = list(parameters_of(make_env).values())[: len(make_env.args)]
        if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in first):
            by_position = dict(zip([p.name for p in first], make_env.args, strict=False))
            return make_env.func, by_position | make_env.keywords
    return make_env, {}


def with_defaults(
    target: Callable[..., object], passed: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Arguments as plain values, or None if one is not. Defaults too, as they may change."""
    defaults = {
        name: parameter.default
        for name, parameter in parameters_of(target).items()
        if isinstance(parameter.default, int | float | str | tuple) and name != "num_envs"
    }
    arguments = defaults | dict(passed)
    try:
        plain: dict[str, Any] = json.loads(json.dumps(arguments))
        # A tuple or an int key may not come back as it was, and the env would silently differ.
        return plain if plain == arguments or checked(target, plain, "") == arguments else None
    except (TypeError, ValueError):
        return None
