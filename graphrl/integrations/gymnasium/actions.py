"""Between the parts of our action and a Gymnasium env's ``action_space``.

The space is None where it does not describe our action, as when the user translates that.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, TensorSpec

from graphrl.agents.core import ActionPart
from graphrl.agents.selection import SelectionPart
from graphrl.integrations.masks import as_flags, mask_table, refuse, split_mask
from graphrl.integrations.spaces import ArraySpace, Space, branches, categories, to_env
from graphrl.specs.actions import After, Selection, without_after
from graphrl.specs.convert import Labels
from graphrl.specs.fields import Field, GraphSchema, Key, RowType
from graphrl.specs.graph import BaseGraphSpec, FieldSpec, schema_of

_TRANSLATE = "Make action= and action_space agree, or pass env_action= to translate the action."


# The parts of an action


def split_by_part(
    parts: ActionPart | dict[str, Any], space: Space | None, mask: object
) -> Iterator[tuple[ActionPart, Space | None, object]]:
    """Each part in these nested dicts, with the env's space and mask for it."""
    if not isinstance(parts, dict):
        yield parts, space, mask
        return
    if isinstance(space, spaces.MultiDiscrete) and all(name.isdigit() for name in parts):
        space = spaces.Tuple([space[place] for place in range(len(space))])
    children = {str(name): child for name, child in (branches(space) or {}).items()}
    if children and children.keys() != parts.keys():
        raise ValueError(f"action= has the parts {list(parts)}, unlike {space}. {_TRANSLATE}")
    masks = split_mask(space, mask, parts)
    for name, part in parts.items():
        yield from split_by_part(part, children.get(name), masks.get(name))


def assemble(space: Space | None, parts: object) -> object:
    """Nested dicts of finished parts, in the dicts and tuples of ``space``."""
    if not isinstance(parts, dict):
        return parts
    if isinstance(space, spaces.MultiDiscrete) and all(name.isdigit() for name in parts):
        return np.array([parts[str(place)] for place in range(len(space))], space.dtype)
    if (children := branches(space)) is None:
        return parts
    action = {name: assemble(child, parts[str(name)]) for name, child in children.items()}
    return action if isinstance(space, spaces.Dict) else tuple(action.values())


def nested_like(action: Any, values: Mapping[Key, object], path: Key = ()) -> object:
    """The values of the parts, in the dicts, lists and tuples of the declared ``action``."""
    if path in values:
        return values[path]
    if isinstance(action, list | tuple):
        items = [nested_like(part, values, (*path, str(n))) for n, part in enumerate(action)]
        return items if isinstance(action, list) else tuple(items)
    return {name: nested_like(action[name], values, (*path, str(name))) for name in action.keys()}


# Parts that are values


def to_member(space: Space | None, part: ActionPart, value: Any) -> object:
    """The value of a part that is no selection, as a member of ``space``.

    Zeros fill up a space that was made for a larger graph.
    """
    if type(space) is spaces.Discrete and type(part.spec) is Categorical and type(value) is int:
        if value < space.n:  # the common case, kept fast
            return value + int(space.start)
    if part.kind == "per_row" and isinstance(space, spaces.Sequence):
        rows = [_fitted(space.feature_space, part, row) for row in value]
        return np.array(rows) if space.stack else tuple(rows)
    if isinstance(space, spaces.Tuple) and np.ndim(value):
        if len(value) > len(space):
            raise ValueError(f"{part.label!r} has {len(value)} rows, too many for {space}.")
        rows = [*value, *[np.zeros_like(value[0])] * (len(space) - len(value))]
        return tuple(_fitted(child, part, row) for child, row in zip(space, rows, strict=True))
    if part.kind == "per_row" and isinstance(space, ArraySpace):
        missing = int(np.prod(space.shape or ())) - value.size
        value = np.pad(value.ravel(), (0, max(missing, 0)))
    return _fitted(space, part, value)


def _fitted(space: Space | None, part: ActionPart, value: object) -> object:
    if not isinstance(space, ArraySpace):
        return value
    array, found = np.asarray(value), categories(space)
    fits = array.size == math.prod(space.shape or ())
    if fits and found is not None:
        array = array.reshape(found.counts.shape)
        if isinstance(part.format.row, Bounded):  # its values are the env's, and not from 0
            array = array - found.lowest
        is_inside = bool(((array >= 0) & (array < found.counts)).all())
        fits = is_inside and not part.format.row.dtype.is_floating_point
    if not fits:
        raise ValueError(
            f"{part.label!r} has {array.size} values, {array.ravel().tolist()!r:.80}, which do "
            f"not fit the env's {space}. Categories count from 0. {_TRANSLATE}"
        )
    return to_env(space, array)


# Parts that select a node or an edge


def with_legal_fields(
    spec: BaseGraphSpec, parts: Mapping[Key, TensorSpec], legal: bool | Collection[str]
) -> tuple[BaseGraphSpec, dict[Key, TensorSpec]]:
    """Give the selections a field each, which is how the env's mask reaches the policy."""
    paths = {
        ".".join(path) or "action": path
        for path, part in parts.items()
        if isinstance(without_after(part), Selection) and without_after(part).mask_field is None
    }
    if isinstance(legal, bool):
        legal = list(paths) if legal else []
    if isinstance(legal, str) or not set(legal) <= paths.keys():
        raise ValueError(f"legal must be True, False or a list from {list(paths)}; got {legal!r}.")
    schema, spec, parts = schema_of(spec), spec.clone(), dict(parts)
    for path in (path for name, path in paths.items() if name in legal):
        part, selection = parts[path], without_after(parts[path]).clone()
        selection.mask_field = name = "_".join(("legal", *path))
        row_type = selection.row_type_in(schema, "The action")
        key = (*_rows_field(schema, row_type).key[:-1], name)
        if spec.get(key, None) is not None:
            raise ValueError(
                f"The graph has a field {name!r} already. If it marks the legal rows, pass "
                f"mask={name!r} to the selection. If not, rename it, or pass legal=False."
            )
        flag = Binary(1, dtype=torch.bool)
        spec[key] = FieldSpec(flag, "node" if isinstance(row_type, str) else "edge", row_type)
        if isinstance(part, After):
            selection = After(part.earlier, selection, among=part.among, edge_type=part.edge_type)
        parts[path] = selection
    return spec, parts


def _rows_field(schema: GraphSchema, row_type: RowType) -> Field:
    """A field of the node type, or the edge type's ``edge_index``."""
    return next(field for field in schema.fields if field.owner == row_type)


class RowActions(NamedTuple):
    """What the env's actions mean for a selection on one observed graph.

    Attributes:
        actions: for each row, the env's action.
        legal: for each row, whether that action is in the space and allowed by the mask.
        passing: the env's action for a pass, in a list that is empty if a pass is not allowed.
        stray: the allowed actions that neither select a row nor pass, and may do something else.
    """

    actions: Sequence[object] | np.ndarray
    legal: np.ndarray
    passing: Sequence[object] = ()
    stray: Sequence[int] = ()


def row_actions(
    part: SelectionPart,
    schema: GraphSchema,
    graph: Mapping[Key, np.ndarray],
    labels: Labels | None,
    space: Space | None,
    mask: object,
    first: bool,
) -> RowActions:
    """``space`` and ``mask`` are the env's for ``part``. ``first`` is true after a reset."""
    field = _rows_field(schema, part.row_type)
    rows = graph[field.key]
    if field.role == "edge_index" and space is not None and (pair := _as_pair(space)) is not None:
        if part.optional:
            raise ValueError(f"The env's {space} names an edge by its ends, so it has no pass.")
        return _by_ends(rows.T, labels, space, pair, mask)
    places = np.arange(rows.shape[field.dim]) if labels is None else labels.places
    found = categories(space)
    if space is None or found is None or found.counts.size != 1:
        return _by_name(part, places, labels, mask)
    return _by_number(part, places, labels, space, found.lowest.item(), mask, first)


def _by_number(
    part: SelectionPart,
    places: np.ndarray,
    labels: Labels | None,
    space: Space,
    start: int,
    mask: object,
    first: bool,
) -> RowActions:
    """For a space of one int. A node's action is its int label, or else follows from its place.

    To pass is -1 if the space starts there, and else the last allowed action that selects nothing.
    """
    minus_one_passes = part.optional and start == -1
    if labels is not None and _are_ints(labels.names):
        numbers = np.array(labels.names, np.int64)
    else:
        numbers = places + (0 if minus_one_passes else start)
    allowed = mask_table(space, mask).ravel()
    is_inside = (numbers >= start) & (numbers < start + len(allowed))
    selects = np.zeros_like(allowed)
    selects[numbers[is_inside] - start] = True
    if part.optional and selects.all():
        raise ValueError(
            f"Each action of the env's {space} selects a {part.noun}, and optional=True needs one "
            "more, to pass."
        )
    stray = np.flatnonzero(allowed & ~selects) + start
    passing = stray[:0]
    if part.optional:
        passing = stray[stray == -1] if minus_one_passes else stray[-1:]
        stray = np.setdiff1d(stray, passing)
    # Later in an episode, the graph may shrink to the size of the space by chance.
    may_be_places = len(stray) > 0 or (first and len(allowed) == len(numbers))
    if mask is not None and may_be_places and not is_inside.all():
        raise ValueError(
            f"Entry i of an action mask is about the node labelled {start} + i, and the labels "
            f"{numbers.tolist()!r:.60} do not fit the env's {space}. If an action is not a node's "
            "label, pass env_action= and mask=."
        )
    # The first observation had a row for each action, so a stray one's row has been removed since.
    if mask is None and not first:
        stray = stray[:0]
    legal = _look_up(allowed, numbers - start)
    return RowActions(_members(space, numbers), legal, _members(space, passing), stray.tolist())


def _by_ends(
    ends: np.ndarray, labels: Labels | None, space: Space, pair: spaces.MultiDiscrete, mask: object
) -> RowActions:
    """For a space of two ints, which name the source and the target of an edge."""
    actions: Sequence[Any] | np.ndarray
    if labels is None:
        actions = (ends + pair.start).astype(pair.dtype if space.dtype is None else space.dtype)
        if isinstance(space, spaces.Tuple):
            actions = [tuple(action) for action in actions.tolist()]
    else:
        actions = cast(list[tuple[object, ...]], labels.names)
        if _are_ints([end for name in actions for end in name[:2]]):
            ends = np.array([name[:2] for name in actions]) - pair.start
        elif mask is None:
            return RowActions(actions, np.ones(len(ends), bool))
    sources, targets = mask_table(pair, mask)
    return RowActions(actions, _look_up(sources, ends[:, 0]) & _look_up(targets, ends[:, 1]))


def _by_name(
    part: SelectionPart, places: np.ndarray, labels: Labels | None, mask: object
) -> RowActions:
    """For any other space. As for a ``GraphEnv``, an action is a label or a row, or None."""
    count = int(places.max(initial=-1)) + 1 + part.optional
    allowed = np.ones(count, bool) if mask is None else as_flags(mask, np.array(count))
    if allowed is None:
        last = ", and the last for a pass" if part.optional else ""
        refuse(mask, repr(part.label), f"{count} flags, one for each {part.noun} in order{last}")
    passing = [None] if part.optional and allowed[-1] else []
    actions = range(len(places)) if labels is None else labels.names
    return RowActions(actions, allowed[places], passing)


def _members(space: Space, numbers: np.ndarray) -> Sequence[object]:
    """Each of these numbers as an action in a space of one int."""
    if isinstance(space, spaces.Discrete):
        return numbers.tolist()
    return list(numbers.astype(space.dtype).reshape(len(numbers), *space.shape or ()))


def _look_up(allowed: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """``allowed[entries]``, and false for those that are outside."""
    found = (entries >= 0) & (entries < len(allowed))
    found[found] = allowed[entries[found]]
    return found


def _as_pair(space: Space) -> spaces.MultiDiscrete | None:
    """A space of two ints, be it an array or a ``Tuple``."""
    if isinstance(space, spaces.Tuple) and len(space) == 2:
        source, target = space
        if isinstance(source, spaces.Discrete) and isinstance(target, spaces.Discrete):
            return spaces.MultiDiscrete([source.n, target.n], start=[source.start, target.start])
    if (found := categories(space)) is not None and found.counts.shape == (2,):
        return spaces.MultiDiscrete(found.counts, start=found.lowest)
    return None


def _are_ints(names: Sequence[object]) -> bool:
    kinds = {isinstance(name, Integral) for name in names}
    if len(kinds) > 1:
        raise ValueError(
            f"An action of ints needs node labels that are all ints or none; got {names!r:.80}. "
            "Pass env_action= to translate the action."
        )
    return kinds == {True}
