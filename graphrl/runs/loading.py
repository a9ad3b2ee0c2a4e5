"""A trained run, and how to open one."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase

from graphrl.agents.as_json import load_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Algorithm, build_actors
from graphrl.algorithms.networks import EncoderChoice, NetworkOptions, Networks, join_actors
from graphrl.errors import InputError
from graphrl.inference.fixed import (
    RANDOM,
    FixedActor,
    make_fixed_actors,
    require_fixed_groups,
    with_fixed,
)
from graphrl.policy.heads import HeadFactory
from graphrl.policy.pooling import ReadoutFactory
from graphrl.runs.actors import build_actor
from graphrl.runs.agreement import warn_of_other_networks
from graphrl.runs.algorithm_section import OWN_LOOP, stored_algorithm
from graphrl.runs.fixed_groups import load_fixed
from graphrl.runs.folder import Metrics, read_metrics, require_run
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import CUSTOM
from graphrl.runs.record import network_fingerprints, stored_network_options
from graphrl.runs.state import Tensors, strip_prefix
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

    @cached_property
    def _learner_weights(self) -> Tensors:
        """``train`` fills this in, for ``init``. A loaded run has them in its folder."""
        return {}


def load_run(
    path: StrPath,
    *,
    checkpoint: Literal["best", "last"] = "best",
    encoder: EncoderChoice = None,
    device: torch.device | str = "cpu",
    algorithm: type[Algorithm] | Algorithm | None = None,
    heads: Mapping[str, HeadFactory] | None = None,
    readout: ReadoutFactory | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Run:
    """Open a run folder. This unpickles nothing and imports nothing that the run names.

    Args:
        path: the folder.
        checkpoint: the weights that validated best, or the latest.
        encoder: what was given to ``train``, if that included code (a function or a layer class).
        device: where to put the policy.
        algorithm: the class of your own algorithm, which gets the run's settings. Pass an instance
            if one of those was code.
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
    path = Path(path)
    require_known(checkpoint, ("best", "last"), "checkpoint")
    require_run(path)
    # Mapped, as the weights are copied out, and a replay buffer beside them need not be.
    stored = read_checkpoint(path / f"{checkpoint}.safetensors", mapped=True)
    header = stored.header
    with malformed(path):
        config, env_schema = header["config"], load_env_schema(header["layout"])
        fixed_actors = load_fixed(stored, env_schema)
    given = NetworkOptions(encoder, heads, readout)
    options = stored_network_options(config, given, path)
    warn_of_other_networks(header.get("fingerprints"), network_fingerprints(given))
    policy = make_policy(config["algorithm"], algorithm, env_schema, options, header["fixed"])
    try:
        policy.load_state_dict(
            stored.complete(strip_prefix("policy", stored.tensors), policy.state_dict())
        )
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit this encoder or these heads. Pass all that "
            f"train was given for them. {error}"
        ) from None
    policy = with_fixed(policy, fixed_actors)
    if fixed is not None:
        policy = with_fixed(policy, open_fixed(fixed, env_schema))
    return Run(policy.to(device).eval(), config, read_metrics(path), header["frames"], path)


def open_fixed(fixed: Mapping[str, Any], env_schema: EnvSchema) -> list[FixedActor]:
    """The actors for an argument ``fixed``, which may name run folders."""
    require_fixed_groups(fixed, env_schema)
    opened = dict(fixed)
    for name, given in fixed.items():
        if not isinstance(given, str | os.PathLike) or given == RANDOM:
            continue
        if given == CUSTOM and not Path(CUSTOM).exists():
            raise InputError(
                f"fixed.{name} was an object that a config cannot hold. Pass it again."
            )
        try:
            opened[name] = load_run(Path(given).expanduser())
        except (OSError, InputError) as error:
            error.add_note(
                f"That is fixed[{name!r}], which may also be 'random', a run or a policy. Open a "
                "folder whose networks need code with load_run, and pass that run."
            )
            raise
    return make_fixed_actors(opened, env_schema)


def make_policy(
    section: Mapping[str, Any],
    given: type[Algorithm] | Algorithm | None,
    env_schema: EnvSchema,
    options: NetworkOptions,
    fixed: Collection[str] = (),
) -> TensorDictModuleBase:
    """An untrained policy of the form that a config's algorithm section describes."""
    with torch.random.fork_rng(devices=[]):
        if section["name"] != OWN_LOOP or given is not None:
            algorithm = stored_algorithm(section, given)
            networks = Networks(env_schema, options, algorithm.shared_groups, fixed=fixed)
            return join_actors(build_actors(algorithm, networks))
        networks = Networks(env_schema, options, section["shared_groups"])
        pairs = zip(env_schema.groups, section["actors"], strict=True)
        return join_actors([build_actor(actor, networks, group) for group, actor in pairs])
