"""Which nodes or edges a Gymnasium env's actions select, and which of them are legal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from graphrl.agents.part import ActionPart
from graphrl.integrations.masks import as_flags, to_mask
from graphrl.integrations.spaces import categories, spaces
from graphrl.specs.actions import SelectEdge
from graphrl.specs.fields import GraphSchema, Key
from graphrl.specs.networkx_graphs import Labels


@dataclass
class Choice:
    """The options of a selection in one observed graph.

    Attributes:
        actions: for each row, the env's action.
        legal: for each row, whether that action is in the space and allowed by the mask.
        masked: whether the env gave a mask.
        stray: the allowed actions that select no row.
        passing: for an optional selection, the env's action for a pass, in a list that is empty
            if the mask forbids it.
    """

    actions: Any
    legal: np.ndarray
    masked: bool
    stray: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    passing: list[Any] = field(default_factory=list)


def make_choice(
    schema: GraphSchema,
    part: ActionPart,
    graph: Mapping[Key, np.ndarray],
    labels: Labels | None,
    space: Any,
    mask: Any,
    *,
    first: bool,
) -> Choice:
    """``space`` and ``mask`` are the env's for ``part``. ``first`` is true after a reset."""
    if isinstance(part.spec, SelectEdge):
        ends = graph[schema.edge_index[part.row_type].key].T
        if (pair := _as_pair(space)) is not None:
            if part.optional:
                raise ValueError(f"The env's {space} names an edge by its ends, so it has no pass.")
            choice = _by_ends(ends, labels, pair, mask)
            if labels is None and isinstance(space, spaces.Tuple):
                choice.actions = [tuple(action) for action in choice.actions.tolist()]
            elif labels is None:
                choice.actions = choice.actions.astype(space.dtype)
            return choice
        rows = len(ends)
    else:
        rows = len(graph[schema.nodes[str(part.row_type)][0].key])
    return _by_number(rows, labels, space, mask, first, part.optional)


def _by_number(
    rows: int, labels: Labels | None, space: Any, mask: Any, first: bool, optional: bool
) -> Choice:
    """Entry ``i`` of a mask is about the action ``start + i``.

    That is the node with this label if NetworkX labels the nodes with ints, and else the ``i``-th
    node or edge. To pass is -1 if the space starts there, and else the last allowed action that
    selects nothing.
    """
    start, size = _range_of(space)
    if size is None and mask is None:
        names = range(rows) if labels is None else labels.names
        return Choice(names, np.ones(rows, bool), False, passing=[None])
    minus_one_passes = optional and start == -1
    entries = np.arange(rows) if labels is None else labels.places
    by_label = labels is not None and _are_ints(labels.names)
    if labels is not None and by_label:
        entries = np.array(labels.names, np.int64) - start
    elif minus_one_passes:
        entries = entries + 1

    needed = int(entries.max(initial=-1)) + 1
    given = np.ones(size or 0, bool) if mask is None else as_flags(mask)
    allowed = given[:size]
    inside = (entries >= 0) & (entries < len(allowed))
    unused = allowed.copy()
    unused[entries[inside]] = False

    fits = len(given) >= needed if size is None else len(given) in (size, needed)
    if mask is not None and not inside.all():
        # Signs of a mask that lists labelled nodes in their order. Later in an episode, the graph
        # may shrink to the mask's length by chance.
        fits = fits and not unused.any() and not (first and len(allowed) == rows)
    if not fits:
        rule = f"the i-th of the graph's {needed} nodes or edges"
        if by_label:
            rule = f"the node labelled {start} + i, of {(entries + start).tolist()!r:.60}"
        raise ValueError(
            f"An action mask of {len(given)} entries does not fit the graph and the env's {space}. "
            f"Entry i is about {rule}."
        )

    actions: Any = range(rows) if labels is None else labels.names
    if size is not None:
        actions = _as_members(space, entries + start)
    stray = np.flatnonzero(unused) + start
    choice = Choice(actions, _look_up(allowed, entries), mask is not None, stray)
    if not optional:
        return choice
    if size is not None and np.isin(np.arange(size), entries).all():
        raise ValueError(
            f"Each action of the env's {space} selects one of {rows} nodes or edges, and "
            "optional=True needs one more, to pass."
        )
    if minus_one_passes:
        passes = stray[stray == -1]
    elif len(given) == needed and size is not None and needed < size:  # a mask of the rows alone
        passes = np.array([start + size - 1])
    else:
        passes = stray[-1:]
    choice.stray = np.setdiff1d(stray, passes)
    if size is not None:
        choice.passing = list(_as_members(space, passes))
    else:
        choice.passing = [None] if len(given) == needed else passes.tolist()
    return choice


def _as_members(space: Any, numbers: np.ndarray) -> Any:
    if isinstance(space, spaces.Discrete):
        return numbers.tolist()
    return numbers.astype(space.dtype).reshape(len(numbers), *space.shape)


def _by_ends(
    ends: np.ndarray, labels: Labels | None, pair: spaces.MultiDiscrete, mask: Any
) -> Choice:
    """An edge is legal if its source is for the first component, and its target for the second."""
    actions: Any = ends + pair.start
    if labels is not None:
        actions = labels.names
        if _are_ints([end for name in actions for end in name[:2]]):
            ends = np.array([name[:2] for name in actions]) - pair.start
        elif mask is None:
            return Choice(actions, np.ones(len(ends), bool), False)
    allowed = np.arange(pair.nvec.max()) < pair.nvec[:, None]
    if mask is not None:
        allowed &= to_mask(pair, mask)
    legal = _look_up(allowed[0], ends[:, 0]) & _look_up(allowed[1], ends[:, 1])
    return Choice(actions, legal, mask is not None)


def _look_up(allowed: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """``allowed[entries]``, and false for those that are outside."""
    found = (entries >= 0) & (entries < len(allowed))
    found[found] = allowed[entries[found]]
    return found


def _range_of(space: Any) -> tuple[int, int | None]:
    """The first value and the size of a space of one int. Any other space has no size."""
    if (found := categories(space)) is not None and found[1].size == 1:
        lowest, counts = found
        return lowest.item(), counts.item()
    return 0, None


def _as_pair(space: Any) -> spaces.MultiDiscrete | None:
    """A space of two ints, however it is written."""
    if isinstance(space, spaces.Tuple):
        if len(space) == 2 and all(isinstance(own, spaces.Discrete) for own in space):
            source, target = space
            return spaces.MultiDiscrete([source.n, target.n], start=[source.start, target.start])
    elif (found := categories(space)) is not None and found[1].shape == (2,):
        lowest, counts = found
        return spaces.MultiDiscrete(counts, start=lowest)
    return None


def _are_ints(names: list[Any]) -> bool:
    kinds = {isinstance(name, Integral) for name in names}
    if len(kinds) > 1:
        raise ValueError(
            "An action of ints or an action mask needs node labels that are all ints or none; "
            f"got {names!r:.80}."
        )
    return kinds == {True}
