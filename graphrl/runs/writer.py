"""Write a run as it trains, and take it up again."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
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
from graphrl.runs.folder import begin
from graphrl.runs.logs import Log
from graphrl.runs.record import Record
from graphrl.runs.resuming import require_same_training
from graphrl.runs.train_config import TrainConfig
from graphrl.storage.files import malformed


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        best_score: the metric that ``best`` names, negated if less is better. It is None until a
            validation has scored the best weights.
    """

    best_weights: Tensors
    best_score: float | None = None
    best_frames: int = 0
    frames: int = 0
    seconds: float = 0.0


class RunWriter:
    """``last`` alone holds all that resuming needs, so one atomic write commits a state.

    Without a folder it keeps the metrics in memory, and writes nothing.
    """

    def __init__(self, config: TrainConfig, record: Record, folder: Path | None) -> None:
        if config.logger != "csv" and folder is None:
            raise InputError(f"logger={config.logger!r} needs a run folder: pass out=.")
        self.record, self.folder = record, folder
        self._config = config

    def resume(self, stored: Checkpoint, learner: Learner, progress: Progress) -> bool:
        """Load the last checkpoint into both.

        Returns whether its best score comes from another metric or other episodes than this run's.
        """
        require_same_training(stored, self.record, self._config)
        header, state = stored.header, stored.learner_state(learner)
        load_weights(learner, strip_prefix("learner", state))
        with malformed(self.folder):
            restore(learner, header["extra_state"], state)
            progress.best_weights = copy.deepcopy(stored.weights("best", learner.policy))
            progress.best_score, progress.best_frames = header["best_score"], header["best_frames"]
            progress.frames, progress.seconds = header["frames"], header["seconds"]
        for key in ("init", "fixed"):  # a config names where they first came from
            self.record.config[key] = header["config"][key]
        return bool(header["best_judged_by"] != self._best_judged_by)

    @property
    def _best_judged_by(self) -> list[object]:
        return [self._config.best, self._config.validation_steps]

    def start(self, progress: Progress) -> Log:
        """Drop the results that came after ``progress``, and open the log."""
        earlier = {}
        if self.folder is not None:
            earlier = begin(self.folder, self.record.config, progress.frames)
            if progress.frames:
                self._save_best(self.folder, progress)
        return Log(self._config.logger, self.folder, self.record.config, earlier)

    def save(self, learner: Learner, progress: Progress) -> None:
        if self.folder is None:
            return
        extra_state, tensors = capture(learner)
        tensors |= add_prefix("policy", learner.policy.state_dict())
        tensors |= add_prefix("learner", weights_of(learner))
        tensors |= add_prefix("best", progress.best_weights)
        header: dict[str, Any] = {
            "frames": progress.frames,
            "extra_state": extra_state,
            "seconds": progress.seconds,
            "best_score": progress.best_score,
            "best_judged_by": self._best_judged_by,
            "best_frames": progress.best_frames,
        }
        self.record.write(self.folder / "last.safetensors", tensors, header)
        self._save_best(self.folder, progress)

    def _save_best(self, folder: Path, progress: Progress) -> None:
        tensors = add_prefix("policy", progress.best_weights)
        self.record.write(folder / "best.safetensors", tensors, {"frames": progress.best_frames})
