"""A trained run, and how its settings become networks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.data.files import StrPath, malformed, read_file
from graphrl.data.graph_spec import BaseGraphSpec
from graphrl.data.layout import Layout
from graphrl.data.spec_json import load_layout
from graphrl.modules.encoder import GraphEncoder
from graphrl.training.algorithm import Algorithm, MakeEncoder
from graphrl.training.dqn import DQN, QMIX, VDN
from graphrl.training.folder import Metrics, read_metrics, require_run
from graphrl.training.ppo import PPO
from graphrl.training.sac import SAC
from graphrl.training.settings import checked, require_known
from graphrl.training.state import within

EncoderChoice = Mapping[str, Any] | Callable[[BaseGraphSpec], nn.Module] | None

ALGORITHMS: dict[str, type[Algorithm]] = {kind.name: kind for kind in (PPO, DQN, VDN, QMIX, SAC)}
CUSTOM = "custom"


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained policy and the record of its training.

    Attributes:
        policy: a TensorDict module that acts for all agents. It fits any graph size and capacity.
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
    return {"name": algorithm.name, **dataclasses.asdict(algorithm)}


def load_algorithm(settings: Any) -> Algorithm:
    if not isinstance(settings, Mapping):
        raise ValueError(f"algorithm must be a mapping such as {{name: ppo}}, got {settings!r}.")
    settings = dict(settings)
    name = settings.pop("name", PPO.name)
    require_known(name, ALGORITHMS, "algorithm")
    return ALGORITHMS[name](**checked(ALGORITHMS[name], settings, "algorithm"))


def encoder_maker(choice: EncoderChoice, layout: Layout) -> MakeEncoder:
    if isinstance(choice, nn.Module):
        raise TypeError(
            "encoder must be a dict of GraphEncoder's arguments, or a function from the graph "
            "spec to a new module, such as lambda spec: MyGNN(); got a module."
        )
    if callable(choice):
        return lambda: choice(layout.spec)
    settings = checked(GraphEncoder, choice or {}, "encoder")
    return lambda: GraphEncoder(layout.spec, **settings)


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
    header, tensors = read_file(path / f"{checkpoint}.safetensors", "checkpoint")
    with malformed(path):
        config, layout = header["config"], load_layout(header["layout"])
    if encoder is None and config["encoder"] == CUSTOM:
        raise ValueError(f"{path} used a custom encoder. Pass the same encoder= to load_run.")
    algorithm = load_algorithm(config["algorithm"])
    make_encoder = encoder_maker(config["encoder"] if encoder is None else encoder, layout)
    with torch.random.fork_rng(devices=[]):
        policy = algorithm._policy(algorithm._networks(layout, make_encoder))
    try:
        policy.load_state_dict(within("policy", tensors))
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit this encoder. {error}") from None
    return Run(policy.to(device), config, read_metrics(path), header["frames"], path)
