"""A trained run, and how its settings become networks."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.actions.as_json import load_env_schema
from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Algorithm, MakeEncoder
from graphrl.algorithms.dqn import DQN, QMIX, VDN
from graphrl.algorithms.ppo import PPO
from graphrl.algorithms.sac import SAC
from graphrl.errors import InputError
from graphrl.modules.gnn.encoder import GraphEncoder
from graphrl.runs.agreement import warn_of_another_encoder
from graphrl.runs.folder import Metrics, read_metrics, require_run
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.state import strip_prefix
from graphrl.settings import checked, require_known
from graphrl.specs.graph import BaseGraphSpec
from graphrl.storage.files import StrPath, malformed

EncoderChoice = Mapping[str, Any] | Callable[[BaseGraphSpec], nn.Module] | None

ALGORITHMS: dict[str, type[Algorithm]] = {kind.name: kind for kind in (PPO, DQN, VDN, QMIX, SAC)}
CUSTOM = "custom"


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained policy and the record of its training.

    Attributes:
        policy: a TensorDict module that acts for all agents. It fits any graph size and capacity,
            and is in eval mode.
        config: the resolved settings, as in ``config.yaml``.
        metrics: for each name, a list of ``(frames, value)``.
        frames: how many frames this policy had trained on.
        path: the run folder, if there is one.
    """

    policy: TensorDictModuleBase = dataclasses.field(repr=False)
    config: dict[str, Any]
    metrics: Metrics = dataclasses.field(repr=False)
    frames: int
    path: Path | None


def dump_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Its settings. For a user's subclass, ``extends`` names the algorithm that it builds on."""
    settings: dict[str, Any] = {"name": algorithm.name}
    built_in = [kind for kind in type(algorithm).__mro__ if kind in ALGORITHMS.values()]
    if built_in and built_in[0] is not type(algorithm):
        settings["extends"] = built_in[0].name  # type: ignore[attr-defined]
    for field in dataclasses.fields(algorithm):
        settings[field.name] = as_setting(getattr(algorithm, field.name))
    return settings


def as_setting(value: object) -> Any:
    """A value as it comes back from a file. Code and other objects come back as "custom"."""
    return json.loads(json.dumps(value, default=lambda _: CUSTOM))


def load_algorithm(settings: Any) -> Algorithm:
    if not isinstance(settings, Mapping):
        raise InputError(f"algorithm must be a mapping such as {{name: ppo}}, got {settings!r}.")
    settings = dict(settings)
    name = settings.pop("name", PPO.name)
    if "extends" in settings:
        raise InputError(
            f"This config is of a subclass of {settings['extends']}, whose code it does not hold. "
            "Train or resume it in Python."
        )
    require_known(name, ALGORITHMS, "algorithm")
    return ALGORITHMS[name](**checked(ALGORITHMS[name], settings, "algorithm"))


def _built_in_algorithm(settings: Mapping[str, Any]) -> Algorithm:
    """The algorithm that builds a stored policy, without the fields that a subclass added."""
    name = settings.get("extends", settings["name"])
    require_known(name, ALGORITHMS, "algorithm")
    known = {field.name for field in dataclasses.fields(ALGORITHMS[name])}
    return load_algorithm({"name": name} | {key: settings[key] for key in known & settings.keys()})


def encoder_maker(choice: EncoderChoice, env_schema: EnvSchema) -> MakeEncoder:
    if isinstance(choice, nn.Module):
        raise TypeError(
            "encoder must be a dict of GraphEncoder's arguments, or a function from the graph "
            "spec to a new module, such as lambda spec: MyGNN(); got a module."
        )
    if callable(choice):
        return lambda: choice(env_schema.spec)
    settings = checked(GraphEncoder, choice or {}, "encoder")
    return lambda: GraphEncoder(env_schema.spec, **settings)


def load_run(
    path: StrPath,
    *,
    checkpoint: Literal["best", "last"] = "best",
    encoder: EncoderChoice = None,
    device: torch.device | str = "cpu",
) -> Run:
    """Open a run folder. This unpickles nothing and imports nothing that the run names.

    Args:
        path: the folder.
        checkpoint: the weights that validated best, or the latest.
        encoder: what was given to ``train``, if that included code (a function or a layer class).
        device: where to put the policy.
    """
    path = Path(path)
    require_known(checkpoint, ("best", "last"), "checkpoint")
    require_run(path)
    # Mapped, as the weights are copied out, and a replay buffer beside them need not be.
    stored = read_checkpoint(path / f"{checkpoint}.safetensors", mapped=True)
    header = stored.header
    with malformed(path):
        config, env_schema = header["config"], load_env_schema(header["layout"])
    if encoder is None and config["encoder"] == CUSTOM:
        raise InputError(f"{path} used a custom encoder. Pass the same encoder= to load_run.")
    if encoder is not None:
        warn_of_another_encoder(header.get("fingerprints"), encoder)
    algorithm = _built_in_algorithm(config["algorithm"])
    make_encoder = encoder_maker(config["encoder"] if encoder is None else encoder, env_schema)
    with torch.random.fork_rng(devices=[]):
        policy = algorithm._policy(algorithm._networks(env_schema, make_encoder))
    try:
        policy.load_state_dict(
            stored.complete(strip_prefix("policy", stored.tensors), policy.state_dict())
        )
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit this encoder. {error}") from None
    return Run(policy.to(device).eval(), config, read_metrics(path), header["frames"], path)
