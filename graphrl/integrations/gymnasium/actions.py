"""Between the parts of our action and a Gymnasium env's ``action_space``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torchrl.data import Bounded

from graphrl.agents.part import ActionPart
from graphrl.integrations.masks import split_mask
from graphrl.integrations.spaces import ARRAYS, branches, categories, spaces, to_env
from graphrl.specs.fields import Key


def space_and_mask(space: Any, mask: Any, path: Key) -> tuple[Any, Any]:
    """The env's space and mask for one part. Each is None if the env gives none."""
    for name in path:
        if isinstance(space, spaces.MultiDiscrete) and name.isdigit():
            space = spaces.Tuple([space[place] for place in range(len(space))])
        children = branches(space)
        if children is None:
            if not isinstance(mask, Mapping | None):
                raise ValueError(
                    f"The action has parts and action_space {space} has none, so the action mask "
                    f"must be a dict by part; got {mask!r:.80}."
                )
            space, mask = None, (mask or {}).get(name)
            continue
        key = next((key for key in children if str(key) == name), None)
        if key is None:
            raise ValueError(f"action= has the part {name!r}, and {space} does not.")
        space, mask = children[key], split_mask(space, mask).get(key)
    return space, mask


def assemble(space: Any, parts: Any) -> Any:
    """Nested dicts of finished parts, in the dicts and tuples of ``space``."""
    if not isinstance(parts, dict):
        return parts
    if isinstance(space, spaces.MultiDiscrete) and all(name.isdigit() for name in parts):
        if len(parts) != len(space):
            raise ValueError(f"action= has {len(parts)} parts, and {space} has {len(space)}.")
        return np.array([parts[str(place)] for place in range(len(space))], space.dtype)
    if (children := branches(space)) is None:
        return parts
    missing = [name for name in children if str(name) not in parts]
    if missing:
        raise ValueError(f"action= lacks the parts {missing} of {space}.")
    action = {name: assemble(child, parts[str(name)]) for name, child in children.items()}
    return action if isinstance(space, spaces.Dict) else tuple(action.values())


def to_member(space: Any, part: ActionPart, value: Any) -> Any:
    """The value of a part that is no selection, as a member of ``space``.

    Zeros fill up a space that was made for a larger graph.
    """
    if part.kind == "per_row" and isinstance(space, spaces.Sequence):
        rows = [_fitted(space.feature_space, part, row) for row in value]
        return np.array(rows) if space.stack else tuple(rows)
    if isinstance(space, spaces.Tuple) and np.ndim(value):
        if len(value) > len(space):
            raise ValueError(f"{part.label!r} has {len(value)} rows, too many for {space}.")
        rows = [*value, *[np.zeros_like(value[0])] * (len(space) - len(value))]
        return tuple(_fitted(own, part, row) for own, row in zip(space, rows, strict=True))
    if part.kind != "per_row" or not isinstance(space, ARRAYS):
        return _fitted(space, part, value)
    size = int(np.prod(space.shape or ()))
    if space.shape == part.format.shape and (value.size != size or not space.shape):
        # The space describes one row, as no array space fits graphs of every size.
        return np.array([_fitted(space, part, row) for row in value]).reshape(value.shape)
    return _fitted(space, part, np.pad(value.ravel(), (0, max(size - value.size, 0))))


def _fitted(space: Any, part: ActionPart, value: Any) -> Any:
    if not isinstance(space, ARRAYS):
        return value
    array, found = np.asarray(value), categories(space)
    fits = array.size == np.prod(space.shape or ())
    if fits and found is not None:
        lowest, counts = found
        array = array.reshape(counts.shape)
        if isinstance(part.format.row, Bounded):  # these are the env's own numbers
            array = array - lowest
        fits = not part.format.row.dtype.is_floating_point and bool(
            ((array >= 0) & (array < counts)).all()
        )
    if not fits:
        raise ValueError(
            f"{part.label!r} has {array.size} values, {np.ravel(value).tolist()!r:.80}, which do "
            f"not fit the env's {space}. Make action= and action_space agree. Categories count "
            "from 0."
        )
    return to_env(space, array)
