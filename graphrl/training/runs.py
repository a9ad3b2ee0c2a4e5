"""A run folder: its config, metrics and checkpoints."""

from __future__ import annotations

import csv
import dataclasses
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.data.files import StrPath, read_file, replacing, write_file
from graphrl.data.graph_spec import BaseGraphSpec
from graphrl.data.layout import Layout
from graphrl.data.spec_json import dump_layout, load_layout
from graphrl.modules.encoder import GraphEncoder
from graphrl.training.algorithm import Algorithm, MakeEncoder
from graphrl.training.dqn import DQN, QMIX, VDN
from graphrl.training.ppo import PPO
from graphrl.training.sac import SAC
from graphrl.training.settings import checked, require_known

EncoderChoice = Mapping[str, Any] | Callable[[BaseGraphSpec], nn.Module] | None
Metrics = dict[str, list[tuple[int, float]]]

ALGORITHMS: dict[str, type[Algorithm]] = {kind.name: kind for kind in (PPO, DQN, VDN, QMIX, SAC)}
CUSTOM = "custom"
_CONTENTS = ("config.yaml", "best.safetensors", "last.safetensors", "metrics")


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

    policy: TensorDictModuleBase
    config: dict[str, Any]
    metrics: Metrics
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


def prepare_folder(path: Path, config: dict[str, Any], overwrite: bool) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        if not (path / "config.yaml").is_file() or not (path / "metrics").is_dir():
            raise FileExistsError(f"{path} exists and is not a run. Choose another folder.")
        if not overwrite:
            raise FileExistsError(
                f"{path} already holds a run. Choose another folder, or replace the run with "
                "--overwrite (overwrite=True)."
            )
        for entry in map(path.joinpath, _CONTENTS):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
    (path / "metrics").mkdir(parents=True)
    with replacing(path / "config.yaml") as scratch:
        scratch.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


def save_checkpoint(
    path: Path, name: str, policy: nn.Module, layout: Layout, config: dict[str, Any], frames: int
) -> None:
    header = {"config": config, "layout": dump_layout(layout), "frames": frames}
    weights = {f"policy.{key}": value for key, value in policy.state_dict().items()}
    write_file(path / f"{name}.safetensors", "checkpoint", header, weights)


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
    if not (path / "config.yaml").is_file():
        raise FileNotFoundError(f"{path} is not a run folder: it has no config.yaml.")
    header, tensors = read_file(path / f"{checkpoint}.safetensors", "checkpoint")
    config, layout = header["config"], load_layout(header["layout"])
    if encoder is None and config["encoder"] == CUSTOM:
        raise ValueError(f"{path} used a custom encoder. Pass the same encoder= to load_run.")
    algorithm = load_algorithm(config["algorithm"])
    make_encoder = encoder_maker(config["encoder"] if encoder is None else encoder, layout)
    with torch.random.fork_rng(devices=[]):
        policy = algorithm._policy(algorithm._networks(layout, make_encoder))
    weights = {k.removeprefix("policy."): v for k, v in tensors.items() if k.startswith("policy.")}
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit this encoder. {error}") from None
    return Run(policy.to(device), config, _read_metrics(path), header["frames"], path)


def _read_metrics(path: Path) -> Metrics:
    folder, metrics = path / "metrics" / "scalars", {}
    for file in sorted(folder.rglob("*.csv")):
        # A run that was killed may have left half a line.
        lines = file.read_text(encoding="utf-8").split("\n")[:-1]
        try:
            rows = [(int(frames), float(value)) for frames, value in csv.reader(lines)]
        except ValueError:
            raise ValueError(f"{file} is corrupt: each line must be 'frames,value'.") from None
        metrics[file.relative_to(folder).as_posix().removesuffix(".csv")] = rows
    return metrics
