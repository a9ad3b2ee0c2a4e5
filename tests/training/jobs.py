"""Jobs for a pool. They import no torch, so that their processes start at once."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial


def forever():
    threading.Event().wait()


def wait_until(condition):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def both_hang(folder):
    return len(list(folder.glob("*.hangs"))) == 2


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def divide(number, cleanup):
    def answer(divisor):
        if divisor is None:
            raise UnpicklableError("one", "two")
        return number / divisor, os.getppid()

    return answer


def stubborn(folder, fault, number, cleanup):
    """Starts a helper that does not end. Both leave their ids in ``folder``."""
    helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(1800)"])
    for pid in (os.getpid(), helper.pid):
        (folder / f"{pid}.pid").touch()
    if fault == "slow exit":
        threading.Thread(target=forever, daemon=False).start()
    if fault == "death at call" and not os.fork():  # this one inherits the pipe
        forever()

    def reach(moment):
        """At the fault's moment both processes hang, unless the last has an error or dies."""
        harm, _, when = fault.partition(" at ")
        if when != moment:
            return
        (folder / f"{number}.hangs").touch()
        wait_until(lambda: both_hang(folder))
        if number == 1 and harm == "error":
            raise ZeroDivisionError("the job's own words")
        if number == 1 and harm == "death":
            signal.raise_signal(signal.SIGKILL)
        forever()

    reach("start")
    cleanup.callback((folder / f"{number}.closed").touch)
    cleanup.callback(reach, "close")
    return partial(reach, "call")
