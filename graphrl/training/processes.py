"""Hear of the errors of the processes that we started, end them, and know that they are gone."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import cloudpickle
import psutil

SECONDS_TO_CLOSE = 60  # after which a worker that is still closing its envs is killed


class Family:
    """Processes that we started, and their descendants.

    psutil knows a process by its id and its start time, so none that reuses an id is signalled.
    """

    def __init__(self) -> None:
        self._members: set[psutil.Process] = set()

    def add(self, pid: int) -> None:
        """``pid`` must not have been waited for yet, as it may then be another's."""
        with suppress(psutil.NoSuchProcess):
            self._members.add(psutil.Process(pid))

    def find_descendants(self) -> None:
        """Call this while the parents live, since nothing leads to an orphan."""
        for member in list(self._members):
            with suppress(psutil.NoSuchProcess):
                self._members.update(member.children(recursive=True))

    def end(self) -> None:
        """Kill them all, and wait for as long as that takes."""
        self.find_descendants()
        killed = []
        for member in self._members:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                member.kill()
                killed.append(member)
        # psutil's own wait would take the exit codes from multiprocessing and subprocess.
        while any(map(is_alive, killed)):
            time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def follow_parent() -> None:
    """Leave it to the trainer when to stop, but do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    parent: Any = multiprocessing.parent_process()

    def watch() -> None:
        parent.join()
        try:
            helpers = Family()
            for child in psutil.Process().children():
                helpers.add(child.pid)
            helpers.end()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def dump_error(error: Exception) -> bytes:
    """The pickled ``failure`` of :func:`raise_again`, also if the error cannot be pickled."""
    trace = "".join(traceback.format_exception(error))
    try:
        dumped: bytes = cloudpickle.dumps((error, trace))
        pickle.loads(dumped)
    except Exception:
        plain = RuntimeError("".join(traceback.format_exception_only(error)).strip())
        dumped = pickle.dumps((plain, trace))
    return dumped


def raise_again(failure: tuple[Exception, str], process: str) -> NoReturn:
    error, trace = failure
    raise error from ChildProcessError(f"The {process}'s traceback:\n{trace}")
