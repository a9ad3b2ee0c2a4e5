"""Track a run: how far it has come, when to validate and save, and which weights are the best."""

from __future__ import annotations

import copy
import math
import sys
import time

from rich.console import Console
from tqdm import tqdm

from graphrl.inference.evaluation import evaluate
from graphrl.runs.checkpoint import Checkpoint, weights_of
from graphrl.runs.folder import Metrics
from graphrl.runs.loading import Run
from graphrl.runs.logs import Log
from graphrl.runs.record import Record
from graphrl.runs.train_config import TrainConfig
from graphrl.runs.writer import Progress, RunWriter
from graphrl.settings import require_known
from graphrl.training.inputs import check_validation_env, validation_instances
from graphrl.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 10


class RunTracker:
    """Counts a run's frames and seconds, validates, and saves its latest and its best weights.

    Attributes:
        validation_is_due: whether the last :meth:`advance` reached the time for a validation.
    """

    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self._config, self._trainer, self.learner = config, trainer, trainer.learner
        self._sign = -1 if config.best.startswith("-") else 1
        self._metric = config.best.removeprefix("-").removeprefix("validation/")
        stats = trainer.episode_stats
        if config.validation is not None:
            stats = check_validation_env(config, config.validation, trainer.env_schema)
        require_known(self._metric, stats.metric_names(), "metric for best:")
        self._instances = validation_instances(config) if config.validations else None

        record = Record.of(
            config, trainer.env_schema, self.learner.policy, trainer.actors, trainer.fixed
        )
        self.writer = RunWriter(config, record, config.folder)
        self.progress = Progress(copy.deepcopy(self.learner.policy.state_dict()))
        self.validation_is_due = False
        self._logged: Metrics = {}
        self._started, self._next_save = time.monotonic(), -math.inf

    def resume(self, stored: Checkpoint) -> None:
        """Load the last checkpoint. Score its best weights again if validation has changed."""
        progress, policy = self.progress, self.learner.policy
        outdated = self.writer.resume(stored, self.learner, progress)
        if outdated and progress.best_score is not None and self._config.validations:
            latest = copy.deepcopy(policy.state_dict())
            policy.load_state_dict(progress.best_weights)
            progress.best_score = self._score(self._validate())
            policy.load_state_dict(latest)

    def start(self) -> Log:
        """Start the clock, and open the log."""
        log = self.writer.start(self.progress)
        self._logged, self._started = log.metrics, time.monotonic() - self.progress.seconds
        return log

    def advance(self, frames: int) -> None:
        """Count the frames of a batch, and the time that has passed."""
        count = self._config.validations
        before = self._parts_done(count)
        self.progress.frames += frames
        self.progress.seconds = time.monotonic() - self._started
        self.validation_is_due = count > 0 and (self.finished or self._parts_done(count) > before)

    def _parts_done(self, parts: int) -> int:
        """How many of so many equal parts of the run are over, by frames or by time."""
        config, progress = self._config, self.progress
        by_frames = progress.frames * parts // int(config.frames) if config.frames else 0
        by_time = int(progress.seconds * parts / config.seconds) if config.seconds else 0
        return max(by_frames, by_time)

    @property
    def finished(self) -> bool:
        return self._parts_done(1) >= 1

    @property
    def share_done(self) -> float:
        config, progress = self._config, self.progress
        by_frames = progress.frames / config.frames if config.frames else 0
        by_time = progress.seconds / config.seconds if config.seconds else 0
        return min(max(by_frames, by_time), 1)

    def validate(self) -> dict[str, float]:
        """Validate, keep the weights if they are the best so far, and return the metrics."""
        progress, means = self.progress, self._validate()
        score = self._score(means)
        if score is not None and _is_no_worse(score, progress.best_score):
            self._keep_as_best(score)
        progress.seconds = time.monotonic() - self._started
        return {f"validation/{name}": value for name, value in means.items()}

    def _validate(self) -> dict[str, float]:
        config = self._config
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
        if self._metric == "return" and self._config.fixed:  # count only the groups that learn
            names = [group.prefixed("return") for group in self._trainer.learning]
            if returns := [means[name] for name in names if name in means]:
                value = sum(returns)
        return None if math.isnan(value) else self._sign * value

    def _keep_as_best(self, score: float | None) -> None:
        progress = self.progress
        progress.best_weights = copy.deepcopy(self.learner.policy.state_dict())
        progress.best_score, progress.best_frames = score, progress.frames

    @property
    def save_is_due(self) -> bool:
        improved = self.progress.best_frames == self.progress.frames
        return improved or self.finished or time.monotonic() > self._next_save

    def save(self) -> None:
        progress = self.progress
        unvalidated = progress.best_frames < progress.frames and not self._config.validations
        if unvalidated or progress.best_score is None:  # the latest are the best that we know of
            self._keep_as_best(None)
        started = time.monotonic()
        self.writer.save(self.learner, progress)
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def result(self) -> Run:
        """The run, with its best weights."""
        self.learner.policy.load_state_dict(self.progress.best_weights)
        policy, writer = self._trainer.policy, self.writer
        frames = self.progress.best_frames
        weights = {name: weight.detach() for name, weight in weights_of(self.learner).items()}
        return Run(
            policy.eval(), writer.record.config, self._logged, frames, writer.folder, weights
        )


def _is_no_worse(score: float, best: float | None) -> bool:
    """Rewards are float32, so equal returns may differ in their last digits."""
    return best is None or score >= best or math.isclose(score, best, rel_tol=1e-7)


class ProgressBar:
    """Shows only in a terminal or a notebook. Unlike rich's, tqdm's needs no widgets there."""

    def __init__(self, shown: bool, frames: int, done: float) -> None:
        self._bar = None
        if shown and (sys.stderr.isatty() or Console().is_jupyter):
            layout = "{percentage:3.0f}%|{bar}| {remaining} left{postfix}"
            self._bar = tqdm(total=1, initial=done, bar_format=layout, smoothing=0, miniters=0)
        self._first_frames, self._started = frames, time.monotonic()
        self._returns: dict[str, str] = {}

    def show(self, frames: int, done: float, metrics: dict[str, float]) -> None:
        """``done`` is the share of the run, from 0 to 1."""
        if self._bar is None:
            return
        for name, label in (("train/return", "return"), ("validation/return", "validation")):
            if name in metrics:
                self._returns[label] = f"{label} {metrics[name]:.4g}"
        speed = (frames - self._first_frames) / (time.monotonic() - self._started)
        status = [f"{speed:,.0f} frames/s", *self._returns.values()]
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
