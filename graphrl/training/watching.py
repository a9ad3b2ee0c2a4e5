"""What a user sees of a run, and how they stop it."""

from __future__ import annotations

import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from tensordict.nn import TensorDictModuleBase
from tqdm import tqdm

Metrics = dict[str, float]
Callback = Callable[[int, Metrics], Any] | Callable[[int, Metrics, TensorDictModuleBase], Any]
Stopper = Callable[[int, Metrics, TensorDictModuleBase], bool]


def as_stopper(callback: Callback | None) -> Stopper:
    """``callback`` with three arguments, which says whether to stop."""
    if callback is None:
        return lambda frames, metrics, policy: False
    function: Callable[..., Any] = callback
    if _takes_policy(function):
        return lambda frames, metrics, policy: bool(function(frames, metrics, policy))

    def never_stops(frames: int, metrics: Metrics, policy: TensorDictModuleBase) -> bool:
        function(frames, metrics)  # it may return anything, as a lambda that updates a bar does
        return False

    return never_stops


def _takes_policy(function: Callable[..., Any]) -> bool:
    """A third parameter with a default is the caller's own, unless it is ``policy=None``."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in function that does not say
        return False
    takes_two, takes_three = (_binds(signature, count) for count in (2, 3))
    if not (takes_two or takes_three):
        raise TypeError("callback must take (frames, metrics) or (frames, metrics, policy).")
    policy = signature.parameters.get("policy")
    return takes_three and (not takes_two or (policy is not None and policy.default is None))


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


class ProgressBar:
    """Shows only in a terminal or a notebook. Unlike rich's, tqdm's needs no widgets there."""

    def __init__(self, shown: bool, frames: int, done: float) -> None:
        self._bar = None
        if shown and (sys.stderr.isatty() or Console().is_jupyter):
            layout = "{percentage:3.0f}%|{bar}| {remaining} left{postfix}"
            self._bar = tqdm(total=1, initial=done, bar_format=layout, smoothing=0, miniters=0)
        self._first_frames, self._started = frames, time.monotonic()
        self._returns: dict[str, str] = {}

    def show(self, frames: int, done: float, metrics: Metrics) -> None:
        """``done`` is the share of the run, from 0 to 1."""
        if self._bar is None:
            return
        for name, label in (("train/return", "return"), ("validation/return", "validation")):
            if name in metrics:
                self._returns[label] = f"{label} {metrics[name]:.4g}"
        speed = (frames - self._first_frames) / (time.monotonic() - self._started)
        status = [f"{speed:,.0f} frames/s", *self._returns.values()]
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
