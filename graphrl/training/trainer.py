"""The training loop of every algorithm."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from graphrl.actions.as_json import dump_env_schema
from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Algorithm
from graphrl.envs.base import SchemaEnv, base_of, close
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.stacked import StackedEnv
from graphrl.envs.vectorize import vectorize
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats, means_of
from graphrl.runs.folder import lock_run
from graphrl.runs.loading import EncoderChoice, Run, encoder_maker
from graphrl.runs.record import check_logger, default_settings, describe, fingerprint_code
from graphrl.settings import require_known
from graphrl.storage.files import StrPath
from graphrl.training.collectors import local_collector, worker_collector
from graphrl.training.interrupts import deferred_signals
from graphrl.training.keeper import Keeper


def train(
    env: Callable[..., EnvBase],
    algorithm: Algorithm,
    *,
    frames: int,
    seed: int = 0,
    out: StrPath | None = None,
    overwrite: bool = False,
    resume: bool = False,
    num_envs: int = 16,
    encoder: EncoderChoice = None,
    validation: Callable[..., EnvBase] | None = None,
    validations: int = 10,
    validation_episodes: int = 16,
    validation_steps: int | None = None,
    device: torch.device | str = "cpu",
    workers: int = 0,
    backend: Literal["process", "ray"] = "process",
    address: str | None = None,
    logger: Literal["csv", "tensorboard", "wandb"] = "csv",
    callback: Callable[[int, dict[str, float]], None] | None = None,
) -> Run:
    """Train a GNN policy, and return the run with the weights that validated best.

    Args:
        env: an env class, or a function that makes a new env.
        algorithm: the algorithm and its hyperparameters, such as ``PPO()``.
        frames: env steps to train on, rounded up to whole batches.
        seed: seeds the envs and torch's global generator.
        out: a folder for the config, metrics and checkpoints. None writes nothing.
        overwrite: replace a run that is already in ``out``.
        resume: go on from the last checkpoint in ``out``, if there is one. Ctrl-C and SIGTERM
            save one before they end the run.
        num_envs: how many envs collect, over all workers.
        encoder: arguments of ``GraphEncoder``, or a function from the graph spec to a module.
        validation: the env to validate on, such as one with larger graphs; by default ``env``.
        validations: how often to validate. With 0 the last weights count as the best, which
            suits an env whose episodes never end.
        validation_episodes: greedy episodes per validation, on the same instances each time.
        validation_steps: the ``max_steps`` of each validation, as in :func:`evaluate`.
        device: where the networks run.
        workers: collect in this many other processes, on the CPU. 0 collects in this one.
        backend: ``"ray"`` runs the workers, at least one, on Ray.
        address: the Ray cluster to join. None starts a local one.
        logger: ``"tensorboard"`` or ``"wandb"`` logs there as well as to CSV.
        callback: called after each batch with the frames so far and the batch's metrics.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be an instance such as PPO(), got {algorithm!r}.")
    if min(frames, validation_episodes) < 1 or min(validations, seed) < 0:
        raise InputError(
            "frames and validation_episodes must be positive, and validations and seed not "
            f"negative; got {frames}, {validation_episodes}, {validations} and {seed}."
        )
    if validation_steps is not None and validation_steps < 1:
        raise InputError(f"validation_steps must be positive, got {validation_steps}.")
    if frames < getattr(algorithm, "warmup_frames", 0):
        warnings.warn(
            f"Nothing will be learned: {frames} frames end within warmup_frames.", stacklevel=2
        )
    folder, device = None if out is None else Path(out), _available(device)
    check_logger(logger, folder)
    require_known(backend, ("process", "ray"), "backend")
    if resume and (folder is None or overwrite):
        raise InputError("resume needs the run folder as out=, and does not go with overwrite.")
    if not 0 <= workers <= num_envs or (address is not None and backend != "ray"):
        raise InputError("workers must be from 0 to num_envs, and address needs backend='ray'.")
    config = describe(env, validation, algorithm, encoder) | {
        "frames": frames,
        "seed": seed,
        "num_envs": num_envs,
        "validations": validations,
        "validation_episodes": validation_episodes,
        "validation_steps": validation_steps,
        "device": str(device),
        "logger": logger,
        "workers": workers,
        "backend": backend,
    }
    workers = workers or int(backend == "ray")
    with ExitStack() as cleanup:
        torch.manual_seed(seed)
        vector = vectorize(env, 1 if workers else num_envs)
        cleanup.callback(close, vector)
        _warn_of_running_statistics(vector)
        _require_dtypes(vector, device)
        env_schema, episode_stats = EnvSchema.of(vector), EpisodeStats(vector)
        _warn_of_unread_observation(vector, env_schema)
        learner = algorithm._learner(env_schema, encoder_maker(encoder, env_schema), device)
        if validation is not None:
            _require_same_schema(env_schema, validation)
        fingerprints = fingerprint_code(config, env, validation, encoder)
        keeper = Keeper(learner, env_schema, config, folder, validation or env, fingerprints)
        if folder is not None:
            cleanup.enter_context(lock_run(folder, overwrite=overwrite, resume=resume))
        if resume:
            keeper.resume(default_settings(env, algorithm))
        # An env's state cannot be saved, so a resumed run starts new episodes from a new seed.
        settings = (
            learner.explorer,
            algorithm.frames_per_batch,
            _env_seed(seed, keeper.frames),
        )
        if workers:
            placement: Any = {"workers": workers, "backend": backend, "address": address}
            collecting = worker_collector(env, *settings, num_envs=num_envs, **placement)
        else:
            collecting = local_collector(vector, *settings, device)
        collect = cleanup.enter_context(collecting)
        cleanup.callback(keeper.start().close)
        with deferred_signals() as signals:
            while not (keeper.finished or signals):
                batch = collect()
                episode_stats.add_batch(batch)
                trained = learner.update(batch.to(device), keeper.frames / frames)
                metrics = keeper.record(
                    batch.numel(), trained | means_of(episode_stats.take(), learner.metric_names)
                )
                if "validation/return" in metrics and not isinstance(base_of(vector), SchemaEnv):
                    # All VMAS envs share a generator, which would now go on with validation's seed.
                    vector.set_seed(_env_seed(seed, keeper.frames))
                if callback is not None:
                    callback(keeper.frames, metrics)
            if signals:
                keeper.save()
    return keeper.result()


def _env_seed(seed: int, frames: int) -> int:
    return (seed + 7919 * frames) % SEED_LIMIT


def _warn_of_running_statistics(vector: EnvBase) -> None:
    base = base_of(vector)
    env = base.envs[0] if isinstance(base, StackedEnv) else vector
    for module in env.modules():
        if isinstance(module, VecNorm | VecNormV2):
            warnings.warn(
                f"Each env keeps its own {type(module).__name__} statistics, and a run stores "
                "none. So the policy will see other values in validation and later use. Scale "
                "with fixed numbers, as ObservationNorm(loc, scale) does.",
                stacklevel=3,
            )


def _warn_of_unread_observation(vector: EnvBase, env_schema: EnvSchema) -> None:
    """Any other name at the root is an extra, but this is where TorchRL's policies look."""
    if "observation" in vector.full_observation_spec.keys() and env_schema.key[0] != "observation":
        warnings.warn(
            "The policy reads the graph, and will not see the 'observation' beside it. Move that "
            "into the graph, and declare it in GraphSpec(context=...).",
            stacklevel=3,
        )


def _available(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={str(device)!r} cannot be used: {error}") from None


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


def _require_same_schema(env_schema: EnvSchema, validation: Callable[..., EnvBase]) -> None:
    env = vectorize(validation, 1)
    close(env)
    if dump_env_schema(EnvSchema.of(env)) != dump_env_schema(env_schema):
        raise InputError("The validation env must have the same fields and actions as the env.")
