"""What the agents of one group may do in one observed graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from graphrl.agents.groups import AgentGroup
from graphrl.agents.part import ActionPart, Scene
from graphrl.agents.selection import SelectionPart
from graphrl.envs.python.slots import Slots
from graphrl.specs.fields import Key, Owner, RowType, as_array
from graphrl.specs.ids import AgentId
from graphrl.specs.networkx_graphs import Labels


def read_mask(mask: Any, path: Key, shape: tuple[int, ...] | None, who: str) -> np.ndarray:
    """An author's mask as booleans. ``shape`` is None if that part of the action takes none."""
    if shape is None:
        raise ValueError(
            f"{who}: action_mask is for categorical actions and optional selections, and "
            f"{'.'.join(('action', *path))!r} is not one. A selection names a field of "
            "the graph instead, as in SelectNode(mask='free'). For an action with parts, give a "
            "dict with a mask by part."
        )
    array = as_array(mask) if isinstance(mask, Tensor) else np.asarray(mask)
    flags = array.dtype == bool or np.isin(array, (0, 1)).all()
    if not flags or array.squeeze().shape != tuple(size for size in shape if size != 1):
        hint = " That of a selection says only whether it may pass." if shape[-1] == 1 else ""
        raise ValueError(
            f"{who}: expected an action_mask of booleans with shape {list(shape)}, "
            f"got {mask!r:.80}.{hint}"
        )
    return array.reshape(shape).astype(bool)


def no_option_error(who: str, part: ActionPart) -> ValueError:
    later = part.later if isinstance(part, SelectionPart) else []
    condition = f" from which {[own.name for own in later]} can be completed" if later else ""
    return ValueError(
        f"{who} has no legal option for {part.label!r} in this graph{condition}. Give it one (a "
        "selection with optional=True may pass), or terminate it."
    )


class Rules:
    """Holds a group's masks, and turns its actions into checked Python values."""

    def __init__(
        self,
        group: AgentGroup,
        graph: Mapping[Key, np.ndarray],
        counts: Mapping[Owner, int],
        labels: Mapping[RowType, Labels] | None = None,
    ) -> None:
        self._labels = labels or {}
        self.group, self.scene = group, Scene(graph, counts, {})
        self.slots: Slots | None = None

    def set_masks(self, given: Mapping[Key, Any]) -> dict[Key, np.ndarray]:
        """Take the single agent's mask, and return its entries."""
        self._allow_all(1)
        self._fill(0, given, None)
        return {("action_mask", *path): mask[0] for path, mask in self.scene.masks.items()}

    def seat(
        self,
        slots: Slots,
        seated: Mapping[AgentId, int],
        nodes: np.ndarray,
        given: Mapping[AgentId, Mapping[Key, Any]],
    ) -> dict[Key, np.ndarray]:
        """Take a group's nodes by slot and its masks by id, and return the masks' entries."""
        self.slots, self.scene.nodes, self.scene.acting = slots, nodes, slots.acting.values()
        self._allow_all(slots.capacity)
        for agent, mask in given.items():
            if agent in seated:
                self._fill(seated[agent], mask, agent)
        masks = self.scene.masks
        return {(slots.group, "action_mask", *path): mask for path, mask in masks.items()}

    def _allow_all(self, rows: int) -> None:
        for part in self.group.parts:
            if part.masked:
                self.scene.masks[part.path] = np.ones((rows, *part.mask_shape), bool)

    def _fill(self, slot: int, given: Mapping[Key, Any], agent: AgentId | None) -> None:
        masks = self.scene.masks
        for path, mask in given.items():
            shape = masks[path].shape[1:] if path in masks else None
            masks[path][slot] = read_mask(mask, path, shape, self._who(agent))

    def _who(self, agent: AgentId | None) -> str:
        return "The agent" if self.slots is None else self.slots.label(agent)

    def require_options(self) -> None:
        acting: Mapping[Any, int] = {None: 0} if self.slots is None else self.slots.acting
        if not acting:
            return
        for part in self.group.parts:
            # The options of an earlier part are those that leave one for the later parts.
            able = part.dependence is not None or part.has_option_in(self.scene)
            if able is True:
                continue
            for agent, slot in acting.items():
                if able is False or not able[slot]:
                    raise no_option_error(self._who(agent), part)

    def decode(
        self, values: Sequence[np.ndarray], agent: AgentId | None = None, slot: int = 0
    ) -> dict[Key, Any]:
        """One agent's value of each part, by path and as ``act`` gets them."""
        decoded: dict[Key, Any] = {}
        try:
            for part, value in zip(self.group.parts, values, strict=True):
                decoded[part.path] = self._decode_part(part, value, slot, decoded)
        except ValueError as error:
            raise ValueError(f"{self._who(agent)} {error}") from None
        if not self._labels:
            return decoded
        return {part.path: self._labelled(part, decoded[part.path]) for part in self.group.parts}

    def decode_all(
        self, values: Sequence[np.ndarray], acting: Mapping[AgentId, int]
    ) -> dict[AgentId, dict[Key, Any]]:
        """As :meth:`decode` for each agent, from each part's values by slot."""
        parts, slots = self.group.parts, list(acting.values())
        if not self._labels and not any(part.dependence for part in parts):
            with suppress(ValueError):  # which comes again below, with the agent's name
                decoded: dict[AgentId, dict[Key, Any]] = {agent: {} for agent in acting}
                for part, by_slot in zip(parts, values, strict=True):
                    column = part.decode_all(self.scene, by_slot, slots)
                    for own, value in zip(decoded.values(), column, strict=True):
                        own[part.path] = value
                return decoded
        return {
            agent: self.decode([value[slot] for value in values], agent, slot)
            for agent, slot in acting.items()
        }

    def _decode_part(
        self, part: ActionPart, value: np.ndarray, slot: int, before: Mapping[Key, Any]
    ) -> Any:
        if (dependence := part.dependence) is None:
            return part.decode(self.scene, value, slot)
        earlier = dependence.earlier
        if (chosen := before[earlier.path]) is None:
            return None
        decoded = part.decode(self.scene, value, slot)
        if part.points_at is not None and decoded is not None:
            if not dependence.goes_with(self.scene, chosen, decoded):
                raise ValueError(
                    f"chose {decoded} for {part.label!r}, which is not among the "
                    f"{dependence.among} of {earlier.noun} {chosen}, its {earlier.label!r}."
                )
        return decoded

    def _labelled(self, part: ActionPart, decoded: Any) -> Any:
        """A value in the labels of a NetworkX graph."""
        if part.row_type is None or decoded is None:
            return decoded
        names = self._labels[part.row_type].names
        if part.points_at is not None:
            return names[decoded]
        return dict(zip(names, decoded, strict=True))
