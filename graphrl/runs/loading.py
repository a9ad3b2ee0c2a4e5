"""A trained run, and how to open one."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase

from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Algorithm, make_actors
from graphrl.algorithms.imitation import CODE_SETTINGS, Imitation
from graphrl.errors import InputError
from graphrl.inference.fixed import (
    RANDOM,
    FixedActor,
    make_fixed_actors,
    require_groups_to_fix,
    with_fixed,
)
from graphrl.policy.actor import join_actors
from graphrl.policy.gnn.encoder import encoder_defaults
from graphrl.policy.heads import HeadFactory
from graphrl.policy.networks import EncoderChoice, NetworkOptions, Networks
from graphrl.policy.trunk import ReadoutFactory
from graphrl.runs.checkpoint import Checkpoint, Tensors
from graphrl.runs.folder import Metrics, read_metrics, require_run
from graphrl.runs.migrations import NORMALS, read_checkpoint
from graphrl.runs.names import load_algorithm, require_same_class
from graphrl.runs.policies import build_actors, load_actor, load_fixed
from graphrl.runs.probe import require_same_outputs
from graphrl.runs.record import require_same_code
from graphrl.settings import require_known
from graphrl.storage.files import StrPath, malformed


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained policy and the record of its training.

    Attributes:
        policy: a TensorDict module that acts for all agents, the fixed ones too. It fits any graph
            size and capacity, and is in eval mode.
        config: the resolved settings, as in ``config.yaml``.
        metrics: for each name, a list of ``(frames, value)``.
        frames: how many frames this policy had trained on.
        path: the run folder, if there is one.
        learner_weights: those of all networks at the end of ``train``, from which ``init`` takes
            the critics. A loaded run has them in its folder.
        ended_by: ``"frames"``, ``"seconds"``, ``"patience"`` or ``"callback"``; None for a run that
            has not ended.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> run = gr.train(VertexCover, gr.PPO(frames_per_batch=32), frames=64, validations=0)
        >>> [frames for frames, value in run.metrics["train/entropy"]]
        [32, 64]
    """

    policy: TensorDictModuleBase = dataclasses.field(repr=False)
    config: dict[str, Any]
    metrics: Metrics = dataclasses.field(repr=False)
    frames: int
    path: Path | None
    learner_weights: Tensors = dataclasses.field(default_factory=dict, repr=False, compare=False)
    ended_by: str | None = None


def load_run(
    path: StrPath,
    *,
    checkpoint: Literal["best", "last"] = "best",
    encoder: EncoderChoice = None,
    device: torch.device | str = "cpu",
    algorithm: type[Algorithm] | Algorithm | None = None,
    heads: Mapping[str, HeadFactory] | None = None,
    readout: ReadoutFactory | None = None,
    fixed: Mapping[str, object] | None = None,
) -> Run:
    """Open a run folder. This unpickles nothing and imports nothing that the run names.

    Args:
        path: the folder.
        checkpoint: the weights that validated best, or the latest.
        encoder: what was given to ``train``, if that included code (a function or a layer class).
        device: where to put the policy.
        algorithm: the class of your own algorithm, if its ``make_actor`` makes a module of your
            own. It gets the run's settings, so pass an instance if one of those was code.
        heads: what was given to ``train``.
        readout: what was given to ``train``.
        fixed: as for ``train``, for the groups whose fixed policy was code. The run holds the rest.

    Returns:
        The :class:`Run`, with its policy in eval mode.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> ppo = gr.PPO(frames_per_batch=32)
        >>> _ = gr.train(VertexCover, ppo, frames=32, validations=0, out="runs/cover")
        >>> gr.load_run("runs/cover").frames
        32
    """
    path = Path(path).expanduser()
    require_known(checkpoint, ("best", "last"), "checkpoint")
    require_run(path)
    # Mapped, as the weights are copied out, and a replay buffer beside them need not be.
    stored = read_checkpoint(path / f"{checkpoint}.safetensors", mapped=True)
    with malformed(path):
        config, frames, entries = stored.config, stored.header["frames"], stored.header["actors"]
        fixed_actors = load_fixed(stored)
        options = NetworkOptions(encoder, heads, readout, NORMALS[stored.form.normal])
    require_same_code(stored, options, path, "load_run")
    with encoder_defaults(stored.form.encoder_defaults):
        if all(entry["config"] for entry in entries):
            actors = build_actors(entries, options)
        else:
            actors = _users_actors(algorithm, stored, options)
    for actor, entry in zip(actors, entries, strict=True):
        load_actor(actor, stored, entry, path)
    require_same_outputs(actors, stored.tensors, path)
    policy = with_fixed(join_actors(actors), fixed_actors)
    if fixed is not None:
        require_groups_to_fix(fixed, stored.env_schema)
        full_names = {name.partition("/")[2]: name for name in stored.header["fixed"]}
        fixed = {full_names.get(str(name), name): player for name, player in fixed.items()}
        policy = with_fixed(policy, open_fixed(fixed, stored.env_schema))
    metrics, ended_by = read_metrics(path), stored.header.get("ended_by")
    return Run(policy.to(device).eval(), config, metrics, frames, path, ended_by=ended_by)


def _users_actors(
    algorithm: type[Algorithm] | Algorithm | None, stored: Checkpoint, options: NetworkOptions
) -> list[TensorDictModuleBase]:
    """The untrained actors that only the ``make_actor`` of a user's algorithm can build."""
    section = stored.config["algorithm"]
    if algorithm is None:
        raise InputError(
            f"This run was trained with {section['name']}, whose code it does not hold. Pass that "
            "class to load_run as algorithm=."
        )
    require_same_class(section, algorithm if isinstance(algorithm, type) else type(algorithm))
    if isinstance(algorithm, type):
        for name in CODE_SETTINGS if issubclass(algorithm, Imitation) else ():
            if section.get(name) is not None:
                section = section | {name: lambda steps: steps}  # so that nothing is imported
        algorithm = load_algorithm(section, algorithm)
    if options.encoder is None:
        options = dataclasses.replace(options, encoder=stored.config["encoder"])
    fixed = stored.header["fixed"]
    networks = Networks(stored.env_schema, options, algorithm.shared_groups, fixed=fixed)
    with torch.random.fork_rng(devices=[]):
        return make_actors(algorithm, networks)


def open_fixed(fixed: Mapping[str, object], env_schema: EnvSchema) -> list[FixedActor]:
    """The actors for an argument ``fixed``, which may name run folders."""
    require_groups_to_fix(fixed, env_schema)
    opened = dict(fixed)
    for name, player in fixed.items():
        if not isinstance(player, str | os.PathLike) or player == RANDOM:
            continue
        try:
            opened[name] = load_run(player)
        except (OSError, InputError) as error:
            error.add_note(
                f"That is fixed[{name!r}], which may also be 'random', a run or a policy. Open a "
                "folder whose networks need code with load_run, and pass that run."
            )
            raise
    return make_fixed_actors(opened, env_schema)
