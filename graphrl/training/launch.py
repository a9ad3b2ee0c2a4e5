"""Connect the learners of a run: processes that we start, or those of ``torchrun``."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import pickle
import tempfile
import threading
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
from torch import distributed

from graphrl.algorithms.peers import Peers
from graphrl.errors import InputError, LearnerLostError
from graphrl.runs.train_config import TrainConfig
from graphrl.training.learners import follow
from graphrl.training.processes import (
    SECONDS_TO_CLOSE,
    Family,
    dump_error,
    follow_parent,
    is_alive,
    raise_again,
)

# The others wait while learner 0 validates. A dead one is noticed by its closed connection.
_PATIENCE = timedelta(days=1)
_SECONDS_BETWEEN_LOOKS = 0.5


def _launched_count() -> int:
    """How many processes ``torchrun``, or the user's own process group, has."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if distributed.is_torchelastic_launched() else 1


def _leave_launched() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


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
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(_leave_launched)
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    cleanup.callback(distributed.destroy_process_group, group)
    return cleanup.enter_context(closing(Peers(group)))


def device_of_learner(device: torch.device | str, local_rank: int) -> torch.device:
    """A kind of device without a number, such as ``"cuda"``, gives each learner the next one."""
    device = torch.device(device)
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, local_rank % torch.get_device_module(device).device_count())


def connect_on_loopback(meeting: Path, rank: int, count: int) -> Peers:
    """They meet in a file, as torch's own store would listen on every interface."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _PATIENCE
    return Peers(gloo(distributed.FileStore(str(meeting), count), rank, count, options))


class LocalLearners:
    """Within this block, learners 1 and up run in processes of their own, and share the threads."""

    def __init__(self, config: TrainConfig, device: torch.device | str) -> None:
        self._config, self._device = config, device
        self._peers = Peers()
        self._families: list[Family] = []
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> LocalLearners:
        config, context = self._config, multiprocessing.get_context("spawn")
        try:
            self._dumped = cloudpickle.dumps(replace(config, validation_instances=None))
        except Exception as error:
            error.add_note("Each learner gets a pickled copy of the arguments of train.")
            raise
        with ExitStack() as cleanup:
            self._meeting = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "meeting")
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            cleanup.callback(self._kill)
            threads = max(torch.get_num_threads() // config.learners, 1)
            torch.set_num_threads(threads)
            for rank in range(1, config.learners):
                ours, theirs = context.Pipe()
                arguments = theirs, self._meeting, rank, self._device, threads
                process: Any = context.Process(target=_learn, args=arguments)
                process.start()
                theirs.close()
                self._families.append(Family())
                self._families[-1].add(process.pid)
                self._processes.append(process)
                self._pipes.append(cleanup.enter_context(ours))
            self._over, self._watcher = threading.Event(), threading.Thread(target=self._watch)
            self._watcher.start()
            self._cleanup = cleanup.pop_all()
        return self

    def _watch(self) -> None:
        """End the helpers of a dead learner. Forked ones would keep its connections open."""
        learners = [psutil.Process(process.pid) for process in self._processes]
        while not self._over.wait(_SECONDS_BETWEEN_LOOKS):
            for learner, family in zip(learners, self._families, strict=True):
                if is_alive(learner):
                    family.find_descendants()
                else:
                    family.end()

    def connect(self) -> Peers:
        """Each is heard from first, since meeting one that has died would take forever."""
        for pipe in self._pipes:
            try:
                pipe.send_bytes(self._dumped)
                pipe.recv()
            except (EOFError, OSError):
                self._raise_cause()
                raise ChildProcessError(
                    "A learner died as it started. A script must be in a file, with its call to "
                    'train under `if __name__ == "__main__":`.'
                ) from None
        self._peers = connect_on_loopback(self._meeting, 0, self._config.learners)
        return self._peers

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._cleanup:
            self._over.set()
            self._watcher.join()
            for family in self._families:
                family.find_descendants()
            if isinstance(error, LearnerLostError):
                self._raise_cause()
            self._peers.close()
            if self._peers.ended:  # they are closing their envs
                for process in self._processes:
                    process.join(SECONDS_TO_CLOSE)

    def _raise_cause(self) -> None:
        """A learner leaves its error in a file before it drops its connections."""
        if files := sorted(self._meeting.parent.glob("*.error")):
            raise_again(pickle.loads(files[0].read_bytes()), "learner")

    def _kill(self) -> None:
        for family in self._families:
            family.end()
        for process in self._processes:
            process.join()


def _learn(
    pipe: Connection, meeting: Path, rank: int, device: torch.device | str, threads: int
) -> None:
    follow_parent()
    torch.set_num_threads(threads)
    with ExitStack() as cleanup:
        try:
            config = replace(
                pickle.loads(pipe.recv_bytes()), device=device_of_learner(device, rank)
            )
            pipe.send(None)
            peers = cleanup.enter_context(
                closing(connect_on_loopback(meeting, rank, config.learners))
            )
            follow(config, peers, cleanup)
        except LearnerLostError:
            pass  # learner 0 says why
        except Exception as error:
            error.add_note(f"In learner {rank}.")
            # Not through the pipe, which could fill up while learner 0 waits for our gradients.
            unfinished = meeting.with_name(str(rank))
            unfinished.write_bytes(dump_error(error))
            unfinished.rename(unfinished.with_suffix(".error"))
