"""Envs for tests that run in other processes."""

import os
import signal
import subprocess
import sys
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

    def __init__(self, folder, trainer):
        super().__init__()
        self.folder, self.in_worker = Path(folder), os.getpid() != trainer
        if self.in_worker:
            self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1800)"])
            for pid in (os.getpid(), self.helper.pid):
                (self.folder / f"{pid}.pid").touch()

    def close(self, *, raise_if_closed=True):
        if self.in_worker:
            (self.folder / f"{os.getpid()}.closed").touch()
        super().close(raise_if_closed=raise_if_closed)


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def train_stubborn(folder, **options):
    trainer, algorithm = os.getpid(), gr.PPO(frames_per_batch=8)
    settings = {"frames": 8, "num_envs": 2, "workers": 2, "validations": 0} | options
    return gr.train(lambda: Stubborn(folder, trainer), algorithm, **settings)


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
