"""End the processes that we started, and put off the signals that would end this one."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil


class ProcessTree:
    """Processes that we started, and their descendants.

    psutil knows a process by its id and its start time, so none that reuses an id is signalled.
    """

    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()

    @classmethod
    def of_children(cls) -> ProcessTree:
        """All that this process has started."""
        tree = cls()
        tree._processes.update(psutil.Process().children())
        return tree

    def add(self, pid: int) -> None:
        """``pid`` must not have been waited for yet, as it may then be another's."""
        with suppress(psutil.NoSuchProcess):
            self._processes.add(psutil.Process(pid))

    def find_descendants(self) -> None:
        """Call this while the parents live, since nothing leads to an orphan."""
        for process in list(self._processes):
            with suppress(psutil.NoSuchProcess):
                self._processes.update(process.children(recursive=True))

    def kill(self) -> None:
        """Kill them all, and wait for as long as that takes."""
        self.find_descendants()
        killed = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
                killed.append(process)
        # psutil's own wait would take the exit codes from multiprocessing and subprocess.
        while any(map(is_alive, killed)):
            time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and acts on one at the end. A second acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received:
            _leave(number)
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    # What the host program ignores, as nohup-like launchers do, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        _leave(received[0])
