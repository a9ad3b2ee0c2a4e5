"""``gr.train``: the loop of every algorithm."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import torch
from torchrl.envs import EnvBase

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.networks import EncoderChoice
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.errors import InputError
from graphrl.inference.episode_stats import means_of
from graphrl.modules.heads import HeadFactory
from graphrl.modules.pooling import ReadoutFactory
from graphrl.runs.folder import lock_run
from graphrl.runs.loading import Run
from graphrl.runs.train_config import Backend, Logger, Settings, TrainConfig
from graphrl.runs.writer import RunWriter
from graphrl.storage.files import StrPath
from graphrl.training.interrupts import deferred_signals
from graphrl.training.keeper import Keeper
from graphrl.training.trainer import Trainer


def train(
    env: Callable[..., EnvBase],
    algorithm: Algorithm,
    *,
    frames: int,
    seed: int = Settings.seed,
    out: StrPath | None = None,
    overwrite: bool = False,
    resume: bool = False,
    num_envs: int = Settings.num_envs,
    encoder: EncoderChoice = None,
    validation: Callable[..., EnvBase] | None = None,
    validations: int = Settings.validations,
    validation_episodes: int = Settings.validation_episodes,
    validation_steps: int | None = None,
    device: torch.device | str = Settings.device,
    workers: int = Settings.workers,
    backend: Backend = Settings.backend,
    address: str | None = None,
    logger: Logger = Settings.logger,
    callback: Callable[[int, dict[str, float]], None] | None = None,
    heads: Mapping[str, HeadFactory] | None = None,
    readout: ReadoutFactory | None = None,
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
        heads: your own last layers for parts of the action, as in :class:`GraphActor`.
        readout: your own pooling, as in :class:`GraphActor`, for each network that pools a graph.
    """
    arguments = dict(locals())
    config = TrainConfig(**{field.name: arguments[field.name] for field in fields(TrainConfig)})
    if frames < algorithm.warmup_frames:
        warnings.warn(
            f"Nothing will be learned: {frames} frames end within warmup_frames.", stacklevel=2
        )
    folder = None if out is None else Path(out)
    if resume and (folder is None or overwrite):
        raise InputError("resume needs the run folder as out=, and does not go with overwrite.")
    with ExitStack() as cleanup:
        trainer = Trainer(config, cleanup)
        keeper = Keeper(config, trainer.learner, RunWriter(config, trainer.env_schema, folder))
        progress = keeper.progress
        if folder is not None:
            cleanup.enter_context(lock_run(folder, overwrite=overwrite, resume=resume))
        if resume:
            keeper.resume()
        # An env's state cannot be saved, so a resumed run starts new episodes from a new seed.
        trainer.start(_env_seed(seed, progress.frames))
        cleanup.callback(keeper.start().close)
        with deferred_signals() as interrupts:
            while not (keeper.finished or interrupts):
                collected, learned = trainer.step(progress.frames / frames)
                metrics = keeper.record(collected, _with_episodes(learned, trainer))
                if "validation/return" in metrics:
                    trainer.reseed_after_validation(_env_seed(seed, progress.frames))
                if callback is not None:
                    callback(progress.frames, metrics)
            if interrupts:
                keeper.save()
    return keeper.result()


def _with_episodes(learned: dict[str, float], trainer: Trainer) -> dict[str, float]:
    """The learner's metrics, and the means of the episodes that ended in the batch."""
    means = means_of(trainer.episode_stats.take(), trainer.learner.metric_names | learned.keys())
    if taken := sorted(learned.keys() & means.keys()):
        raise InputError(f"The algorithm reports {taken}, as the episodes do. Use other names.")
    return learned | means


def _env_seed(seed: int, frames: int) -> int:
    return (seed + 7919 * frames) % SEED_LIMIT
