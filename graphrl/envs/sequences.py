"""Lists and tuples in an action. A TensorDict holds their items under "0", "1" and so on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphrl.specs.fields import Key

Sequences = dict[Key, type]
"""Where an action has a list or a tuple."""


def as_dicts(action: Any, path: Key = ()) -> tuple[Any, Sequences]:
    """A declared action with dicts alone, and where it had sequences."""
    sequences: Sequences = {}
    if isinstance(action, list | tuple):
        sequences[path] = list if isinstance(action, list) else tuple
        action = _numbered(action)
    if not isinstance(action, Mapping):
        return action, sequences
    branches = {}
    for name, branch in action.items():
        branches[name], inner = as_dicts(branch, (*path, name))
        sequences |= inner
    return branches, sequences


def as_tuples(action: Any) -> Any:
    """A stored action, with a tuple for each dict whose keys are "0", "1" and so on."""
    if not isinstance(action, dict):
        return action
    branches = {name: as_tuples(branch) for name, branch in action.items()}
    numbered = list(branches) == [str(place) for place in range(len(branches))]
    return tuple(branches.values()) if numbered else branches


def with_sequences(action: Any, sequences: Sequences, path: Key = ()) -> Any:
    """Undo :func:`as_dicts`, for an action that was taken."""
    if not sequences or not isinstance(action, dict):
        return action
    branches = {name: with_sequences(own, sequences, (*path, name)) for name, own in action.items()}
    return sequences[path](branches.values()) if path in sequences else branches


def masks_by_path(masks: Any, sequences: Sequences, path: Key = ()) -> dict[Key, Any]:
    """The leaves of a mask that is nested like its action. None masks nothing."""
    if path in sequences and isinstance(masks, list | tuple):
        masks = _numbered(masks)
    if not isinstance(masks, Mapping):
        return {} if masks is None else {path: masks}
    leaves: dict[Key, Any] = {}
    for name, branch in masks.items():
        leaves |= masks_by_path(branch, sequences, (*path, str(name)))
    return leaves


def _numbered(items: list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    return {str(place): item for place, item in enumerate(items)}
