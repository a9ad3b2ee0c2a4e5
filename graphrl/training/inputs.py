"""Before any training starts, open what a config names, and check its envs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from graphrl.agents.fit import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import base_of
from graphrl.envs.instances import InstanceList, InstanceSource, open_instances
from graphrl.envs.seeding import seeded
from graphrl.envs.stacked import StackedEnv
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.runs.names import CUSTOM
from graphrl.runs.train_config import TrainConfig
from graphrl.runs.warm_start import open_init

_CALLER_OF_TRAIN = 5


def with_instances(config: TrainConfig) -> TrainConfig:
    """``config`` with an ``InstanceSource`` for each argument that gives instances."""
    return replace(
        config, instances=training_instances(config), validation_instances=_held_out(config)
    )


def training_instances(config: TrainConfig) -> InstanceSource | None:
    """None for episodes that the env makes up. After :func:`with_instances`, this reads nothing."""
    if config.instances is None:
        return None
    return open_instances(config.instances, config.env, "instances")


def _held_out(config: TrainConfig) -> InstanceSource | None:
    if config.validation_instances is None:
        return None
    env = config.validation or config.env
    return open_instances(config.validation_instances, env, "validation_instances")


def validation_instances(config: TrainConfig) -> InstanceList | None:
    """What every validation plays; None for episodes that the env makes up."""
    source = _held_out(config)
    if isinstance(source, InstanceList):
        return source
    if source is None and config.validation is None:
        source = training_instances(config)
    return None if source is None else source.sample(config.validation_episodes, config.seed + 1)


def with_warm_start(config: TrainConfig) -> TrainConfig:
    """``config`` with a ``WarmStart`` as its ``init``.

    Weights suit only the scaling that they were trained with, so that is the default from then on.
    """
    if config.init is None:
        return config
    if isinstance(config.init, str) and config.init == CUSTOM and not Path(CUSTOM).exists():
        raise InputError("init was a policy in memory, which a config cannot hold. Pass it again.")
    start = replace(open_init(config.init), chose_normalize=config.normalize is None)
    normalize = start.config["normalize"] if start.chose_normalize else config.normalize
    encoder = start.network_options(config.network_options).encoder
    return replace(config, init=start, encoder=encoder, normalize=normalize)


def check_validation_env(
    config: TrainConfig, validation: Callable[..., EnvBase], env_schema: EnvSchema
) -> EpisodeStats:
    """Make all checks on one sample of it. Returns the statistics that its episodes will have."""
    with seeded(0), vectorized(validation, 1) as sample:
        try:
            require_fit(env_schema, EnvSchema.of(sample), "The policy", exact=True)
        except InputError as error:
            raise InputError(
                f"The validation env must have the same fields and actions as the env. {error}"
            ) from None
        lacks_instances = config.instances is not None and config.validation_instances is None
        if lacks_instances and config.validations:
            try:
                sample.reset()
            except Exception as error:
                error.add_note("The validation env got no instance. Pass validation_instances.")
                raise
        return EpisodeStats(sample)


def check_env_fits(vector: EnvBase, env_schema: EnvSchema, device: torch.device) -> None:
    _warn_of_running_statistics(vector)
    _require_dtypes(vector, device)
    _warn_of_unread_observation(vector, env_schema)


def _warn_of_running_statistics(vector: EnvBase) -> None:
    base = base_of(vector)
    env = base.envs[0] if isinstance(base, StackedEnv) else vector
    for module in env.modules():
        if isinstance(module, VecNorm | VecNormV2):
            warnings.warn(
                f"Each env keeps its own {type(module).__name__} statistics, and a run stores "
                "none. So the policy will see other values in validation and later use. Leave "
                "it out, as train scales the features itself.",
                stacklevel=_CALLER_OF_TRAIN,
            )


def _warn_of_unread_observation(vector: EnvBase, env_schema: EnvSchema) -> None:
    """Any other name at the root is an extra, but this is where TorchRL's policies look."""
    if "observation" in vector.full_observation_spec.keys() and env_schema.key[0] != "observation":
        warnings.warn(
            "The policy reads the graph, and will not see the 'observation' beside it. Move that "
            "into the graph, and declare it in GraphSpec(context=...).",
            stacklevel=_CALLER_OF_TRAIN,
        )


def _require_dtypes(vector: EnvBase, device: torch.device) -> None:
    """Apple's mps has no float64."""
    for key, spec in vector.specs.items(True, True):
        if spec is not None and spec.dtype == torch.float64:
            try:
                torch.zeros(1, dtype=torch.float64).to(device)
            except TypeError:
                raise InputError(
                    f"The env's {key[2:]} is float64, which {device} cannot hold. Declare it as "
                    "float32, or append TorchRL's DoubleToFloat to the env."
                ) from None
