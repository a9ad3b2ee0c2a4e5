"""Decides when to validate and save, and which weights are the best."""

from __future__ import annotations

import copy
import math
import time

from graphrl.algorithms.base import Learner
from graphrl.inference.episode_stats import Evaluation
from graphrl.inference.evaluation import evaluate
from graphrl.runs.loading import Run
from graphrl.runs.logs import Log
from graphrl.runs.train_config import TrainConfig
from graphrl.runs.writer import Progress, RunWriter

SECONDS_BETWEEN_SAVES = 10


class Keeper:
    def __init__(self, config: TrainConfig, learner: Learner, writer: RunWriter) -> None:
        self.config, self.learner, self.writer = config, learner, writer
        self.progress = Progress(copy.deepcopy(learner.policy.state_dict()))
        self._next_save = -math.inf

    def resume(self) -> None:
        progress, policy = self.progress, self.learner.policy
        outdated = self.writer.resume(self.learner, progress)
        if outdated and progress.best_return is not None and self.config.validations:
            latest = copy.deepcopy(policy.state_dict())
            policy.load_state_dict(progress.best_weights)
            progress.best_return = self._validate().mean_return
            policy.load_state_dict(latest)

    def _validate(self) -> Evaluation:
        config = self.config
        return evaluate(
            self.learner.policy,
            config.validation or config.env,
            episodes=config.validation_episodes,
            seed=config.seed + 1,
            max_steps=config.validation_steps,
        )

    def start(self) -> Log:
        self._log = self.writer.start(self.progress)
        self._started = time.monotonic() - self.progress.seconds
        return self._log

    @property
    def finished(self) -> bool:
        return self.progress.frames >= int(self.config.frames)

    def record(self, frames: int, trained: dict[str, float]) -> dict[str, float]:
        """Take note of ``frames`` more frames, and return their metrics."""
        progress, count, total = self.progress, self.config.validations, self.config.frames
        validations_before = progress.frames * count // total
        progress.frames += frames
        metrics = {f"train/{key}": value for key, value in trained.items()}
        improved = False
        if count and (self.finished or progress.frames * count // total > validations_before):
            result = self._validate()
            metrics |= {f"validation/{key}": value for key, value in result.means().items()}
            improved = progress.best_return is None or result.mean_return >= progress.best_return
            if improved:
                self._keep_as_best(result.mean_return)
        metrics["seconds"] = progress.seconds = time.monotonic() - self._started
        self._log.write(progress.frames, metrics)  # before the save, so that no row can be missing
        if improved or self.finished or time.monotonic() > self._next_save:
            self.save()
        return metrics

    def _keep_as_best(self, mean_return: float | None) -> None:
        progress = self.progress
        progress.best_weights = copy.deepcopy(self.learner.policy.state_dict())
        progress.best_return, progress.best_frames = mean_return, progress.frames

    def save(self) -> None:
        progress = self.progress
        unvalidated = progress.best_frames < progress.frames and not self.config.validations
        if unvalidated or progress.best_return is None:  # the latest are the best that we know of
            self._keep_as_best(None)
        started = time.monotonic()
        self.writer.save(self.learner, progress)
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def result(self) -> Run:
        policy, writer = self.learner.policy, self.writer
        policy.load_state_dict(self.progress.best_weights)
        frames = self.progress.best_frames
        return Run(policy.eval(), writer.record.config, self._log.metrics, frames, writer.folder)
