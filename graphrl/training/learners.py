"""Data-parallel training: learner 0 decides, validates and writes, and the others follow."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from graphrl.agents.as_json import dump_env_schema
from graphrl.algorithms.peers import Peers
from graphrl.envs.seeding import spawn_seeds
from graphrl.errors import InputError, LearnerLostError
from graphrl.inference.episode_stats import Evaluation, join_results
from graphrl.runs.algorithm_section import dump_algorithm
from graphrl.runs.loading import Run
from graphrl.runs.state import Tensors, capture, load_weights, restore, weights_of
from graphrl.runs.train_config import TrainConfig
from graphrl.training.interrupts import deferred_signals
from graphrl.training.normalizer import Moments
from graphrl.training.trainer import Trainer


@dataclass
class _Start:
    """Only learner 0 reads the run folder and ``init``, so the others need no shared disk.

    Attributes:
        resolved: the settings that came from there.
        shared: what each learner has from its own arguments, and must have alike.
        state: that of the optimisers.
    """

    resolved: dict[str, Any]
    shared: dict[str, Any]
    state: tuple[dict[str, Any], Tensors]
    seed: int


class _Order(NamedTuple):
    """``argument`` is the progress of a step. At the end it is the run's record, if it has one."""

    kind: Literal["measure", "step", "end"]
    weights: Tensors
    argument: Any = None


class _Report(NamedTuple):
    frames: int
    episodes: Evaluation
    moments: Moments
    signals: list[int]


def _shared(config: TrainConfig, trainer: Trainer) -> dict[str, Any]:
    return {
        "algorithm": dump_algorithm(config.algorithm),
        "num_envs": config.num_envs,
        "workers": config.workers,
        "fixed groups": sorted(config.fixed or ()),
        "env's fields and actions": dump_env_schema(trainer.env_schema),
    }


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


class Leader(Trainer):
    """Learner 0. To its owner it is one trainer, with the frames and episodes of all."""

    def __init__(
        self, config: TrainConfig, cleanup: ExitStack, connect: Callable[[], Peers]
    ) -> None:
        super().__init__(config, cleanup)
        self._whole, self._connect = config, connect
        self._their_episodes: list[Evaluation] = []
        self._others_wait = True

    def start(self, seed: int) -> None:
        config = self._whole
        self._peers = self.learner._other_learners = self._connect()
        resolved = {"init": config.init, "normalize": config.normalize, "seed": config.seed}
        if not callable(config.encoder):
            resolved["encoder"] = config.encoder
        values, tensors = capture(self.learner)
        state = values, _on_cpu(tensors)
        self._peers.gather(_Start(resolved, _shared(config, self), state, seed))
        self._cleanup.callback(self.finish, None)
        super().start(spawn_seeds(seed, self._peers.count)[0])

    def _order(self, kind: Literal["measure", "step", "end"], argument: Any = None) -> None:
        # The weights go along for their scaling, and so that rounding cannot part the learners.
        self._others_wait = False
        self._peers.gather(_Order(kind, _on_cpu(weights_of(self.learner)), argument))

    def _hear_reports(self) -> list[_Report]:
        reports: list[Any] = self._peers.gather(None)[1:]
        self._others_wait = True
        for report in reports:
            self.normalizer.add(report.moments)
            self.signals += report.signals
        return reports

    def measure_features(self) -> None:
        self._order("measure")
        super().measure_features()
        self._hear_reports()

    def step(self, progress: float) -> tuple[int, dict[str, float]]:
        self._order("step", progress)
        frames, metrics = super().step(progress)
        reports = self._hear_reports()
        self._their_episodes += [report.episodes for report in reports]
        return frames + sum(report.frames for report in reports), metrics

    def take_episodes(self) -> Evaluation:
        theirs, self._their_episodes = self._their_episodes, []
        return join_results([super().take_episodes(), *theirs])

    def finish(self, run: Run | None) -> None:
        if self._others_wait:
            record = None if run is None else (run.config, run.metrics, run.frames, run.path)
            with suppress(LearnerLostError):  # the run is saved, or another error is under way
                self._order("end", record)
                self._peers.ended = True


def follow(config: TrainConfig, peers: Peers, cleanup: ExitStack) -> Run | None:
    """Learn as learner 0 says. Returns its run, or None if it ended without one."""
    start: Any = peers.gather(None)[0]
    config = replace(config, **start.resolved, validation=None)
    trainer = Trainer(config, cleanup, warns=False)
    for name, own in _shared(config, trainer).items():
        if own != start.shared[name]:
            raise InputError(f"Learners 0 and {peers.rank} differ in their {name}.")
    learner = trainer.learner
    learner._other_learners = peers
    restore(learner, *start.state)
    seed = spawn_seeds(start.seed, peers.count)[peers.rank]
    torch.manual_seed(seed)
    trainer.start(seed)
    with deferred_signals() as signals:
        while True:
            order: Any = peers.gather(None)[0]
            load_weights(learner, order.weights)
            if order.kind == "end":
                break
            frames = 0
            if order.kind == "measure":
                trainer.measure_features()
            else:
                frames, _ = trainer.step(order.argument)
            moments, trainer.normalizer.pending = trainer.normalizer.pending, {}
            peers.gather(_Report(frames, trainer.take_episodes(), moments, signals))
    if order.argument is None:
        return None
    run = Run(trainer.policy.eval(), *order.argument)
    run._learner_weights.update(order.weights)
    return run
