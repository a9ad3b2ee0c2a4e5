"""Open what a config names, before any training starts."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from graphrl.envs.instance_sources import InstanceList, open_instances
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import CUSTOM
from graphrl.runs.train_config import TrainConfig
from graphrl.runs.warm_start import open_init
from graphrl.storage.files import malformed


def with_instances(config: TrainConfig) -> TrainConfig:
    """``config`` with an ``InstanceSource`` for each argument that gives instances."""
    opened: dict[str, Any] = {}
    validation = config.validation or config.env
    for name, env in (("instances", config.env), ("validation_instances", validation)):
        if getattr(config, name) is not None:
            opened[name] = open_instances(getattr(config, name), env, name)
    if config.validation is not None and config.validations and opened.keys() == {"instances"}:
        with seeded(0), vectorized(config.validation, 1) as single:
            try:
                single.reset()
            except Exception as error:
                error.add_note("The validation env got no instance. Pass validation_instances.")
                raise
    return replace(config, **opened)


def validation_instances(config: TrainConfig) -> InstanceList | None:
    """What every validation plays; None for episodes that the env makes up."""
    source = config.validation_instances
    if isinstance(source, InstanceList):
        return source
    if source is None and config.validation is None:
        source = config.instances
    return None if source is None else source.sample(config.validation_episodes, config.seed + 1)


def with_origin(config: TrainConfig, resumed: Path | None = None) -> TrainConfig:
    """``config`` with a ``WarmStart`` as its ``init``, unless the run goes on from a checkpoint.

    Weights suit only the scaling that they were trained with, so that is the default from then on.
    """
    if resumed is not None and (last := resumed / "last.safetensors").exists():
        header = read_checkpoint(last, mapped=True).header
        with malformed(last):
            encoder, normalize = header["config"]["encoder"], header["config"]["normalize"]
        if config.init is not None and not callable(config.encoder) and encoder != CUSTOM:
            config = replace(config, encoder={**encoder, **(config.encoder or {})})
        config = replace(config, init=None)
    elif config.init is None:
        return config
    elif isinstance(config.init, str) and config.init == CUSTOM and not Path(CUSTOM).exists():
        raise InputError("init was a policy in memory, which a config cannot hold. Pass it again.")
    else:
        start = replace(open_init(config.init), chose_normalize=config.normalize is None)
        normalize = start.config["normalize"]
        encoder = start.network_options(config.network_options).encoder
        config = replace(config, init=start, encoder=encoder)
    return replace(config, normalize=normalize) if config.normalize is None else config
