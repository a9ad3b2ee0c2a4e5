"""The action of a group's agents as a Gymnasium space, with its masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.core import ActionPart, AgentGroup, AgentRows, DiscretePart
from graphrl.agents.legal import PASS
from graphrl.agents.per_row import PerRowPart
from graphrl.batching.graphs import Graphs
from graphrl.integrations.spaces import (
    Path,
    Space,
    categories,
    dict_space,
    gymnasium,
    leaf_spaces,
    pick,
    spaces,
    to_box,
    to_space,
)
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Owner, nest, reshaped

Masks = dict[ActionPart, np.ndarray]
"""For each discrete part of an agent, a row of flags for each component, all of one length."""
Values = dict[ActionPart, np.ndarray]


class ActionSpaces:
    """``limits`` has the most rows of each type that an action is about.

    Attributes:
        space: that of the whole action.
        by_part: that of each part.
        counts: how many values each component of a discrete part has.
    """

    def __init__(self, group: AgentGroup, limits: Mapping[Owner, int], padded: bool) -> None:
        if any(part.dependence is not None for part in group.parts):
            raise ValueError(
                "A Gymnasium space takes no After, as a mask cannot depend on another part."
            )
        self.by_part = {part: _space_of(part, limits, padded) for part in group.parts}
        self.space: Any = dict_space(nest({part.path: self.by_part[part] for part in group.parts}))
        found = {part: categories(space) for part, space in self.by_part.items()}
        self.counts = {part: values.counts for part, values in found.items() if values}
        self._lowest = {part: values.lowest for part, values in found.items() if values}

    def masks(self, agents: AgentRows) -> list[Masks]:
        tables = {}
        for part, counts in self.counts.items():
            table = tables[part] = np.zeros((len(agents), *counts.shape, counts.max()), bool)
            if not isinstance(part, DiscretePart):  # a value for each row, which has no mask
                table[:] = np.arange(counts.max()) < counts[..., None]
                continue
            options = part.options(agents)
            if part.kind != "selection":
                table.flat[options.source.cpu().numpy()] = True
                continue
            rows = options.action.cpu().numpy()
            if (rows >= (most := counts - part.optional)).any():
                raise ValueError(f"Row {rows.max()} can be chosen, but max_options is {most}.")
            table[options.choices.segment_ids.cpu().numpy(), rows] = True
        return [{part: tables[part][agent] for part in tables} for agent in range(len(agents))]

    def no_options(self) -> Masks:
        return {
            part: np.zeros((*counts.shape, counts.max()), bool)
            for part, counts in self.counts.items()
        }

    def flags(self, masks: Masks) -> np.ndarray:
        """A flag for each value of each discrete component, in the order of ``space``."""
        parts: dict[Path, ActionPart] = {part.path: part for part in self.counts}
        flags = [np.zeros(0, bool)]
        for path, _ in leaf_spaces(self.space):
            if path in parts:
                mask, counts = masks[parts[path]], self.counts[parts[path]]
                flags.append(mask[np.arange(mask.shape[-1]) < counts[..., None]])
        return np.concatenate(flags)

    def split(self, action: object) -> Values:
        return {
            part: reshaped(np.asarray(pick(action, part.path)), space.shape or (), repr(part.label))
            for part, space in self.by_part.items()
        }

    def illegal_parts(self, values: Values, masks: Masks) -> list[ActionPart]:
        def allows(part: ActionPart, mask: np.ndarray) -> bool:
            option = values[part] - self._lowest[part]
            chosen = np.arange(mask.shape[-1]) == np.expand_dims(option, -1)
            return bool((chosen & mask).any(-1).all())

        masked = [part for part in masks if isinstance(part, DiscretePart)]
        return [part for part in masked if not allows(part, masks[part])]

    def first_legal(self, part: ActionPart, masks: Masks) -> np.ndarray:
        return np.asarray(masks[part].argmax(-1) + self._lowest[part])

    def to_tensor(self, part: ActionPart, value: np.ndarray, graph: Graphs) -> Tensor:
        """One agent's value, as a step holds it."""
        each = part.each if isinstance(part, PerRowPart) else part
        if isinstance(each, CategoricalPart):
            value = value - self._lowest.get(part, 0) + each.lowest
        tensor = torch.tensor(value).to(part.spec.dtype).to(graph.device)
        if isinstance(part, PerRowPart):
            rows = tensor[: graph.segments[part.row_type].total]
            return Ragged.from_list([rows])[0]
        if part.optional and value == self.counts[part] - 1:
            tensor.fill_(PASS)
        return tensor


def _space_of(part: ActionPart, limits: Mapping[Owner, int], padded: bool) -> Space:
    if part.kind == "selection":
        return spaces.Discrete(limits[part.row_type] + part.optional)
    if isinstance(part, PerRowPart):
        each = _space_of(part.each, limits, padded)
        return gymnasium.vector.utils.batch_space(each, limits[part.row_type])
    if not isinstance(part, CategoricalPart):
        return to_box(part.spec) if padded else to_space(part.spec)
    if not isinstance(space := to_space(part.spec), spaces.Box):
        return space
    # An integer Box samples without a mask.
    counts = part.offered.sum(-1)
    start = np.zeros_like(part.lowest) if padded else part.lowest  # frameworks ignore a start
    if counts.shape:
        return spaces.MultiDiscrete(counts, start=start)
    return spaces.Discrete(int(counts), start=int(start))
