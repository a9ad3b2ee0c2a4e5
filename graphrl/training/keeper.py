"""Validates, logs and saves as training goes on."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from graphrl.actions.as_json import dump_env_schema
from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
from graphrl.inference.episode_stats import Evaluation
from graphrl.inference.evaluation import evaluate
from graphrl.runs.agreement import (
    Fingerprints,
    require_same_fingerprints,
    require_same_settings,
)
from graphrl.runs.folder import begin
from graphrl.runs.loading import Run, as_setting
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.record import Log
from graphrl.runs.state import add_prefix, capture, load_weights, restore, strip_prefix, weights_of
from graphrl.storage.files import malformed, write_file

SECONDS_BETWEEN_SAVES = 10


class Keeper:
    """``last`` alone holds all that resuming needs, so one atomic write commits a state."""

    def __init__(
        self,
        learner: Learner,
        env_schema: EnvSchema,
        config: dict[str, Any],
        folder: Path | None,
        validation: Callable[..., EnvBase],
        fingerprints: Fingerprints | None = None,
    ) -> None:
        self.learner, self.config, self.folder = learner, config, folder
        self.frames = 0
        self._fingerprints = fingerprints or {}
        self._env_schema, self._validation = dump_env_schema(env_schema), validation
        self._best = copy.deepcopy(learner.policy.state_dict())
        self._best_return: float | None = None
        self._best_frames, self._seconds, self._next_save = 0, 0.0, -math.inf

    def resume(self, defaults: dict[str, Any]) -> None:
        """Take up the last checkpoint, if the run got that far."""
        assert self.folder is not None
        path = self.folder / "last.safetensors"
        if not path.exists():
            if (self.folder / "best.safetensors").exists():
                raise FileNotFoundError(f"{path} is missing, and resuming needs it.")
            return
        stored = read_checkpoint(path)
        header, tensors = stored.header, stored.tensors
        with malformed(path):
            config, env_schema, fingerprints = (
                header["config"],
                header["layout"],
                header["fingerprints"],
            )
        require_same_settings(config, self.config, defaults)
        require_same_fingerprints(fingerprints, self._fingerprints)
        if env_schema != as_setting(self._env_schema):
            raise InputError("The run was trained on an env with other fields or actions.")
        weights = stored.complete(strip_prefix("learner", tensors), weights_of(self.learner))
        load_weights(self.learner, weights)
        with malformed(path):
            restore(self.learner, header["replay"], tensors)
            self._best = copy.deepcopy(stored.complete(strip_prefix("best", tensors), self._best))
            self.frames, self._seconds = header["frames"], header["seconds"]
            self._best_return, self._best_frames = header["best_return"], header["best_frames"]
        # Version 1, which has no fingerprints, validated on other episodes.
        rescore = (
            fingerprints is None or config["validation_steps"] != self.config["validation_steps"]
        )
        if rescore and self._best_return is not None and self.config["validations"]:
            policy = self.learner.policy
            latest = copy.deepcopy(policy.state_dict())
            policy.load_state_dict(self._best)
            self._best_return = self._validate().mean_return
            policy.load_state_dict(latest)

    def _validate(self) -> Evaluation:
        return evaluate(
            self.learner.policy,
            self._validation,
            episodes=self.config["validation_episodes"],
            seed=self.config["seed"] + 1,
            max_steps=self.config.get("validation_steps"),
        )

    def start(self) -> Log:
        earlier = {} if self.folder is None else begin(self.folder, self.config, self.frames)
        if self.frames:
            self._save_best()
        self._log = Log(self.config["logger"], self.folder, self.config, earlier)
        self._started = time.monotonic() - self._seconds
        return self._log

    @property
    def finished(self) -> bool:
        return self.frames >= int(self.config["frames"])

    def record(self, frames: int, trained: dict[str, float]) -> dict[str, float]:
        """Take note of ``frames`` more frames, and return their metrics."""
        config, before = self.config, self.frames
        self.frames += frames
        metrics = {f"train/{key}": value for key, value in trained.items()}
        count, total = config["validations"], config["frames"]
        improved = False
        if count and (self.finished or self.frames * count // total > before * count // total):
            result = self._validate()
            metrics |= {f"validation/{key}": value for key, value in result.means().items()}
            if improved := self._best_return is None or result.mean_return >= self._best_return:
                self._best_return = result.mean_return
                self._keep_best()
        metrics["seconds"] = self._seconds = time.monotonic() - self._started
        self._log.write(self.frames, metrics)  # before the save, so that no row can be missing
        if improved or self.finished or time.monotonic() > self._next_save:
            self.save()
        return metrics

    def _keep_best(self) -> None:
        self._best, self._best_frames = copy.deepcopy(self.learner.policy.state_dict()), self.frames

    def save(self) -> None:
        if self._best_frames < self.frames and not self.config["validations"]:
            self._best_return = None
        if self._best_return is None:  # without a validation, the latest are the best we know of
            self._keep_best()
        if self.folder is None:
            return
        started = time.monotonic()
        replay, tensors = capture(self.learner)
        tensors |= add_prefix("policy", self.learner.policy.state_dict())
        tensors |= add_prefix("learner", weights_of(self.learner)) | add_prefix("best", self._best)
        progress = {"best_return": self._best_return, "best_frames": self._best_frames}
        self._write("last", self.frames, tensors, replay=replay, seconds=self._seconds, **progress)
        self._save_best()
        # A large replay buffer is saved less often, so that saving takes a twentieth of the time.
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, 20 * (now - started))

    def _save_best(self) -> None:
        self._write("best", self._best_frames, add_prefix("policy", self._best))

    def _write(self, name: str, frames: int, tensors: Any, **more: Any) -> None:
        assert self.folder is not None
        header = {"config": self.config, "layout": self._env_schema, "frames": frames, **more}
        header["fingerprints"] = self._fingerprints
        write_file(self.folder / f"{name}.safetensors", "checkpoint", header, tensors)

    def result(self) -> Run:
        self.learner.policy.load_state_dict(self._best)
        return Run(
            self.learner.policy.eval(),
            self.config,
            self._log.metrics,
            self._best_frames,
            self.folder,
        )
