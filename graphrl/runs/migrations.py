"""Bring what an earlier release stored up to the current checkpoint format.

A new setting whose default keeps the old behaviour needs nothing here: a stored run is taken to
have had the default. Any other change raises the version in ``storage/files.py``, and adds a step
to ``_STEPS``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphrl.policy.added import ADDED
from graphrl.storage.files import VERSIONS, malformed, read_file, version_of


@dataclass
class Checkpoint:
    """A checkpoint in the current format.

    Attributes:
        zeroed: the names of submodules and buffers that were added after it was written. With
            zeros in them, a network computes what it did before.
    """

    header: dict[str, Any]
    tensors: dict[str, Tensor]
    zeroed: frozenset[str] = frozenset()

    def complete(
        self, stored: Mapping[str, Tensor], needed: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """``stored``, with zeros for those of the ``needed`` weights that were added later."""
        zeros = {
            name: torch.zeros_like(weight)
            for name, weight in needed.items()
            if self.zeroed.intersection(name.split("."))
        }
        return zeros | dict(stored)


def _from_version_1(checkpoint: Checkpoint) -> None:
    checkpoint.zeroed |= ADDED
    checkpoint.header["fingerprints"] = None


def _from_version_2(checkpoint: Checkpoint) -> None:
    checkpoint.header["config"]["normalize"] = False


def _from_version_3(checkpoint: Checkpoint) -> None:
    checkpoint.zeroed |= {"waiting"}
    checkpoint.header["fixed"] = {}


_STEPS: dict[int, Callable[[Checkpoint], None]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
}


def read_checkpoint(path: Path, *, mapped: bool = False) -> Checkpoint:
    checkpoint = Checkpoint(*read_file(path, "checkpoint", mapped=mapped))
    with malformed(path):
        for version in range(version_of(path), VERSIONS["checkpoint"]):
            _STEPS[version](checkpoint)
    return checkpoint
