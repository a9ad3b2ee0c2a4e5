"""Action masks in their standard places and forms.

A mask has the form that Gymnasium's ``space.sample(mask)`` takes, or is the one row of flags that
sb3-contrib takes. The two have different shapes, or else the same meaning.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NoReturn

import numpy as np
from gymnasium import spaces
from torch import Tensor

from graphrl.integrations.spaces import MASK, Space, branches, categories, leaf_spaces
from graphrl.specs.fields import as_array

MASKS_METHOD = "action_masks"
MASK_NAMES = (MASK, MASKS_METHOD)


def find_mask(*sources: object) -> object:
    """The first mask in these observations and infos, or None."""
    for source in sources:
        if isinstance(source, Mapping):
            for name in MASK_NAMES:
                if source.get(name) is not None:
                    return source[name]
    return None


def mask_method(env: object) -> object:
    """The env's ``action_masks`` or None. Wrappers do not pass attributes on, so look inside."""
    if hasattr(env, "has_wrapper_attr") and hasattr(env, "get_wrapper_attr"):
        return env.get_wrapper_attr(MASKS_METHOD) if env.has_wrapper_attr(MASKS_METHOD) else None
    return getattr(env, MASKS_METHOD, getattr(getattr(env, "unwrapped", None), MASKS_METHOD, None))


def read_mask(space: Space, mask: object) -> object:
    """``mask`` as ``Observation`` takes it for the action ``to_spec(space)``."""
    if mask is None:
        return None
    if (children := branches(space)) is not None:
        by_name = {str(name): child for name, child in children.items()}
        masks = split_mask(space, mask, by_name)
        return {name: read_mask(by_name[name], masks[name]) for name in masks}
    if categories(space) is None:
        require_all_allowed(mask, str(space))
        return None
    return mask_table(space, mask)


def split_mask(space: Space | None, mask: object, names: Collection[str]) -> dict[str, object]:
    """The masks of the parts ``names`` of an action. One row needs a ``space`` with those parts."""
    if mask is None:
        return {}
    numbers, children = _as_numbers(mask), branches(space)
    places = [str(place) for place in range(len(names))]
    if isinstance(mask, Mapping) and not isinstance(space, spaces.Tuple):
        if set(map(str, mask)) <= set(names):
            return {str(name): of_part for name, of_part in mask.items()}
    elif children is not None and numbers is not None and numbers.ndim == 1:
        ends = np.cumsum([_option_count(child) for child in children.values()])
        if len(numbers) == ends[-1]:
            return dict(zip(map(str, children), np.split(numbers, ends[:-1]), strict=True))
    elif set(names) == set(places) and (items := _items(mask, len(places))):
        return dict(zip(places, items, strict=True))
    container = "dict" if isinstance(space, spaces.Dict) else "tuple"
    if children is None:
        container = "dict or tuple"
    form = f"a {container} with a mask for each of the parts {list(names)}"
    refuse(mask, "action=" if children is None else space, form)


def mask_table(space: Space, mask: object) -> np.ndarray:
    """``[*space.shape, most values]``: whether each component may take each of its values."""
    found = categories(space)
    assert found is not None
    table = found.exists
    if mask is None:
        return table
    form = f"one row of {found.counts.sum()} flags (booleans, or 0 and 1)"
    if isinstance(space, spaces.MultiBinary):
        form = f"an int for each bit (0 or 1 fixes it, and 2 leaves it free), or {form}"
        bits = _as_numbers(mask)
        # Booleans do not count: True may as well mean that a bit is free as that it is 1.
        if bits is not None and bits.shape == space.shape and bits.dtype != bool:
            if np.isin(bits, (0, 1, 2)).all():
                return np.stack([bits != 1, bits != 0], -1)
    elif found.counts.ndim:
        form = f"a row of flags for each component, or {form}"
    if (flags := as_flags(mask, found.counts)) is None:
        refuse(mask, space, form)
    table[table.copy()] = flags
    return table


def as_flags(mask: object, counts: np.ndarray) -> np.ndarray | None:
    """``mask`` as one row of booleans, if it is one row or has a row for each of the ``counts``."""
    numbers = _as_numbers(mask)
    if numbers is not None and numbers.shape == (counts.sum(),):
        flags = numbers.astype(bool)
        return flags if (flags == numbers).all() else None
    if not counts.ndim or not (items := _items(mask, len(counts))):
        return None
    rows = [row for row in map(as_flags, items, counts) if row is not None]
    return np.concatenate(rows) if len(rows) == len(counts) else None


def require_all_allowed(mask: object, action: str) -> None:
    """For an action that cannot be masked."""
    numbers = _as_numbers(mask)
    if mask is not None and (numbers is None or (numbers != 1).any()):
        refuse(mask, action, "None, as it takes no mask")


def refuse(mask: object, action: object, form: str) -> NoReturn:
    raise ValueError(
        f"The action mask for {action} must be {form}; got {mask!r:.80}. Pass mask=, a function "
        "that returns the mask in that form."
    )


def _items(mask: object, count: int) -> list[object]:
    """The items of a sequence of that length. Anything else has none."""
    if isinstance(mask, list | tuple) or (isinstance(mask, np.ndarray | Tensor) and mask.ndim):
        return list(mask) if len(mask) == count else []
    return []


def _as_numbers(mask: object) -> np.ndarray | None:
    try:
        array = as_array(mask) if isinstance(mask, Tensor) else np.asarray(mask)
    except ValueError:  # rows of several lengths
        return None
    return array if array.dtype.kind in "biuf" else None


def _option_count(space: Space) -> int:
    found = (categories(leaf) for _, leaf in leaf_spaces(space))
    return sum(int(values.counts.sum()) for values in found if values is not None)
