"""Entries of a wrapped env's ``info`` as extras."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np


class InfoExtras:
    """Keeps the latest value of each entry in an episode, as many come only on some steps.

    Where several agents report an entry, its value is the mean of each one's latest.
    """

    def __init__(self, names: Iterable[str]) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"extras must be a list of keys of info, such as ['cost']: {names!r}.")
        self.widths = dict.fromkeys(names, 1)
        self._ever_seen: set[str] = set()
        self._warned = False
        self.clear()

    def clear(self) -> None:
        self._latest: dict[str, dict[Any, float]] = {name: {} for name in self.widths}

    def read(self, info: Any, agent: Any = None) -> None:
        for name, by_agent in self._latest.items():
            if isinstance(info, Mapping) and info.get(name) is not None:
                by_agent[agent] = _as_number(name, info[name])
                self._ever_seen.add(name)

    def values(self) -> dict[str, float]:
        return {name: fmean(own.values()) if own else 0.0 for name, own in self._latest.items()}

    def end_episode(self) -> None:
        missing = [name for name in self.widths if name not in self._ever_seen]
        if missing and not self._warned:
            self._warned = True
            warnings.warn(
                f"No info of a whole episode had {missing}, which so count as 0.", stacklevel=2
            )


def _as_number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"info[{name!r}] must be one number to be an extra, got {value!r:.60}.")
    return float(array.item())
