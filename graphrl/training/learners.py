"""Data-parallel training: learner 0 decides, validates and writes, and the others follow.

The others are processes that we start, or those of ``torchrun``.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from graphrl.agents.as_json import dump_env_schema
from graphrl.algorithms.peers import Peers
from graphrl.envs.seeding import spawn_seeds
from graphrl.errors import InputError, LearnerLostError
from graphrl.inference.episode_stats import Evaluation, join_results
from graphrl.runs.checkpoint import NetworkForm, Tensors, capture, load_weights, restore, weights_of
from graphrl.runs.loading import Run
from graphrl.runs.names import dump_algorithm
from graphrl.runs.train_config import TrainConfig
from graphrl.training.connections import connect_launched, connect_on_loopback
from graphrl.training.normalizer import Moments
from graphrl.training.processes import ProcessPool, deferred_signals
from graphrl.training.sharing import InstanceShare
from graphrl.training.trainer import Trainer, frames_in


class _Start(NamedTuple):
    """Only learner 0 reads the run folder and ``init``, so the others need no shared disk.

    Attributes:
        resolved: the settings that came from there.
        shared: what each learner has from its arguments, and must have alike.
        state: that of the optimisers.
        shares: each learner's share of the instances.
    """

    resolved: dict[str, Any]
    shared: dict[str, object]
    state: tuple[dict[str, Any], Tensors]
    seed: int
    form: NetworkForm
    shares: list[InstanceShare]


class _Batch(NamedTuple):
    """Collect a batch, and learn from it unless ``progress`` is None.

    The weights go along for their scaling, and so that rounding cannot part the learners.
    """

    weights: Tensors
    progress: float | None


class _End(NamedTuple):
    """``run`` has the fields of the run that hold no weights, unless it ended with an error."""

    weights: Tensors
    run: dict[str, Any] | None


class _Report(NamedTuple):
    frames: int
    episodes: Evaluation
    moments: Moments
    signals: list[int]
    instances_drawn: int


class Followers:
    """Learner 0's side of :func:`follow`. If it is the only learner, this does nothing.

    Attributes:
        signals: those that the other learners have received.
    """

    def __init__(self, peers: Peers, trainer: Trainer) -> None:
        self._peers, self._trainer = peers, trainer
        self._are_waiting = False
        self.signals: list[int] = []

    def start(self, config: TrainConfig, seed: int, instances_drawn: int) -> int:
        """Tell them what to start from. Returns the seed of learner 0's envs."""
        shares = InstanceShare(config.seed, drawn=instances_drawn).split(self._peers.count)
        self._trainer.share = shares[0]
        if self._peers.count == 1:
            return seed
        self._trainer.learner.peers = self._peers
        resolved: dict[str, object] = {"normalize": config.normalize, "seed": config.seed}
        if not callable(config.encoder):
            resolved["encoder"] = config.encoder
        values, tensors = capture(self._trainer.learner)
        shared, state = _shared(config, self._trainer), (values, _on_cpu(tensors))
        self._peers.gather(_Start(resolved, shared, state, seed, self._trainer.form, shares))
        self._are_waiting = True
        return spawn_seeds(seed, self._peers.count)[0]

    def order_batch(self, progress: float | None) -> None:
        """Have each collect a batch, and learn from it unless ``progress`` is None."""
        if self._peers.count > 1:
            self._are_waiting = False
            self._peers.gather(_Batch(self._weights(), progress))

    def add_theirs(self, frames: int, episodes: Evaluation) -> tuple[int, Evaluation]:
        """The frames and episodes of all, after a batch. Their moments go to the normalizer."""
        if self._peers.count == 1:
            return frames, episodes
        gathered: list[_Report | None] = self._peers.gather(None)
        reports = [report for report in gathered if report is not None]
        self._are_waiting = True
        for report in reports:
            self._trainer.normalizer.add(report.moments)
            self._trainer.share.advance(report.instances_drawn)
            self.signals += report.signals
            frames += report.frames
        return frames, join_results([episodes, *(report.episodes for report in reports)])

    def finish(self, run: Run | None) -> None:
        """Hand them the result, unless they have one or are in the middle of a batch."""
        if self._are_waiting:
            self._are_waiting = False
            names = ("config", "metrics", "frames", "path", "ended_by")
            record = None if run is None else {name: getattr(run, name) for name in names}
            with suppress(LearnerLostError):  # the run is saved, or another error is under way
                self._peers.gather(_End(self._weights(), record))
                self._peers.ended = True

    def _weights(self) -> Tensors:
        return _on_cpu(weights_of(self._trainer.learner))


def follow(config: TrainConfig, peers: Peers, cleanup: ExitStack) -> Run | None:
    """Learn as learner 0 says. Returns its run, or None if it ended without one."""
    start = _from_learner_0(peers)
    assert isinstance(start, _Start)
    config = replace(config, init=None, **start.resolved)  # the weights come with each batch
    trainer = Trainer(config, cleanup, form=start.form)
    for name, value in _shared(config, trainer).items():
        if value != start.shared[name]:
            raise InputError(f"Learners 0 and {peers.rank} differ in their {name}.")
    learner = trainer.learner
    learner.peers = peers
    restore(learner, *start.state)
    seed = spawn_seeds(start.seed, peers.count)[peers.rank]
    torch.manual_seed(seed)
    trainer.share = start.shares[peers.rank]
    trainer.start(seed)
    with deferred_signals() as signals:
        while isinstance(order := _from_learner_0(peers), _Batch):
            load_weights(learner, order.weights)
            batch = trainer.collect()
            if order.progress is not None:
                trainer.learn(batch, order.progress)
            moments, trainer.normalizer.pending = trainer.normalizer.pending, {}
            episodes, drawn = trainer.episode_stats.take(), trainer.share.drawn
            peers.gather(_Report(frames_in(batch), episodes, moments, signals, drawn))
    assert isinstance(order, _End)
    if order.run is None:
        return None
    load_weights(learner, order.weights)
    return Run(trainer.policy.eval(), learner_weights=order.weights, **order.run)


def _from_learner_0(peers: Peers) -> object:
    messages: list[object] = peers.gather(None)
    return messages[0]


def _shared(config: TrainConfig, trainer: Trainer) -> dict[str, object]:
    return {
        "algorithm": dump_algorithm(config.algorithm),
        "num_envs": config.num_envs,
        "workers": config.workers,
        "fixed groups": sorted(config.fixed or ()),
        "env's fields and actions": dump_env_schema(trainer.env_schema),
    }


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


@contextmanager
def local_learners(
    config: TrainConfig, devices: torch.device | str
) -> Iterator[Callable[[], Peers]]:
    """Run learners 1 and up in a pool, with torch's threads shared among all.

    Yields the function that connects to them. Call it late, as they take seconds to start.
    """
    peers = Peers()
    with ExitStack() as cleanup:
        meeting = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "meeting")
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        threads = max(torch.get_num_threads() // config.learners, 1)
        torch.set_num_threads(threads)
        theirs = replace(
            config, validation=None, validation_instances=None, callback=None, init=None
        )
        job = partial(_start_learner, theirs, devices, threads, meeting)
        jobs = [partial(job, rank) for rank in range(1, config.learners)]
        # A fork of a process that has run torch can use neither its threads nor CUDA.
        method = "spawn" if multiprocessing.get_start_method(allow_none=True) == "fork" else None
        pool = cleanup.enter_context(ProcessPool(jobs, "learner", first=1, method=method))

        def connect() -> Peers:
            nonlocal peers
            pool.start()  # first, since meeting a learner that has died would take for ever
            cleanup.enter_context(pool.watched())
            pool.send()
            peers = connect_on_loopback(meeting, 0, config.learners)
            return peers

        try:
            yield connect
        except LearnerLostError:
            peers.close()
            pool.receive()  # raises the error of the learner that was lost
            raise
        finally:
            if peers.ended:
                pool.receive()  # so that they are idle, and get the time to close their envs
            peers.close()


def _start_learner(
    config: TrainConfig,
    devices: torch.device | str,
    threads: int,
    meeting: Path,
    rank: int,
    cleanup: ExitStack,
) -> Callable[[], None]:
    torch.set_num_threads(threads)
    config = replace(config, device=device_of_learner(devices, rank))

    def learn() -> None:
        """After an error the connections close first, so that learner 0 comes to read it."""
        peers = connect_on_loopback(meeting, rank, config.learners)
        with closing(peers), suppress(LearnerLostError):  # the lost learner says why
            follow(config, peers, cleanup)

    return learn


def join_launched(learners: int, cleanup: ExitStack) -> Peers | None:
    """The link to the processes that were launched with this one, if they learn together."""
    count = _launched_count()
    if count == 1:
        return None
    if learners == 1:
        warnings.warn(
            f"Each of the {count} processes trains on its own. To share one run, pass "
            f"learners={count}.",
            stacklevel=3,
        )
        return None
    if learners != count:
        raise InputError(f"learners={learners}, but {count} processes were launched.")
    return connect_launched(cleanup)


def device_of_learner(device: torch.device | str, local_rank: int) -> torch.device:
    """A kind of device without a number, such as ``"cuda"``, gives each learner the next one."""
    device = torch.device(device)
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, local_rank % torch.get_device_module(device).device_count())


def _launched_count() -> int:
    """How many processes ``torchrun``, or the user's own process group, has."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if distributed.is_torchelastic_launched() else 1
