"""End the processes that we started, and know that they are gone."""

from __future__ import annotations

import time
from contextlib import suppress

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
