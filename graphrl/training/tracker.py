"""Track a run: how far it has come, which weights are the best, and its checkpoints."""

from __future__ import annotations

import copy
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphrl.errors import NotLearnedWarning
from graphrl.inference.episode_stats import Evaluation
from graphrl.policy.gnn.encoder import encoder_defaults
from graphrl.progress import progress_bar
from graphrl.runs.checkpoint import (
    Checkpoint,
    Tensors,
    add_prefix,
    capture,
    load_weights,
    restore,
    strip_prefix,
    weights_of,
)
from graphrl.runs.folder import Log
from graphrl.runs.loading import Run
from graphrl.runs.probe import make_probe, require_same_outputs
from graphrl.runs.record import has_code, record_of
from graphrl.runs.resuming import require_same_training
from graphrl.runs.train_config import TrainConfig
from graphrl.storage.files import malformed
from graphrl.training.clock import Clock
from graphrl.training.diagnosis import is_rising, likeliest_cause
from graphrl.training.trainer import Trainer
from graphrl.training.validation import Validator

SECONDS_BETWEEN_SAVES = 10
_VALIDATIONS = 10
_MOST_TIME_VALIDATING, _MOST_FRAMES_VALIDATING = 0.07, 0.04  # the last validation comes on top


@dataclass
class Progress:
    """How far a run has come. The header of its last checkpoint has the same names.

    Attributes:
        best_score: the metric that ``best`` names, negated if less is better. It is None until a
            validation has scored the best weights.
        ended_by: as in :class:`Run`.
    """

    frames: int = 0
    seconds: float = 0.0
    instances_drawn: int = 0
    best_frames: int = 0
    best_score: float | None = None
    ended_by: str | None = None


@dataclass(frozen=True)
class _Validated:
    weights: Tensors
    frames: int
    result: Evaluation


class RunTracker:
    """Counts a run's frames and seconds, validates, and saves its latest and its best weights.

    ``last.safetensors`` alone holds all that resuming needs, so one atomic write commits a state.

    Attributes:
        validation_is_due: whether the last :meth:`advance` reached the time for a validation.
        had_settled: whether it resumes a run that has ended by its patience, with the same limits.
    """

    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self._config, self._trainer, self.learner = config, trainer, trainer.learner
        self._validator = Validator(config, trainer)
        policy = self.learner.policy
        with encoder_defaults(trainer.form.encoder_defaults):
            self.record = record_of(
                config, trainer.env_schema, policy, trainer.actors, trainer.fixed
            )
        self.record.header["encoder_defaults"] = trainer.form.encoder_defaults
        self.progress, self._best_weights = Progress(), self._copy_weights()
        self._highest: _Validated | None = None
        self.had_settled = False
        self.validation_is_due, self._without_gain = False, 0
        self._log = Log("csv", None, {}, 0)
        self._started, self._next_save = time.monotonic(), -math.inf

    def resume(self, stored: Checkpoint | None) -> None:
        """Load the last checkpoint, if there is one."""
        if stored is None:
            return
        require_same_training(stored, self.record, self._config)
        header, state = stored.header, stored.learner_state(self.learner)
        load_weights(self.learner, strip_prefix("learner", state))
        require_same_outputs(self._trainer.actors.values(), stored.tensors, self._config.folder)
        with malformed(self._config.folder):
            restore(self.learner, header["extra_state"], state)
            if self._trainer.self_play is not None:
                self._trainer.self_play.load_state(strip_prefix("pool", stored.tensors))
            self.progress = Progress(**{name: header[name] for name in vars(self.progress)})
            self._best_weights = copy.deepcopy(stored.weights("best", self.learner.policy))
        for key in ("init", "fixed"):  # a config names where they first came from
            self.record.config[key] = stored.config[key]
        limits = ("frames", "seconds", "patience")
        are_same = all(stored.config[key] == self.record.config[key] for key in limits)
        self.had_settled = are_same and self.progress.ended_by == "patience"

    def start(self) -> Log:
        """Open the log, start the clock, and validate the trained weights that the run starts with.

        Results that came after the checkpoint are dropped.
        """
        config, progress = self._config, self.progress
        if config.folder is not None and progress.frames:
            self._save_best(config.folder)
        self._started = time.monotonic() - progress.seconds
        self._trainer.clock = Clock()
        metrics = {}
        if config.validates and config.init is not None:
            metrics = self.validate()
        elif config.validates and progress.best_score is not None and not self.finished:
            with self._holding(self._best_weights):
                self._judge(progress.best_frames)
        self._log = Log(config.logger, config.folder, self.record.config, progress.frames)
        if metrics:
            self._log.write(0, metrics)
        return self._log

    def advance(self, frames: int) -> None:
        """Count the frames of a batch, and the time that has passed."""
        count = _VALIDATIONS if self._config.validations is None else self._config.validations
        next_due = int(self._parts_done(count)) + 1
        self.progress.frames += frames
        self.progress.instances_drawn = self._trainer.share.drawn
        self.progress.seconds = time.monotonic() - self._started
        self.progress.ended_by = self.limit_reached
        self.validation_is_due = count > 0 and self._parts_done(count) >= min(next_due, count)
        self.validation_is_due &= self.finished or self._can_afford_validation

    @property
    def _can_afford_validation(self) -> bool:
        """A run of so many frames does not go by the clock, so that its seed repeats it."""
        if self._config.seconds is not None:
            return self._trainer.clock.shares()["time/validation"] <= _MOST_TIME_VALIDATING
        allowed = _MOST_FRAMES_VALIDATING * self.progress.frames
        return self._config.validations is not None or self._validator.frames <= allowed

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
    def limit_reached(self) -> str | None:
        if self._config.frames and self.progress.frames >= self._config.frames:
            return "frames"
        return "seconds" if self.finished else None

    @property
    def share_done(self) -> float:
        return min(self._parts_done(1), 1)

    def validate(self) -> dict[str, float]:
        """Validate, choose the best weights anew, and return the metrics."""
        means = self._judge(self.progress.frames).means() | self._validator.standings
        self.progress.seconds = time.monotonic() - self._started
        return {f"validation/{name}": value for name, value in means.items()}

    def _judge(self, frames: int) -> Evaluation:
        """The policy's weights are the best, unless those that scored highest are clearly better.

        The highest of several noisy scores is mostly luck, and later weights have learned more.
        """
        validator, highest = self._validator, self._highest
        with self._trainer.clock.timing("validation"):
            result = validator.play(self._log.metrics)
        best = _Validated(self._copy_weights(), frames, result)
        lead = -math.inf if highest is None else validator.lead(highest.result, result)
        self._without_gain = 0 if lead < 0 else self._without_gain + 1
        if highest is None or lead <= 0:
            self._highest = best
        elif validator.beats(highest.result, result):
            best = highest
        self._best_weights, self.progress.best_frames = best.weights, best.frames
        self.progress.best_score = validator.score(best.result)
        return result

    @property
    def has_settled(self) -> bool:
        """Whether it has learned, and neither validation nor training shows any more gain."""
        patience = self._config.patience
        if not (self.validation_is_due and patience and self._without_gain >= patience):
            return False
        return not (is_rising(self._log.metrics) or self._costs_over_limits) and self._has_learned

    @property
    def _has_learned(self) -> bool:
        highest, validator = self._highest, self._validator
        return highest is not None and validator.beats(highest.result, validator.random)

    @property
    def _costs_over_limits(self) -> dict[str, float]:
        """Those of the best weights in validation or, without any, of the latest episodes."""
        if self._highest is not None:
            return self._validator.costs_over_limits(self._highest.result)
        logged = {
            name: self._log.metrics.get(f"train/costs/{name}", []) for name in self._config.limits
        }
        latest = {name: [cost for _, cost in rows[-3:]] for name, rows in logged.items()}
        return self._validator.costs_over_limits(Evaluation(costs=latest))

    def warn_if_nothing_learned(self) -> None:
        if fault := self._limits_fault() or self._learning_fault():
            warnings.warn(fault, NotLearnedWarning, stacklevel=3)

    def _limits_fault(self) -> str | None:
        limits, over = self._config.limits, self._costs_over_limits
        if not over:
            return None
        costs = (f"{name} is {cost:.4g}, against {limits[name]:g}" for name, cost in over.items())
        return (
            "No weights kept within the limits. Of those that the run returns, the cost "
            f"{'; '.join(costs)}. Train for longer, or check that the limits can be met."
        )

    def _learning_fault(self) -> str | None:
        if self._highest is None or self.progress.best_score is None:
            return None
        if not self._validator.can_judge(self._highest.result) or self._has_learned:
            return None
        ours, random, metric = self._highest.result, self._validator.random, self._config.metric
        if any(map(np.any, ours.agent_returns.values())) and not any(ours.returns + random.returns):
            return None  # in a zero-sum game against itself, the return cannot show learning
        scores = [result.means().get(metric, math.nan) for result in (ours, random)]
        cause = likeliest_cause(self._log.metrics)
        if self._validator.lead(ours, random) > 0:
            cause = f"In {len(ours.returns)} validation_episodes, that may be luck. {cause}"
        return (
            f"The policy is not clearly better than random play: its {metric} in validation is "
            f"{scores[0]:.4g}, against {scores[1]:.4g}. {cause}"
        )

    def _copy_weights(self) -> Tensors:
        return copy.deepcopy(self.learner.policy.state_dict())

    @contextmanager
    def _holding(self, weights: Tensors) -> Iterator[None]:
        latest = self._copy_weights()
        self.learner.policy.load_state_dict(weights)
        try:
            yield
        finally:
            self.learner.policy.load_state_dict(latest)

    @property
    def save_is_due(self) -> bool:
        if self._log.is_waiting and self._config.validates and not self.validation_is_due:
            return False  # a fault that only validation shows must not cost the earlier run
        improved = self.progress.best_frames == self.progress.frames
        return improved or bool(self.progress.ended_by) or time.monotonic() > self._next_save

    def save(self) -> None:
        progress, folder = self.progress, self._config.folder
        if self._log.is_waiting and progress.frames < max(self._config.algorithm.warmup_frames, 1):
            return  # untrained weights do not replace an earlier run
        unvalidated = progress.best_frames < progress.frames and not self._config.validates
        if unvalidated or progress.best_score is None:  # the latest are the best that we know of
            self._best_weights = self._copy_weights()
            progress.best_score, progress.best_frames = None, progress.frames
        started = time.monotonic()
        if folder is not None:
            self._save_last(folder)
            self._save_best(folder)
            self._log.take_over_folder()
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def _save_last(self, folder: Path) -> None:
        extra_state, tensors = capture(self.learner)
        tensors |= add_prefix("policy", self.learner.policy.state_dict())
        tensors |= add_prefix("learner", weights_of(self.learner))
        tensors |= add_prefix("best", self._best_weights)
        if self._trainer.self_play is not None:
            tensors |= add_prefix("pool", self._trainer.self_play.state())
        header = {"extra_state": extra_state, **vars(self.progress)}
        self.record.write(folder / "last.safetensors", tensors | self._probe(), **header)

    def _save_best(self, folder: Path) -> None:
        tensors, frames = add_prefix("policy", self._best_weights), self.progress.best_frames
        if has_code(self.record.config):
            with self._holding(self._best_weights):
                tensors |= self._probe()
        self.record.write(
            folder / "best.safetensors", tensors, frames=frames, ended_by=self.progress.ended_by
        )

    def _probe(self) -> Tensors:
        actors, env_schema = self._trainer.actors.values(), self._trainer.env_schema
        return make_probe(actors, env_schema) if has_code(self.record.config) else {}

    def result(self) -> Run:
        """The run, with its best weights."""
        self.learner.policy.load_state_dict(self._best_weights)
        policy, frames = self._trainer.policy.eval(), self.progress.best_frames
        weights = {name: weight.detach() for name, weight in weights_of(self.learner).items()}
        metrics, folder = self._log.metrics, self._config.folder
        return Run(
            policy, self.record.config, metrics, frames, folder, weights, self.progress.ended_by
        )


class ProgressBar:
    def __init__(self, shown: bool, frames: int, done: float) -> None:
        self._bar = progress_bar(shown, initial=done)
        self._first_frames, self._started = frames, time.monotonic()
        self._returns: dict[str, str] = {}

    def show(self, frames: int, done: float, metrics: dict[str, float]) -> None:
        """``done`` is the share of the run, from 0 to 1."""
        if self._bar.disable:
            return
        for name, label in (("train/return", "return"), ("validation/return", "validation")):
            if name in metrics:
                self._returns[label] = f"{label} {metrics[name]:.4g}"
        speed = (frames - self._first_frames) / (time.monotonic() - self._started)
        status = [f"{speed:,.0f} frames/s", *self._returns.values()]
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()
