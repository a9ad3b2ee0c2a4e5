"""The durations and costs of steps, which an env reports without declaring them.

Specs cannot hold what may first come on any step. So an env keeps them in an account, and our
loops move them from there into their steps, under ``"collector"``.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.envs.protocol import Outcome
from graphrl.specs.fields import Key, as_array

DURATION, COSTS = ("collector", "duration"), ("collector", "costs")
Entries = dict[Key, Tensor]


class Account:
    """What the ``count`` episodes of one env have reported since it was last emptied."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.sums: dict[Key, np.ndarray] = {}

    def add(self, outcome: Outcome) -> None:
        """All that ``act`` returns comes here first."""
        if not isinstance(outcome, Outcome):
            raise TypeError(f"act() must return an Outcome, got {type(outcome).__name__}.")
        if outcome.duration is not None:
            if ((duration := self._read(outcome.duration, "duration")) < 0).any():
                raise ValueError(f"Outcome.duration must not be negative, got {duration.min():g}.")
            self.sums[DURATION] = self.sums.get(DURATION, 0) + duration
        if outcome.costs is None:
            return
        if not isinstance(outcome.costs, Mapping) or not all(
            name and isinstance(name, str) for name in outcome.costs
        ):
            raise ValueError(
                f"Outcome.costs must be a dict by name, such as {{'overload': 1.0}}; got "
                f"{outcome.costs!r:.60}."
            )
        for name, cost in outcome.costs.items():
            key = (*COSTS, name)
            self.sums[key] = self.sums.get(key, 0) + self._read(cost, f"costs[{name!r}]")

    def _read(self, value: object, name: str) -> np.ndarray:
        array = as_array(value) if isinstance(value, Tensor) else np.asarray(value)
        is_numbers = array.dtype.kind in "biuf" and array.size in (1, self.count)
        if not is_numbers or not (abs(array.astype(float)) < 3e38).all():
            each = f", or one for each of the {self.count} envs" if self.count > 1 else ""
            raise ValueError(f"Outcome.{name} must be one finite number{each}; got {value!r:.60}.")
        return np.broadcast_to(array.astype(float).ravel(), self.count)


def take_entries(accounts: Sequence[Account]) -> Entries:
    """Empty the accounts of a batch's envs. Each entry is ``[envs, 1]``. Most envs have none."""
    entries: Entries = {}
    for key in {key for account in accounts for key in account.sums}:
        columns = [each.sums.pop(key, np.full(each.count, _unreported(key))) for each in accounts]
        entries[key] = torch.from_numpy(np.concatenate(columns)).float().unsqueeze(1)
    return entries


def _unreported(key: Key) -> float:
    return float(key == DURATION)


def along_time(steps: Sequence[Entries], envs: int) -> Entries:
    """From the entries of each step to ``[envs, time, 1]`` ones."""
    return {
        key: torch.stack(
            [step.get(key, torch.full((envs, 1), _unreported(key))) for step in steps], 1
        )
        for key in {key for step in steps for key in step}
    }


def with_same_entries(pieces: Sequence[TensorDictBase]) -> Sequence[TensorDictBase]:
    """Give each of these steps or batches the entries that any has, so that they can be joined."""
    keys = {DURATION for piece in pieces if piece.get(DURATION, None) is not None}
    for key in keys | {(*COSTS, name) for piece in pieces for name in costs_in(piece)}:
        for piece in pieces:
            piece.set(key, _entry(piece, key))
    return pieces


def _entry(steps: TensorDictBase, key: Key) -> Tensor:
    if (found := steps.get(key, None)) is not None:
        return found
    return torch.full_like(steps["next", "done"], _unreported(key), dtype=torch.float32)


def duration_of(steps: TensorDictBase) -> Tensor:
    """``[*batch, 1]``."""
    return _entry(steps, DURATION)


def discount(gamma: float, duration: Tensor) -> Tensor:
    """``gamma ** duration``. For a fine unit of time, float32 could not tell ``gamma`` from 1."""
    return (duration * math.log2(gamma)).exp2() if gamma else (duration == 0).to(duration)


def cost_of(steps: TensorDictBase, name: str) -> Tensor:
    """``[*batch, 1]``."""
    return _entry(steps, (*COSTS, name))


def costs_in(steps: TensorDictBase) -> list[str]:
    """The names of those that were reported."""
    costs = steps.get(COSTS, None)
    return [] if costs is None else sorted(costs.keys())
