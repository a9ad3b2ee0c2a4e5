"""Envs for tests that run in other processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import graphrl as gr
from tests import puzzles


class Located(puzzles.PickNode):
    """Notes where it ran and what it drew first, and can fail on its 40th step."""

    def __init__(self, notes: str = "", fault: str = ""):
        super().__init__()
        self.notes, self.fault, self.count = notes, fault, 0

    def observe(self):
        if self.fault == "nan" and self.count == 40:
            self.x = self.x * np.nan
        return super().observe()

    def act(self, action):
        self.count += 1
        if self.notes and self.count == 1:
            with open(self.notes, "a") as file:
                print(os.getpid(), os.getppid(), self.rng.random(), file=file)
        if self.count == 40 and self.fault == "raise":
            raise ZeroDivisionError("the env's own words")
        if self.count == 40 and self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.count == 40 and self.fault in ("reward", "loss"):
            return gr.Outcome(np.nan if self.fault == "reward" else 1e38, terminated=True)
        return super().act(action)


class Stubborn(puzzles.PickNode):
    """In a worker it starts a helper that does not end. Both leave their ids in ``folder``."""

    def __init__(self, folder, fault, trainer):
        super().__init__()
        self.folder, self.fault, self.in_worker = Path(folder), fault, os.getpid() != trainer
        if not self.in_worker:
            return
        self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1800)"])
        for pid in (os.getpid(), self.helper.pid):
            (self.folder / f"{pid}.pid").touch()
        if fault == "slow exit":
            threading.Thread(target=forever, daemon=False).start()
        self.reach("start")

    def reach(self, moment):
        """At the fault's moment both workers hang, unless the first has an error or dies."""
        harm, _, when = self.fault.partition(" at ")
        if not self.in_worker or when != moment:
            return
        number = int(multiprocessing.current_process().name.rpartition("-")[2])
        (self.folder / f"{number}.worker").touch()
        wait_until(lambda: both_hang(self.folder))
        first = number == min(int(file.stem) for file in self.folder.glob("*.worker"))
        if first and harm == "error":
            self.helper.kill()
            self.helper.wait()
            raise ZeroDivisionError("the env's own words")
        if first and harm == "death":
            signal.raise_signal(signal.SIGKILL)
        forever()

    def act(self, action):
        self.reach("step")
        return super().act(action)

    def close(self, *, raise_if_closed=True):
        self.reach("close")
        if self.in_worker:
            (self.folder / f"{os.getpid()}.closed").touch()
        super().close(raise_if_closed=raise_if_closed)


def both_hang(folder):
    return len(list(folder.glob("*.worker"))) == 2


def forever():
    threading.Event().wait()


def wait_until(condition):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def train_stubborn(folder, fault="", **options):
    trainer, algorithm = os.getpid(), gr.PPO(frames_per_batch=8)
    settings = {"frames": 8, "num_envs": 2, "workers": 2, "validations": 0} | options
    return gr.train(lambda: Stubborn(folder, fault, trainer), algorithm, **settings)


def survivors(folder):
    """Which of the two workers and two helpers of ``train_stubborn`` still run."""
    pids = [int(file.stem) for file in folder.glob("*.pid")]
    assert len(pids) == 4
    return list(filter(alive, pids))


def train(out=None, frames=1024, notes="", fault="", **options):
    algorithm = gr.PPO(frames_per_batch=128, minibatch_size=64, lr=0.01)
    settings = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0, "num_envs": 8} | options
    return gr.train(
        lambda: Located(str(notes), fault), algorithm, frames=frames, out=out, **settings
    )


def noted(path):
    return [line.split() for line in path.read_text().splitlines()]
