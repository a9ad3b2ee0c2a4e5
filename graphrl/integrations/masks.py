"""Action masks in their standard places and forms.

A mask has the form that Gymnasium's ``space.sample(mask)`` takes, or is the one row of flags that
sb3-contrib takes. The two have different shapes, or else the same meaning.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from torch import Tensor

from graphrl.integrations.spaces import MASK, Name, Space, branches, categories, leaf_spaces, spaces
from graphrl.specs.fields import as_array

MASKS_METHOD = "action_masks"
MASK_NAMES = (MASK, MASKS_METHOD)


def find_mask(*sources: object) -> object:
    """The first mask in these observations and infos, or None."""
    for source in sources:
        for name in MASK_NAMES:
            if isinstance(source, Mapping) and source.get(name) is not None:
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
        masks = split_mask(space, mask)
        return {str(name): read_mask(children[name], masks[name]) for name in masks}
    if categories(space) is None:
        require_all_allowed(mask, str(space))
        return None
    return mask_table(space, mask)


def split_mask(space: Space, mask: object) -> dict[Name, object]:
    """The masks of the parts of a ``Dict`` or ``Tuple`` space, by key or place."""
    children = branches(space) or {}
    if mask is None:
        return {}
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if mask.keys() <= children.keys():
            return dict(mask)
    ends = np.cumsum([_option_count(child) for child in children.values()])
    numbers = _as_numbers(mask)
    if numbers is not None and numbers.ndim == 1:
        if len(numbers) == ends[-1]:
            return dict(zip(children, np.split(numbers, ends[:-1]), strict=True))
    elif isinstance(space, spaces.Tuple) and (items := _items(mask, len(children))):
        return dict(zip(children, items, strict=True))
    container = "dict" if isinstance(space, spaces.Dict) else "tuple"
    refuse(mask, space, f"a {container} with a mask for each of the parts {list(children)}")


def mask_table(space: Space, mask: object) -> np.ndarray:
    """``[*space.shape, most values]``: whether each component may take each of its values."""
    found = categories(space)
    assert found is not None
    exists = np.arange(found.counts.max()) < found.counts[..., None]
    if mask is None:
        return exists
    if isinstance(space, spaces.MultiBinary) and (bits := _as_bits(mask, space)) is not None:
        return np.stack([bits != 1, bits != 0], -1)
    flags = as_flags(mask, int(found.counts.sum()))
    if flags is None:
        flags = _joined_rows(mask, found.counts)
    if flags is None:
        refuse(mask, space, _standard_form(space, found.counts))
    table = np.zeros_like(exists)
    table[exists] = flags
    return table


def as_flags(mask: object, count: int) -> np.ndarray | None:
    """``mask`` as booleans, if it is one row of ``count`` flags."""
    numbers = _as_numbers(mask)
    if numbers is None or numbers.shape != (count,):
        return None
    flags = numbers.astype(bool)
    return flags if (flags == numbers).all() else None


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


def _standard_form(space: Space, counts: np.ndarray) -> str:
    one_row = f"one row of {counts.sum()} flags (booleans, or 0 and 1)"
    if isinstance(space, spaces.MultiBinary):
        return f"an int for each bit (0 or 1 fixes it, and 2 leaves it free), or {one_row}"
    return f"a row of flags for each component, or {one_row}" if counts.ndim else one_row


def _as_bits(mask: object, space: spaces.MultiBinary) -> np.ndarray | None:
    """Booleans do not count: True may as well mean that a bit is free as that it is 1."""
    bits = _as_numbers(mask)
    if bits is None or bits.shape != space.shape or bits.dtype == bool:
        return None
    return bits if np.isin(bits, (0, 1, 2)).all() else None


def _joined_rows(mask: object, counts: np.ndarray) -> np.ndarray | None:
    """The flags of a mask that is nested like ``counts``, with a row for each component."""
    if not counts.ndim:
        return as_flags(mask, int(counts))
    rows = []
    for item, count in zip(_items(mask, len(counts)), counts, strict=False):
        if (row := _joined_rows(item, count)) is None:
            return None
        rows.append(row)
    return np.concatenate(rows) if rows else None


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
