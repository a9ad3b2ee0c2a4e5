"""Action masks, in the places and forms that are usual in Gymnasium and PettingZoo."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from graphrl.integrations.spaces import MASK, branches, categories, leaf_spaces, spaces

METHOD = "action_masks"


def find_mask(*sources: Any) -> Any:
    """The first mask in these observations and infos, or None."""
    for source in sources:
        for name in (MASK, METHOD):
            if isinstance(source, Mapping) and source.get(name) is not None:
                return source[name]
    return None


def mask_method(env: Any) -> Any:
    """The env's ``action_masks`` or None. Wrappers do not pass attributes on, so look inside."""
    if hasattr(env, "has_wrapper_attr"):
        return env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None
    return getattr(env, METHOD, getattr(getattr(env, "unwrapped", None), METHOD, None))


def to_mask(space: Any, mask: Any) -> Any:
    """``mask`` as ``Observation`` takes it for the action ``to_spec(space)``."""
    if mask is None:
        return None
    if (children := branches(space)) is not None:
        parts = {str(n): to_mask(children[n], own) for n, own in split_mask(space, mask).items()}
        return {name: own for name, own in parts.items() if own is not None}
    if (found := categories(space)) is None:
        require_all_allowed(mask, str(space))
        return None
    _, counts = found
    if isinstance(space, spaces.MultiBinary) and sum(map(len, _rows(mask))) == counts.size:
        return _fixed_bits(space, mask)
    return _padded(space, counts, mask)


def split_mask(space: Any, mask: Any) -> dict[Any, Any]:
    """The masks of the parts of a ``Dict`` or ``Tuple`` space, by key or place."""
    children = branches(space) or {}
    if mask is None:
        return {}
    if isinstance(mask, Mapping):
        keys = {str(key): key for key in children}
        if all(str(name) in keys for name in mask):
            return {keys[str(name)]: own for name, own in mask.items()}
    elif _is_sequence(mask) and all(own is None or np.iterable(own) for own in mask):
        if len(mask) == len(children):
            return dict(zip(children, mask, strict=True))
    else:
        flags = as_flags(mask)
        ends = np.cumsum([_option_count(child) for child in children.values()])
        if len(flags) == ends[-1]:
            return dict(zip(children, np.split(flags, ends[:-1]), strict=True))
    raise ValueError(
        f"The action mask for {space} must have a mask for each of the parts {list(children)}, or "
        f"be these end to end; got {mask!r:.80}."
    )


def as_flags(mask: Any) -> np.ndarray:
    """All entries of ``mask`` as one row of booleans."""
    values = np.concatenate(_rows(mask))
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise ValueError(f"An action mask holds booleans, or 0 and 1; got {mask!r:.80}.")
    return values.astype(bool)


def require_all_allowed(mask: Any, action: str) -> None:
    if mask is not None and not as_flags(mask).all():
        raise ValueError(f"The env's action mask forbids something, but {action} takes no mask.")


def _is_sequence(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, Mapping | Set | str)


def _rows(mask: Any) -> list[np.ndarray]:
    """The innermost rows of nested sequences, which may differ in length."""
    if isinstance(mask, torch.Tensor):
        mask = mask.cpu().numpy()
    if _is_sequence(mask) and len(mask) and _is_sequence(mask[0]):
        return [row for own in mask for row in _rows(own)]
    return [np.atleast_1d(mask)]


def _option_count(space: Any) -> int:
    found = [categories(leaf) for _, leaf in leaf_spaces(space)]
    return sum(int(counts.sum()) for _, counts in filter(None, found))


def _padded(space: Any, counts: np.ndarray, mask: Any) -> np.ndarray:
    """A row for each component, as long as the longest."""
    flags, lengths = as_flags(mask), [len(row) for row in _rows(mask)]
    exists = np.arange(counts.max()) < counts[..., None]
    if lengths == [exists.shape[-1]] * counts.size:
        return flags.reshape(exists.shape)
    is_flat = len(lengths) == 1 or max(lengths) == 1
    if lengths == counts.ravel().tolist() or (is_flat and len(flags) == counts.sum()):
        padded = np.zeros(exists.shape, bool)
        padded[exists] = flags
        return padded
    raise ValueError(
        f"The action mask for {space} must have {counts.sum()} entries, in one row or in a row for "
        f"each component; got {mask!r:.80}."
    )


def _fixed_bits(space: spaces.MultiBinary, mask: Any) -> np.ndarray:
    """Gymnasium's own form: 0 and 1 fix a bit, and 2 leaves it free."""
    codes = np.concatenate(_rows(mask)).reshape(space.shape)
    if codes.dtype == bool or not np.isin(codes, (0, 1, 2)).all():
        raise ValueError(
            f"The action mask for {space} must have two flags for each bit, or one int: 0 or 1 to "
            f"fix the bit and 2 to leave it free; got {mask!r:.80}."
        )
    return np.stack([codes != 1, codes != 0], -1)
