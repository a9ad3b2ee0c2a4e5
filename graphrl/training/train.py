"""``gr.train``: the loop of every algorithm."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.networks import EncoderChoice
from graphrl.algorithms.peers import Peers
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.errors import InputError, LearnerLostError
from graphrl.inference.episode_stats import means_of
from graphrl.policy.heads import HeadFactory
from graphrl.policy.pooling import ReadoutFactory
from graphrl.runs.folder import lock_run
from graphrl.runs.loading import Run
from graphrl.runs.train_config import Backend, Logger, Settings, TrainConfig
from graphrl.storage.files import StrPath
from graphrl.training.inputs import with_instances, with_origin
from graphrl.training.interrupts import deferred_signals
from graphrl.training.keeper import Keeper
from graphrl.training.launch import LocalLearners, device_of_learner, join_launched
from graphrl.training.learners import Leader, follow
from graphrl.training.trainer import Trainer
from graphrl.training.watching import Callback, ProgressBar, Stopper, as_stopper


def train(
    env: Callable[..., EnvBase],
    algorithm: Algorithm,
    *,
    frames: int | None = None,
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
    callback: Callback | None = None,
    heads: Mapping[str, HeadFactory] | None = None,
    readout: ReadoutFactory | None = None,
    instances: Any = None,
    validation_instances: Any = None,
    init: Run | StrPath | TensorDictModuleBase | None = None,
    normalize: bool | None = None,
    seconds: float | None = None,
    best: str = Settings.best,
    progress: bool = Settings.progress,
    fixed: Mapping[str, Any] | None = None,
    learners: int = Settings.learners,
    checks: bool = Settings.checks,
) -> Run:
    """Train a GNN policy, and return the run with the weights that validated best.

    Args:
        env: an env class, or a function that makes a new env.
        algorithm: the algorithm and its hyperparameters, such as ``PPO()``.
        frames: env steps to train on, rounded up to whole batches. Give this, ``seconds`` or both.
        seed: seeds the envs and torch's global generator.
        out: a folder for the config, metrics and checkpoints. None writes nothing.
        overwrite: replace a run that is already in ``out``.
        resume: go on from the last checkpoint in ``out``, if there is one. Ctrl-C and SIGTERM
            save one before they end the run.
        num_envs: how many envs collect, over all workers.
        encoder: arguments of ``GraphEncoder``, or a function from the graph spec to a module.
            Under a group's name, the dict may hold either of these for that group alone.
        validation: the env to validate on, such as one with larger graphs; by default ``env``.
        validations: how often to validate. With 0 the last weights count as the best, which
            suits an env whose episodes never end.
        validation_episodes: greedy episodes per validation, on the same instances each time. A list
            of ``validation_instances`` is always played in full.
        validation_steps: the ``max_steps`` of each validation, as in :func:`evaluate`.
        device: where the networks run.
        workers: collect in this many other processes, on the CPU. 0 collects in this one.
        backend: ``"ray"`` runs the workers, at least one, on Ray.
        address: the Ray cluster to join. None starts a local one.
        logger: ``"tensorboard"`` or ``"wandb"`` logs there as well as to CSV.
        callback: called after each batch with the frames so far and the batch's metrics. If it
            needs a third argument, that is the policy, and it can return True to stop the run.
        heads: your own last layers for parts of the action, as in :class:`GraphActor`.
        readout: your own pooling, as in :class:`GraphActor`, for each network that pools a graph.
        instances: what the env's episodes start from. A list or a dataset is shuffled for each
            pass. A function returns one instance or yields several, and gets a NumPy generator if
            it has a parameter ``rng``. A :class:`Problem` also takes files, folders and patterns.
        validation_instances: the same for validation. Without these or a ``validation`` env, it
            plays a sample of ``instances``.
        init: start from the weights of a run, its folder or a policy. The scaling comes along, and
            so does the critic of a run of the same algorithm. ``encoder`` defaults to its own.
        normalize: None scales float features for graphrl's layers, and the rewards of off-policy
            algorithms. True also scales what your own encoder or field module gets, and False
            scales nothing. With ``init`` or ``resume``, None follows the stored weights.
        seconds: end after the batch in which this time passes. With ``frames`` too, the run ends
            at whichever comes first.
        best: the validation metric that picks the best weights, such as ``"red/return"`` or an
            extra's name. A minus before it, as in ``"-delay"``, says that less is better.
        progress: show a progress bar, if there is a terminal or a notebook.
        fixed: the groups that do not learn, each with its policy: ``"random"``, a run, its folder,
            a policy, or a function that writes the group's action into a step and returns that.
        learners: this many processes share the envs, each batch and each minibatch, and average
            their gradients. Under ``torchrun``, give the number of its processes.
        checks: as in :func:`vectorize`, for the envs that collect. Validation always checks.

    Returns:
        A :class:`Run`, with the policy and all logged metrics.

    Examples:
        >>> from functools import partial
        >>> from graphrl.tasks import VertexCover
        >>> env = partial(VertexCover, nodes=20)
        >>> run = gr.train(env, gr.PPO(frames_per_batch=64), frames=64, validations=1)
        >>> frames, cover = run.metrics["validation/cover"][-1]
    """
    arguments = dict(locals())
    config = TrainConfig(**{field.name: arguments[field.name] for field in fields(TrainConfig)})
    if frames is not None and frames < algorithm.warmup_frames:
        warnings.warn(
            f"Nothing will be learned: {frames} frames end within warmup_frames.", stacklevel=2
        )
    folder, stops = None if out is None else Path(out), as_stopper(callback)
    if resume and (folder is None or overwrite):
        raise InputError("resume needs the run folder as out=, and does not go with overwrite.")
    with ExitStack() as cleanup:
        launched = join_launched(learners, cleanup)
        if launched is not None:
            local_rank = int(os.environ.get("LOCAL_RANK", launched.rank))
            config = replace(config, device=device_of_learner(device, local_rank))
            if launched.rank:
                return _follow(config, launched, cleanup)
        config = with_instances(with_origin(config, folder if resume else None))
        if launched is not None:
            trainer: Trainer = Leader(config, cleanup, lambda: launched)
        elif learners > 1:
            others = cleanup.enter_context(LocalLearners(config, device))
            trainer = Leader(config, cleanup, others.connect)
        else:
            trainer = Trainer(config, cleanup)
        keeper = Keeper(config, trainer, folder)
        if folder is not None:
            cleanup.enter_context(lock_run(folder, overwrite=overwrite, resume=resume))
        if resume:
            keeper.resume()
        # An env's state cannot be saved, so a resumed run starts new episodes from a new seed.
        trainer.start(_env_seed(seed, keeper.progress.frames))
        cleanup.callback(keeper.start().close)
        try:
            _learn(trainer, keeper, stops)
        except (ValueError, IndexError, FloatingPointError) as error:
            if not checks:
                error.add_note("The env may be at fault. Run again with checks=True to find out.")
            raise
        run = keeper.result()
        trainer.finish(run)
    return run


def _follow(config: TrainConfig, peers: Peers, cleanup: ExitStack) -> Run:
    own = with_instances(replace(config, validation=None, validation_instances=None))
    if (run := follow(own, peers, cleanup)) is None:
        raise LearnerLostError("Learner 0 ended the run early, and says why.")
    return run


def _learn(trainer: Trainer, keeper: Keeper, stops: Stopper) -> None:
    config, progress = keeper.config, keeper.progress
    bar = ProgressBar(config.progress, progress.frames, keeper.share_done)
    with deferred_signals() as interrupts, closing(bar):
        if trainer.normalizer.is_used and not progress.frames:
            trainer.measure_features()
            trainer.normalizer.calibrate()
        while not (keeper.finished or interrupts or trainer.signals):
            # Only here, so that the weights are used and saved with the scaling that they learned.
            trainer.normalizer.update()
            collected, learned = trainer.step(keeper.share_done)
            metrics = keeper.record(collected, _with_episodes(learned, trainer))
            if "validation/return" in metrics:
                trainer.reseed_after_validation(_env_seed(config.seed, progress.frames))
            bar.show(progress.frames, keeper.share_done, metrics)
            if stops(progress.frames, metrics, trainer.policy):
                keeper.stop(metrics)
                return
        if interrupts or trainer.signals:
            keeper.save()
            interrupts += trainer.signals


def _with_episodes(learned: dict[str, float], trainer: Trainer) -> dict[str, float]:
    """The learner's metrics, and the means of the episodes that ended in the batch."""
    means = means_of(trainer.take_episodes(), trainer.learner.metric_names | learned.keys())
    if taken := sorted(learned.keys() & means.keys()):
        raise InputError(f"The algorithm reports {taken}, as the episodes do. Use other names.")
    return learned | means


def _env_seed(seed: int, frames: int) -> int:
    return (seed + 7919 * frames) % SEED_LIMIT
