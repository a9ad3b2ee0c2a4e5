"""Track a run: how far it has come, which weights are the best, and its checkpoints."""

from __future__ import annotations

import copy
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from torchrl.envs import EnvBase
from tqdm import tqdm

from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.instances import InstanceList
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.inference.evaluation import evaluate
from graphrl.runs.checkpoint import (
    Checkpoint,
    add_prefix,
    capture,
    load_weights,
    restore,
    strip_prefix,
    weights_of,
)
from graphrl.runs.folder import Log, Metrics
from graphrl.runs.loading import Run
from graphrl.runs.record import record_of
from graphrl.runs.resuming import require_same_training
from graphrl.runs.train_config import TrainConfig
from graphrl.settings import require_known
from graphrl.storage.files import malformed
from graphrl.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 10


@dataclass
class Progress:
    """How far a run has come. The header of its last checkpoint has the same names.

    Attributes:
        best_score: the metric that ``best`` names, negated if less is better. It is None until a
            validation has scored the best weights.
    """

    frames: int = 0
    seconds: float = 0.0
    best_frames: int = 0
    best_score: float | None = None


class RunTracker:
    """Counts a run's frames and seconds, validates, and saves its latest and its best weights.

    ``last.safetensors`` alone holds all that resuming needs, so one atomic write commits a state.

    Attributes:
        validation_is_due: whether the last :meth:`advance` reached the time for a validation.
    """

    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self._config, self._trainer, self.learner = config, trainer, trainer.learner
        self._sign = -1 if config.best.startswith("-") else 1
        self._metric = config.best.removeprefix("-").removeprefix("validation/")
        self._judged_by = [config.best, config.validation_steps]
        stats = trainer.episode_stats
        if config.validation is not None:
            stats = _check_validation_env(config, config.validation, trainer.env_schema)
        require_known(self._metric, stats.metric_names(), "metric for best:")
        self._instances = _validation_instances(config) if config.validations else None

        policy = self.learner.policy
        self.record = record_of(config, trainer.env_schema, policy, trainer.actors, trainer.fixed)
        self.progress, self._best_weights = Progress(), copy.deepcopy(policy.state_dict())
        self.validation_is_due = False
        self._logged: Metrics = {}
        self._started, self._next_save = time.monotonic(), -math.inf

    def resume(self, stored: Checkpoint) -> None:
        """Load the last checkpoint. Score its best weights again if validation has changed."""
        require_same_training(stored, self.record, self._config)
        header, policy = stored.header, self.learner.policy
        state = stored.learner_state(self.learner)
        load_weights(self.learner, strip_prefix("learner", state))
        with malformed(self._config.folder):
            restore(self.learner, header["extra_state"], state)
            self.progress = Progress(**{name: header[name] for name in vars(self.progress)})
            self._best_weights = copy.deepcopy(stored.weights("best", policy))
        for key in ("init", "fixed"):  # a config names where they first came from
            self.record.config[key] = stored.config[key]
        is_outdated = header["best_judged_by"] != self._judged_by
        if is_outdated and self.progress.best_score is not None and self._config.validations:
            latest = copy.deepcopy(policy.state_dict())
            policy.load_state_dict(self._best_weights)
            self.progress.best_score = self._score(self._validate())
            policy.load_state_dict(latest)

    def start(self) -> Log:
        """Drop the results that came after the checkpoint, open the log, and start the clock."""
        config, progress = self._config, self.progress
        if config.folder is not None and progress.frames:
            self._save_best(config.folder)
        log = Log(config.logger, config.folder, self.record.config, progress.frames)
        self._logged, self._started = log.metrics, time.monotonic() - progress.seconds
        return log

    def advance(self, frames: int) -> None:
        """Count the frames of a batch, and the time that has passed."""
        count = self._config.validations
        next_due = int(self._parts_done(count)) + 1
        self.progress.frames += frames
        self.progress.seconds = time.monotonic() - self._started
        self.validation_is_due = count > 0 and self._parts_done(count) >= min(next_due, count)

    def _parts_done(self, parts: int) -> float:
        """How many of so many equal parts of the run are over, by frames or by time."""
        config, progress = self._config, self.progress
        by_frames = progress.frames * parts / config.frames if config.frames else 0
        by_time = progress.seconds / config.seconds * parts if config.seconds else 0
        return max(by_frames, by_time)

    @property
    def finished(self) -> bool:
        return self._parts_done(1) >= 1

    @property
    def share_done(self) -> float:
        return min(self._parts_done(1), 1)

    def validate(self) -> dict[str, float]:
        """Validate, keep the weights if they are the best so far, and return the metrics."""
        means = self._validate()
        score = self._score(means)
        if score is not None and _is_no_worse(score, self.progress.best_score):
            self._keep_as_best(score)
        self.progress.seconds = time.monotonic() - self._started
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
        self._best_weights = copy.deepcopy(self.learner.policy.state_dict())
        self.progress.best_score, self.progress.best_frames = score, self.progress.frames

    @property
    def save_is_due(self) -> bool:
        improved = self.progress.best_frames == self.progress.frames
        return improved or self.finished or time.monotonic() > self._next_save

    def save(self) -> None:
        progress, folder = self.progress, self._config.folder
        unvalidated = progress.best_frames < progress.frames and not self._config.validations
        if unvalidated or progress.best_score is None:  # the latest are the best that we know of
            self._keep_as_best(None)
        started = time.monotonic()
        if folder is not None:
            self._save_last(folder)
            self._save_best(folder)
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def _save_last(self, folder: Path) -> None:
        extra_state, tensors = capture(self.learner)
        tensors |= add_prefix("policy", self.learner.policy.state_dict())
        tensors |= add_prefix("learner", weights_of(self.learner))
        tensors |= add_prefix("best", self._best_weights)
        header = {"extra_state": extra_state, "best_judged_by": self._judged_by}
        self.record.write(folder / "last.safetensors", tensors, **vars(self.progress), **header)

    def _save_best(self, folder: Path) -> None:
        tensors, frames = add_prefix("policy", self._best_weights), self.progress.best_frames
        self.record.write(folder / "best.safetensors", tensors, frames=frames)

    def result(self) -> Run:
        """The run, with its best weights."""
        self.learner.policy.load_state_dict(self._best_weights)
        policy, frames = self._trainer.policy.eval(), self.progress.best_frames
        weights = {name: weight.detach() for name, weight in weights_of(self.learner).items()}
        return Run(policy, self.record.config, self._logged, frames, self._config.folder, weights)


def _is_no_worse(score: float, best: float | None) -> bool:
    """Rewards are float32, so equal returns may differ in their last digits."""
    return best is None or score >= best or math.isclose(score, best, rel_tol=1e-7)


def _validation_instances(config: TrainConfig) -> InstanceList | None:
    """What every validation plays; None for episodes that the env makes up."""
    source = config.source("validation_instances")
    if isinstance(source, InstanceList):
        return source
    if source is None and config.validation is None:
        source = config.source("instances")
    return None if source is None else source.sample(config.validation_episodes, config.seed + 1)


def _check_validation_env(
    config: TrainConfig, validation: Callable[..., EnvBase], env_schema: EnvSchema
) -> EpisodeStats:
    """Make all checks on one sample of it. Returns the statistics that its episodes will have."""
    with seeded(0), vectorized(validation, 1) as sample:
        try:
            require_fit(env_schema, EnvSchema.of(sample), "The policy", exact=True)
        except InputError as error:
            raise InputError(
                f"The validation env must have the same fields and actions as the env. {error}"
            ) from None
        lacks_instances = config.instances is not None and config.validation_instances is None
        if lacks_instances and config.validations:
            try:
                sample.reset()
            except Exception as error:
                error.add_note("The validation env got no instance. Pass validation_instances.")
                raise
        return EpisodeStats(sample)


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
