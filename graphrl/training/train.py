"""``gr.train``: the loop of every algorithm."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from torchrl.envs import EnvBase

from graphrl.algorithms.base import Algorithm, Learner
from graphrl.algorithms.peers import Peers
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.errors import InputError, LearnerLostError
from graphrl.inference.episode_stats import Evaluation, means_of
from graphrl.policy.policy import policies_in
from graphrl.runs.folder import Log, lock_run
from graphrl.runs.loading import Run
from graphrl.runs.resuming import LastCheckpoint, with_stored_settings
from graphrl.runs.train_config import (
    TrainConfig,
    checked_keywords,
    takes_fields_of,
    with_held_out,
    with_instances,
    with_logged_steps,
)
from graphrl.runs.warm_start import with_warm_start
from graphrl.training.learners import (
    Followers,
    device_of_learner,
    follow,
    join_launched,
    local_learners,
)
from graphrl.training.naming import with_checked_names
from graphrl.training.processes import deferred_signals
from graphrl.training.sizing import with_chosen_sizes
from graphrl.training.tracker import Progress, ProgressBar, RunTracker
from graphrl.training.trainer import Trainer, frames_in


@takes_fields_of(TrainConfig)
def train(env: Callable[..., EnvBase], algorithm: Algorithm | None = None, **passed: Any) -> Run:
    """Train a GNN policy, and return the run with the weights that validated best.

    Returns:
        A :class:`Run`, with the policy and all logged metrics.

    Examples:
        >>> from functools import partial
        >>> from graphrl.tasks import VertexCover
        >>> env = partial(VertexCover, nodes=20)
        >>> run = gr.train(env, gr.PPO(frames_per_batch=64), frames=64, validations=1)
        >>> frames, cover = run.metrics["validation/cover"][-1]
    """
    arguments: dict[str, Any] = checked_keywords(passed) | {"env": env}
    if algorithm is not None:
        arguments["algorithm"] = algorithm
    with ExitStack() as cleanup:
        last = LastCheckpoint(arguments.get("out") if arguments.get("resume") else None)
        stored = last.settings
        learners = arguments.get("learners", stored.config["learners"] if stored else 1)
        if (launched := join_launched(learners, cleanup)) is not None:
            stored = launched.gather(stored)[0]  # the others need not see the run folder
        if stored is not None:
            arguments = with_stored_settings(arguments, stored)
        config = TrainConfig(**with_logged_steps(arguments))
        devices = arguments.get("device", config.device)  # config has made "cuda:0" of "cuda"
        if launched is not None:
            local_rank = int(os.environ.get("LOCAL_RANK", launched.rank))
            config = replace(config, device=device_of_learner(devices, local_rank))
            if launched.rank:
                del last  # learner 0 sends what the others need of it
                return _follow_launched(config, arguments, launched, cleanup)
        config = with_instances(with_warm_start(config))
        config = with_held_out(with_chosen_sizes(with_checked_names(config), arguments))
        connect = None
        if launched is None and config.learners > 1:
            connect = cleanup.enter_context(local_learners(config, devices))
        trainer = Trainer(config, cleanup, form=stored.form if stored else None)
        tracker = RunTracker(config, trainer)
        if config.folder is not None:
            lock = lock_run(config.folder, overwrite=config.overwrite, resume=config.resume)
            cleanup.enter_context(lock)
            tracker.resume(last.take())
        followers = Followers(connect() if connect else launched or Peers(), trainer)
        # An env's state cannot be saved, so a resumed run starts new episodes from a new seed.
        seed = _env_seed(config.seed, tracker.progress.frames)
        seed = followers.start(config, seed, tracker.progress.instances_drawn)
        cleanup.callback(followers.finish, None)
        trainer.start(seed)
        log = cleanup.enter_context(closing(tracker.start()))
        had_ended = tracker.finished or tracker.had_settled
        try:
            _loop(config, trainer, followers, tracker, log)
        except (ValueError, IndexError, FloatingPointError) as error:
            if not config.checks:
                error.add_note("The env may be at fault. Run again with checks=True to find out.")
            raise
        run = tracker.result()
        followers.finish(run)
        if config.progress and had_ended:
            print(_how_to_go_on(tracker.progress), file=sys.stderr)
        elif config.progress and (config.seconds or config.patience):
            print(_how_it_ended(config, tracker.progress, run), file=sys.stderr)
        tracker.warn_if_nothing_learned()
    return run


def _how_to_go_on(progress: Progress) -> str:
    return (
        f"Nothing was trained, as the run has ended after {progress.seconds:.0f} s and "
        f"{progress.frames:,} frames. To go on, pass a higher total of seconds or frames."
    )


def _how_it_ended(config: TrainConfig, progress: Progress, run: Run) -> str:
    reasons = {"patience": "validation had stopped improving", "callback": "the callback said so"}
    reason = reasons.get(progress.ended_by or "", f"it reached its limit of {progress.ended_by}")
    samples = any(network.samples for network in policies_in(run.policy))
    way = " The policy plays by sampling." if samples else ""
    return (
        f"{type(config.algorithm).__name__} ended after {progress.seconds:.0f} s and "
        f"{progress.frames:,} frames, as {reason}.{way}"
    )


def _loop(
    config: TrainConfig, trainer: Trainer, followers: Followers, tracker: RunTracker, log: Log
) -> None:
    """Collect, learn, validate, save and call back, until the run is over or interrupted."""
    progress = tracker.progress
    bar = ProgressBar(config.progress, progress.frames, tracker.share_done)
    has_settled = tracker.had_settled
    with deferred_signals() as signals, closing(bar):
        if trainer.normalizer.is_used and not progress.frames:
            followers.order_batch(progress=None)
            followers.add_theirs(frames_in(trainer.collect()), trainer.episode_stats.take())
            trainer.normalizer.calibrate()

        while not (tracker.finished or has_settled or signals or followers.signals):
            # Only here, so that the weights are used and saved with the scaling that they learned.
            trainer.normalizer.update()
            followers.order_batch(tracker.share_done)
            batch = trainer.collect()
            learned = trainer.learn(batch, tracker.share_done)
            frames, episodes = followers.add_theirs(frames_in(batch), trainer.episode_stats.take())
            metrics = _train_metrics(trainer.learner, learned, episodes)

            tracker.advance(frames)
            if tracker.validation_is_due:
                metrics |= tracker.validate()
                trainer.reseed_after_validation(_env_seed(config.seed, progress.frames))

            metrics["seconds"] = progress.seconds
            if tracker.validation_is_due or tracker.finished:
                metrics |= trainer.clock.shares()
            log.write(progress.frames, metrics)  # before the save, so that no row can be missing
            has_settled = tracker.has_settled
            progress.ended_by = tracker.limit_reached or ("patience" if has_settled else None)
            if tracker.save_is_due:
                tracker.save()

            bar.show(progress.frames, tracker.share_done, metrics)
            if config.callback and config.callback(progress.frames, metrics, trainer.policy):
                if config.validates and not tracker.validation_is_due:  # they may be the best
                    log.write(progress.frames, tracker.validate())
                if "time/env" not in metrics:
                    log.write(progress.frames, trainer.clock.shares())
                progress.ended_by = "callback"
                tracker.save()
                return

        if signals or followers.signals:
            tracker.save()
            signals += followers.signals
        else:
            _require_learning(config, progress.frames)


def _require_learning(config: TrainConfig, frames: int) -> None:
    if frames < config.algorithm.warmup_frames:
        raise InputError(
            f"Nothing is learned in {frames} frames, which are fewer than the algorithm's "
            f"warmup_frames of {config.algorithm.warmup_frames}. Lower those, or raise "
            f"{'frames' if config.seconds is None else 'seconds'}."
        )


def _train_metrics(
    learner: Learner, learned: dict[str, float], episodes: Evaluation
) -> dict[str, float]:
    """The learner's metrics, and the means of the episodes that ended in the batch."""
    means = means_of(episodes, learner.metric_names | learned.keys())
    if taken := sorted(learned.keys() & means.keys()):
        raise InputError(f"The algorithm reports {taken}, as the episodes do. Use other names.")
    return {f"train/{name}": value for name, value in (learned | means).items()}


def _follow_launched(
    config: TrainConfig, passed: Collection[str], peers: Peers, cleanup: ExitStack
) -> Run:
    held_out = config.held_out if config.holds_out else 0  # only learner 0 reads validation's own
    config = with_instances(replace(config, validation_instances=None, held_out=held_out))
    config = with_held_out(with_chosen_sizes(with_checked_names(config), passed))
    if (run := follow(config, peers, cleanup)) is None:
        raise LearnerLostError("Learner 0 ended the run early, and says why.")
    return run


def _env_seed(seed: int, frames: int) -> int:
    return (seed + 7919 * frames) % SEED_LIMIT
