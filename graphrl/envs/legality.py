"""What the agents of one group may do in one observed graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from graphrl.actions.env_schema import ActionPart
from graphrl.envs.python.slots import Slots
from graphrl.specs.actions import SelectEdge
from graphrl.specs.fields import GraphSchema, Key, as_array
from graphrl.specs.groups import AgentGroup


def read_mask(mask: Any, path: Key, shape: tuple[int, ...] | None, who: str) -> np.ndarray:
    """An author's mask as booleans. ``shape`` is None if that part of the action takes none."""
    if shape is None:
        raise ValueError(
            f"{who}: action_mask is for categorical actions, and "
            f"{'.'.join(('action', *path))!r} is not one. A selection names a field of "
            "the graph instead, as in SelectNode(mask='free')."
        )
    array = as_array(mask) if isinstance(mask, Tensor) else np.asarray(mask)
    flags = array.dtype == bool or np.isin(array, (0, 1)).all()
    if not flags or array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"{who}: expected an action_mask of booleans with shape {list(shape)}, "
            f"got {mask!r:.80}."
        )
    return array.reshape(shape).astype(bool)


def no_option_error(who: str, part: ActionPart) -> ValueError:
    return ValueError(
        f"{who} has no legal option for {part.label!r} in this graph. Give it one (a self loop "
        "can mean 'stay'), or terminate it."
    )


class Rules:
    """Holds a group's masks, and turns its actions into checked Python values."""

    def __init__(
        self,
        schema: GraphSchema,
        group: AgentGroup,
        graph: Mapping[Key, np.ndarray],
        counts: dict[Any, int],
    ) -> None:
        self.schema, self.group, self.graph, self.counts = schema, group, graph, counts
        self.masks: dict[Key, np.ndarray] = {}
        self.slots: Slots | None = None

    def set_masks(self, given: Mapping[Key, Any]) -> dict[Key, np.ndarray]:
        """Take the single agent's mask, and return its entries."""
        if not given and not self.group.masked:
            return {}
        self._allow_all(1)
        self._fill(0, given, None)
        return {("action_mask", *path): mask[0] for path, mask in self.masks.items()}

    def seat(
        self, slots: Slots, seated: Mapping[Any, int], nodes: np.ndarray, given: Mapping[Any, Any]
    ) -> dict[Key, np.ndarray]:
        """Take a group's nodes by slot and its masks by id, and return the masks' entries."""
        self.slots, self.nodes = slots, nodes
        self._allow_all(slots.capacity)
        for agent, mask in given.items():
            if agent in seated:
                self._fill(seated[agent], mask, agent)
        return {(slots.group, "action_mask", *path): mask for path, mask in self.masks.items()}

    def _allow_all(self, rows: int) -> None:
        for part in self.group.parts:
            if part.masked:
                self.masks[part.path] = np.ones((rows, *part.format.shape, part.choices), bool)

    def _fill(self, slot: int, given: Mapping[Key, Any], agent: Any) -> None:
        for path, mask in given.items():
            shape = self.masks[path].shape[1:] if path in self.masks else None
            self.masks[path][slot] = read_mask(mask, path, shape, self._who(agent))

    def _who(self, agent: Any) -> str:
        return "The agent" if self.slots is None else self.slots.label(agent)

    def _sources(self, part: ActionPart) -> np.ndarray | None:
        """The node that each edge leaves, if that limits the choice."""
        if self.slots is None or not isinstance(part.spec, SelectEdge):
            return None
        return self.graph[self.schema.edge_index[part.owner].key][0]

    def require_options(self) -> None:
        alive = {None: 0} if self.slots is None else self.slots.alive
        for part in self.group.parts if alive else ():
            if part.masked:
                mask = self.masks[part.path]
                able: Any = (mask & part.offered).any(-1).reshape(len(mask), -1).all(1)
            elif part.selects and self.slots is None and part.mask_field is None:
                able = [self.counts[part.owner]]
            elif part.selects:
                legal = np.ones(self.counts[part.owner], bool)
                if part.mask_field is not None:
                    legal = self.graph[part.mask_field.key].reshape(-1)
                if (sources := self._sources(part)) is not None:
                    has_edge = np.zeros(self.counts[part.owner[0]], bool)
                    has_edge[sources[legal]] = True
                    able = has_edge[self.nodes]
                else:
                    able = np.full(self.slots.capacity if self.slots else 1, legal.any())
            else:
                continue
            for agent, slot in alive.items():
                if not able[slot]:
                    raise no_option_error(self._who(agent), part)

    def decode(self, part: ActionPart, value: np.ndarray, agent: Any = None, slot: int = 0) -> Any:
        """One agent's value of ``part``, as ``act`` gets it."""
        if part.selects:
            return self._selection(part, int(value), agent, slot)
        try:
            if part.per_row and value.shape != (self.counts[part.owner], *part.format.shape):
                raise ValueError(
                    f"{part.label!r}: expected shape "
                    f"{[self.counts[part.owner], *part.format.shape]}, got {list(value.shape)}. "
                    "For random actions, use RandomPolicy(env)."
                )
            if part.masked and not value.shape:  # the common case, kept fast
                option = int(value) - int(part.lowest)
                if 0 <= option < part.choices and self.masks[part.path][slot, option]:
                    return value.item()
            part.format.check(value, repr(part.label))
            if part.masked:
                picks = (value.astype(np.int64) - part.lowest)[..., None]
                if not np.take_along_axis(self.masks[part.path][slot], picks, -1).all():
                    raise ValueError(
                        f"{part.label!r}: {value} is masked. For legal random actions, use "
                        "RandomPolicy(env)."
                    )
        except ValueError as error:
            raise ValueError(f"{self._who(agent)} took an illegal {error}") from None
        return value.copy() if value.shape else value.item()

    def _selection(self, part: ActionPart, row: int, agent: Any, slot: int) -> int:
        kind = "edge" if isinstance(part.spec, SelectEdge) else "node"
        if not 0 <= row < self.counts[part.owner]:
            fault = f"the graph has {self.counts[part.owner]} {kind}s"
        elif part.mask_field is not None and not self.graph[part.mask_field.key][row]:
            fault = f"{part.mask_field.key[-1]!r} is false there"
        elif (sources := self._sources(part)) is not None and sources[row] != self.nodes[slot]:
            fault = f"that edge leaves node {sources[row]}, and the agent is at {self.nodes[slot]}"
        else:
            return row
        raise ValueError(f"{self._who(agent)} chose {kind} {row} for {part.label!r}, but {fault}.")
