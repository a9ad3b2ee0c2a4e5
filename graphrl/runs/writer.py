"""Write a run as it trains, and take it up again."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
from graphrl.runs.agreement import require_same_fingerprints, require_same_settings
from graphrl.runs.algorithm_section import refuse_own_loop
from graphrl.runs.folder import begin
from graphrl.runs.logs import Log
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import as_setting
from graphrl.runs.record import Record, default_settings
from graphrl.runs.state import (
    Tensors,
    add_prefix,
    capture,
    load_weights,
    restore,
    strip_prefix,
    weights_of,
)
from graphrl.runs.train_config import Settings, TrainConfig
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

    def resume(self, learner: Learner, progress: Progress) -> bool:
        """Load the last checkpoint into both, if the run got that far.

        Returns whether its best score comes from another metric or other episodes than this run's.
        """
        assert self.folder is not None
        path = self.folder / "last.safetensors"
        if not path.exists():
            if (self.folder / "best.safetensors").exists():
                raise FileNotFoundError(f"{path} is missing, and resuming needs it.")
            return False
        stored = read_checkpoint(path)
        header, tensors = stored.header, stored.tensors
        with malformed(path):
            earlier = Record(header["config"], header["layout"], header["fingerprints"])
        refuse_own_loop(earlier.config["algorithm"])
        require_same_settings(earlier.config, self.record.config, default_settings(self._config))
        require_same_fingerprints(earlier.fingerprints, self.record.fingerprints or {})
        if earlier.env_schema != as_setting(self.record.env_schema):
            raise InputError("The run was trained on an env with other fields or actions.")
        weights = stored.complete(strip_prefix("learner", tensors), weights_of(learner))
        load_weights(learner, weights)
        with malformed(path):
            restore(learner, header["replay"], tensors)
            best = stored.complete(strip_prefix("best", tensors), progress.best_weights)
            progress.best_weights = copy.deepcopy(best)
            progress.best_score = header["best_return"]
            progress.best_frames = header["best_frames"]
            progress.frames, progress.seconds = header["frames"], header["seconds"]
        self.record.config["init"] = earlier.config.get("init")
        if earlier.config.get("best", Settings.best) != self._config.best:
            return True
        if earlier.fingerprints is None:  # version 1, which validated on other episodes
            return True
        return bool(earlier.config["validation_steps"] != self._config.validation_steps)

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
            "replay": extra_state,
            "seconds": progress.seconds,
            "best_return": progress.best_score,
            "best_frames": progress.best_frames,
        }
        self.record.write(self.folder / "last.safetensors", tensors, header)
        self._save_best(self.folder, progress)

    def _save_best(self, folder: Path, progress: Progress) -> None:
        tensors = add_prefix("policy", progress.best_weights)
        self.record.write(folder / "best.safetensors", tensors, {"frames": progress.best_frames})
