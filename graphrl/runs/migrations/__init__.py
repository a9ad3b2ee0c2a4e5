"""All that graphrl knows of its earlier formats. Other code sees today's format only.

A change to what a run stores raises the version in ``storage/files.py`` or ``runs/folder.py``, adds
a step here, and adds frozen files to ``tests/formats``.

- ``headers.py``: a step for each version of a header, and the old value of each newer setting.
- ``weights.py``: the old name of each weight, the value of those that did not exist, and the one
  old network that differs by more than its weights.
"""

from __future__ import annotations

from pathlib import Path

from graphrl.runs.checkpoint import Checkpoint
from graphrl.runs.migrations.headers import upgrade_config_file, upgrade_header
from graphrl.runs.migrations.weights import (
    NORMALS,
    CheckpointOfVersion6,
    ClampedNormal,
    OldCheckpoint,
    upgrade_state_dict,
)
from graphrl.storage.files import malformed, read_file, version_of

__all__ = [
    "NORMALS",
    "ClampedNormal",
    "read_checkpoint",
    "upgrade_config_file",
    "upgrade_state_dict",
]


def read_checkpoint(path: Path, *, mapped: bool = False) -> Checkpoint:
    header, tensors = read_file(path, "checkpoint", mapped=mapped)
    version = version_of(path)
    with malformed(path):
        upgrade_header(header, tensors, version)
    if version < 6:
        return OldCheckpoint(header, tensors)
    if version == 6:
        return CheckpointOfVersion6(header, tensors)
    return Checkpoint(header, tensors)
