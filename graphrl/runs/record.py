"""What a run writes down about its env, algorithm and networks.

Code and data that its config cannot name get a digest, called a fingerprint.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.imitation import Imitation
from graphrl.envs.base import RandomPolicy
from graphrl.envs.digest import digest
from graphrl.errors import InputError
from graphrl.inference.fixed import RANDOM, FixedActor
from graphrl.policy.gnn.encoder import GraphEncoder, current_defaults, encoder_defaults
from graphrl.policy.networks import NetworkOptions
from graphrl.runs.checkpoint import Checkpoint, strip_prefix
from graphrl.runs.names import (
    CUSTOM,
    as_setting,
    built_in_base,
    describe_env,
    dump_algorithm,
    import_path,
    settings_of,
    with_defaults,
)
from graphrl.runs.policies import describe_policy, dump_fixed, is_rebuilt
from graphrl.runs.train_config import INSTANCE_KEYS, SETTINGS, TrainConfig
from graphrl.settings import parameters_of
from graphrl.storage.rollouts import Rollout
from graphrl.storage.step_table import StepTable, dump_table

CODE_OPTIONS = ("encoder", "heads", "readout")
Fingerprints = dict[str, str | None]


def record_of(
    settings: TrainConfig,
    env_schema: EnvSchema,
    policy: nn.Module,
    actors: Mapping[str | None, nn.Module],
    fixed: Sequence[FixedActor],
) -> Checkpoint:
    """What all checkpoints of a run have in common. Its tensors are those of the fixed groups."""
    config, fingerprints = _describe_training(settings)
    players, fixed_weights = dump_fixed(fixed)
    for actor in fixed:
        if players[actor.name] is None:
            code: object = actor.policy
            if isinstance(code, nn.Module):
                code = [type(code), list(code.state_dict().values())]
            fingerprints |= _fingerprints(f"fixed.{actor.name}", code)

    header, options = describe_policy(policy, actors, env_schema), settings.network_options
    if config["encoder"] != CUSTOM:
        options = replace(options, encoder=None)
    is_ours = built_in_base(type(settings.algorithm))
    if not (is_ours or is_rebuilt(list(actors.values()), header["actors"], options)):
        header["actors"] = [entry | {"config": None} for entry in header["actors"]]
    header |= {"config": config, "fingerprints": fingerprints, "fixed": players}
    return Checkpoint(header, fixed_weights)


def _describe_training(settings: TrainConfig) -> tuple[dict[str, object], Fingerprints]:
    """The config of a run, and the fingerprints of what it calls "custom"."""
    name, arguments = describe_env(settings.env)
    validation_args = _describe_validation(settings)
    networks, fingerprints = describe_networks(settings.network_options)
    fixed = {group: _describe_policy(player) for group, player in (settings.fixed or {}).items()}
    config: dict[str, object] = {
        "env": name,
        "env_args": arguments,
        "validation_args": validation_args,
        "algorithm": dump_algorithm(settings.algorithm),
        **networks,
        # Not the address: a cluster can run code here, so only the user names one.
        **{key: getattr(settings, key) for key in SETTINGS if key != "address"},
        "device": str(settings.device),
        "init": None if settings.init is None else _describe_policy(settings.init),
        "fixed": fixed or None,
    }
    for key in INSTANCE_KEYS:
        config[key] = None
        if (source := getattr(settings, key)) is not None:
            config[key] = _describe_source(source.argument)
            fingerprints |= _fingerprints(key, source.identity())
    fingerprints |= _algorithm_fingerprints(settings.algorithm)
    if name is None:
        fingerprints |= _fingerprints("env", settings.env)
    if validation_args == CUSTOM:
        fingerprints |= _fingerprints("validation", settings.validation)
    return config, fingerprints


def _describe_validation(settings: TrainConfig) -> dict[str, object] | str:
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


def _describe_policy(policy: object) -> str | list[str]:
    """A run and a warm start go by their folder."""
    if isinstance(policy, RandomPolicy):
        return RANDOM
    return _describe_source(policy if callable(policy) else getattr(policy, "path", policy))


def _describe_source(source: object) -> str | list[str]:
    """Paths, or the name of a function, if these are enough to get ``source`` again."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, list | tuple) and all(isinstance(p, str | os.PathLike) for p in source):
        return [os.fspath(path) for path in source]
    return import_path(source) or CUSTOM


def _algorithm_fingerprints(algorithm: Algorithm) -> Fingerprints:
    """Digests of the settings that a config cannot hold, and of the steps to imitate."""
    prints: Fingerprints = {}
    for key, value in settings_of(algorithm).items():
        if not isinstance(value, str) and as_setting(value) == CUSTOM:
            prints |= _fingerprints(f"algorithm.{key}", value)
    if isinstance(algorithm, Imitation) and isinstance(algorithm.rollout, str):
        with Path(algorithm.rollout).expanduser().open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        prints |= _fingerprints("algorithm.rollout", content)
    elif isinstance(algorithm, Imitation) and isinstance(algorithm.rollout, Rollout):
        _, tensors = dump_table(StepTable.of(algorithm.rollout.steps), merge=False)
        prints |= _fingerprints("algorithm.rollout", tensors)
    return prints


def describe_networks(options: NetworkOptions) -> tuple[dict[str, object], Fingerprints]:
    """Their keys in a config, and the fingerprints of those that are "custom" there."""
    settings = None
    if not callable(options.encoder):
        settings = with_defaults(GraphEncoder, {**current_defaults(), **(options.encoder or {})})
    if settings is not None:
        options = replace(options, encoder=None)
    custom = {name: CUSTOM for name in CODE_OPTIONS if getattr(options, name) not in (None, {})}
    return {"encoder": settings, **custom}, _network_fingerprints(options)


def _network_fingerprints(options: NetworkOptions) -> Fingerprints:
    """Digests of the options that are not None."""
    prints: Fingerprints = {}
    if callable(options.encoder):
        prints |= _fingerprints("encoder", options.encoder)
    elif options.encoder is not None:
        prints |= _fingerprints("encoder", functools.partial(GraphEncoder, **options.encoder))
    for name, head in (options.heads or {}).items():
        prints |= _fingerprints(f"heads.{name}", head)
    if options.readout is not None:
        prints |= _fingerprints("readout", options.readout)
    return prints


def require_same_code(
    stored: Checkpoint, options: NetworkOptions, source: object, function: str
) -> None:
    """A run holds no code, so the caller of ``function`` has to pass it again."""
    config, digests = stored.config, stored.header["fingerprints"] or {}
    for name in CODE_OPTIONS:
        value = getattr(options, name)
        if value is None and config.get(name) == CUSTOM:
            raise InputError(f"{source} used a custom {name}. Pass the same {name}= to {function}.")
        if value not in (None, {}) and name not in config:
            raise InputError(f"{source} was trained without {name}=, so leave that out.")
    if strip_prefix("probe", stored.tensors):  # which judges code by what it computes
        return
    with encoder_defaults(stored.form.encoder_defaults):
        prints = _network_fingerprints(options)
    for name, found in prints.items():
        if found and digests.get(name) not in (None, found):
            raise InputError(
                f"{source} was trained with another {name}. Pass the same one to {function}, under "
                "the name that it had."
            )


def has_code(config: Mapping[str, object]) -> bool:
    """Whether a run's networks have parts that only a user's code can build."""
    return any(config.get(name) == CUSTOM for name in CODE_OPTIONS)


def _fingerprints(name: str, source: object) -> Fingerprints:
    """A digest of a class, a function or data, and of each argument that a ``partial`` gives it.

    It is None for a part that cannot be told from another, such as a lambda.
    """
    if not isinstance(source, functools.partial):
        return {name: digest(source)}
    parameters = parameters_of(source)
    labels = [*parameters, *map(str, range(len(source.args)))]
    arguments = dict(zip(labels, source.args, strict=False)) | source.keywords
    prints = _fingerprints(name, source.func)
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    defaults |= current_defaults() if source.func is GraphEncoder else {}
    for key, value in arguments.items():
        found = digest(value)
        if found is None or key not in defaults or found != digest(defaults[key]):
            prints[f"{name}.{key}"] = found
    return prints
