"""Decides when to validate and save, and which weights are the best."""

from __future__ import annotations

import copy
import math
import time
from pathlib import Path

from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.inference.evaluation import evaluate
from graphrl.runs.loading import Run
from graphrl.runs.logs import Log
from graphrl.runs.record import Record
from graphrl.runs.state import weights_of
from graphrl.runs.train_config import Settings, TrainConfig
from graphrl.runs.writer import Progress, RunWriter
from graphrl.settings import require_known
from graphrl.training.inputs import validation_instances
from graphrl.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 10


def _is_no_worse(score: float, best: float | None) -> bool:
    """Rewards are float32, so equal returns may differ in their last digits."""
    return best is None or score >= best or math.isclose(score, best, rel_tol=1e-7)


class Keeper:
    def __init__(self, config: TrainConfig, trainer: Trainer, folder: Path | None) -> None:
        self.config, self.learner, self._trainer = config, trainer.learner, trainer
        record = Record.of(config, trainer.env_schema, trainer.fixed)
        self.writer = RunWriter(config, record, folder)
        self.progress = Progress(copy.deepcopy(self.learner.policy.state_dict()))
        self._next_save = -math.inf
        self._instances = validation_instances(config) if config.validations else None
        self._sign = -1 if config.best.startswith("-") else 1
        self._metric = config.best.removeprefix("-").removeprefix("validation/")
        if config.best != Settings.best:
            self._require_metric()

    def _require_metric(self) -> None:
        config = self.config
        if not config.validations:
            raise InputError(f"best={config.best!r} is a metric of validation, and there is none.")
        with seeded(0), vectorized(config.validation or config.env, 1) as env:
            require_known(self._metric, EpisodeStats(env).metric_names(), "metric for best:")

    def resume(self) -> None:
        progress, policy = self.progress, self.learner.policy
        outdated = self.writer.resume(self.learner, progress)
        if outdated and progress.best_score is not None and self.config.validations:
            latest = copy.deepcopy(policy.state_dict())
            policy.load_state_dict(progress.best_weights)
            progress.best_score = self._score(self._validate())
            policy.load_state_dict(latest)

    def _validate(self) -> dict[str, float]:
        config = self.config
        return evaluate(
            self._trainer.policy,
            config.validation or config.env,
            episodes=config.validation_episodes,
            seed=config.seed + 1,
            max_steps=config.validation_steps,
            instances=self._instances,
        ).means()

    def _score(self, means: dict[str, float]) -> float | None:
        """None if there is no value, as for a group of which no agent came."""
        value = means.get(self._metric, math.nan)
        if self._metric == "return" and self.config.fixed:  # an opponent's gain is no merit
            names = [group.prefixed("return") for group in self._trainer.learning]
            if own := [means[name] for name in names if name in means]:
                value = sum(own)
        return None if math.isnan(value) else self._sign * value

    def start(self) -> Log:
        self._log = self.writer.start(self.progress)
        self._started = time.monotonic() - self.progress.seconds
        return self._log

    def _parts_done(self, parts: int) -> int:
        """How many of so many equal parts of the run are over, by frames or by time."""
        config, progress = self.config, self.progress
        by_frames = progress.frames * parts // int(config.frames) if config.frames else 0
        by_time = int(progress.seconds * parts / config.seconds) if config.seconds else 0
        return max(by_frames, by_time)

    @property
    def finished(self) -> bool:
        return self._parts_done(1) >= 1

    @property
    def share_done(self) -> float:
        config, progress = self.config, self.progress
        by_frames = progress.frames / config.frames if config.frames else 0
        by_time = progress.seconds / config.seconds if config.seconds else 0
        return min(max(by_frames, by_time), 1)

    def record(self, frames: int, trained: dict[str, float]) -> dict[str, float]:
        """Take note of ``frames`` more frames, and return their metrics."""
        progress, count = self.progress, self.config.validations
        validations_before = self._parts_done(count)
        progress.frames += frames
        progress.seconds = time.monotonic() - self._started
        metrics = {f"train/{key}": value for key, value in trained.items()}
        if count and (self.finished or self._parts_done(count) > validations_before):
            metrics |= self._compete()
        metrics["seconds"] = progress.seconds
        self._log.write(progress.frames, metrics)  # before the save, so that no row can be missing
        improved = progress.best_frames == progress.frames
        if improved or self.finished or time.monotonic() > self._next_save:
            self.save()
        return metrics

    def stop(self, latest: dict[str, float]) -> None:
        """End the run early. The last weights, whose metrics are ``latest``, may be the best."""
        if self.config.validations and "validation/return" not in latest:
            self._log.write(self.progress.frames, self._compete())
        self.save()

    def _compete(self) -> dict[str, float]:
        """Validate, keep the weights if they are the best so far, and return the metrics."""
        progress, means = self.progress, self._validate()
        score = self._score(means)
        if score is not None and _is_no_worse(score, progress.best_score):
            self._keep_as_best(score)
        progress.seconds = time.monotonic() - self._started
        return {f"validation/{key}": value for key, value in means.items()}

    def _keep_as_best(self, score: float | None) -> None:
        progress = self.progress
        progress.best_weights = copy.deepcopy(self.learner.policy.state_dict())
        progress.best_score, progress.best_frames = score, progress.frames

    def save(self) -> None:
        progress = self.progress
        unvalidated = progress.best_frames < progress.frames and not self.config.validations
        if unvalidated or progress.best_score is None:  # the latest are the best that we know of
            self._keep_as_best(None)
        started = time.monotonic()
        self.writer.save(self.learner, progress)
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def result(self) -> Run:
        self.learner.policy.load_state_dict(self.progress.best_weights)
        policy, writer = self._trainer.policy, self.writer
        frames = self.progress.best_frames
        run = Run(policy.eval(), writer.record.config, self._log.metrics, frames, writer.folder)
        run._learner_weights.update(
            {k: own.detach() for k, own in weights_of(self.learner).items()}
        )
        return run
