"""Envs for tests that run in other processes."""

import os
import signal

import numpy as np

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


def train(out=None, frames=1024, notes="", fault="", **options):
    algorithm = gr.PPO(frames_per_batch=128, minibatch_size=64, lr=0.01)
    settings = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0, "num_envs": 8} | options
    return gr.train(
        lambda: Located(str(notes), fault), algorithm, frames=frames, out=out, **settings
    )


def noted(path):
    return [line.split() for line in path.read_text().splitlines()]
