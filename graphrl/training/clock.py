"""Where the time of a run goes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

PARTS = ("env", "acting", "learning", "validation")


class Clock:
    """Adds up the seconds of each of the ``PARTS``."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._started = time.monotonic()

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[part] += time.monotonic() - started

    def shares(self) -> dict[str, float]:
        """Of the time since it was made. What is left went mostly to saving."""
        total = max(time.monotonic() - self._started, 1e-9)
        return {f"time/{part}": seconds / total for part, seconds in self.seconds.items()}


class TimedPolicy(TensorDictModuleBase):
    """Counts the seconds that a policy takes, inside a collector."""

    def __init__(self, policy: TensorDictModuleBase) -> None:
        super().__init__()
        self.policy, self.seconds = policy, 0.0
        self.in_keys, self.out_keys = policy.in_keys, policy.out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        started = time.monotonic()
        tensordict = self.policy(tensordict)
        self.seconds += time.monotonic() - started
        return tensordict

    def take_seconds(self) -> float:
        """Those since the last call."""
        seconds, self.seconds = self.seconds, 0.0
        return seconds
