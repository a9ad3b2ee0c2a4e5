"""What one agent observes in a fixed-size env: a flat dict of arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.agents.core import AgentGroup
from graphrl.agents.groups import SlotGroup
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.batching.padding import MASKS, Limits, mask_name, pad_graphs, unpad_graphs
from graphrl.integrations.action_spaces import ActionSpaces, Masks
from graphrl.integrations.spaces import MASK, spaces, to_box
from graphrl.specs.fields import Field, Owner, RowFormat, as_array
from graphrl.specs.leaves import EMPTY

Arrays = dict[str, np.ndarray]


def _name(*key: str) -> str:
    """Not with dots, as frameworks name their modules after these."""
    return "/".join(key)


NODE_OF_AGENT = _name("agent", "node")


def mask_key(env_schema: EnvSchema, row_type: Owner) -> str:
    """The entry that marks the real rows of a node or edge type."""
    return _name(MASKS, mask_name(env_schema.graph, row_type))


class PaddedFormat:
    """Writes the observations of one group, and reads batches of them back.

    Attributes:
        space: the observation space.
        mask_key: the entry with the legal actions, if any are discrete. Libraries pass an
            ``"action_mask"`` to ``sample``, and only ``Discrete`` takes one row of flags there.
    """

    def __init__(self, env_schema: EnvSchema, group: AgentGroup, limits: Limits) -> None:
        self._env_schema, self._group, self._limits = env_schema, group, limits
        self.actions = ActionSpaces(group, limits, padded=True)
        self._fields = {_name(*field.key): field for field in env_schema.graph.fields}
        self._row_masks = {mask_key(env_schema, row_type): row_type for row_type in limits}
        self._features = {_name("agent", "observation", *path): path for path in group.observation}
        boxes = [(name, self._box(field)) for name, field in self._fields.items()]
        boxes += [(name, _flags(limits[row_type])) for name, row_type in self._row_masks.items()]
        boxes += [(name, _lone(group.observation[path])) for name, path in self._features.items()]
        if isinstance(group, SlotGroup):
            boxes.append((NODE_OF_AGENT, spaces.Box(-1, limits[group.node_type], (1,), np.int64)))
        self.mask_key = None
        if count := len(self.actions.flags(self.actions.no_options())):
            is_one = isinstance(self.actions.space, spaces.Discrete)
            self.mask_key = MASK if is_one else f"{MASK}s"
            boxes.append((self.mask_key, _flags(count)))
        name, uses = Counter(name for name, _ in boxes).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"A padded observation has its own entry {name!r}. Rename the field.")
        self._boxes = dict(boxes)
        self.space = spaces.Dict(dict(boxes))

    def _box(self, field: Field) -> spaces.Box:
        if field.role == "context":
            return _lone(field.row)
        if field.role == "edge_index":
            nodes = max(self._limits[end] for end in field.ends)
            return spaces.Box(0, nodes, (2, self._limits[field.owner]), np.int64)
        return to_box(field.row, self._limits[field.owner])

    def graph(self, graph: Graphs) -> Arrays:
        """The entries that all agents share, from a batch of one graph."""
        schema = graph.schema
        fields, masks = pad_graphs(schema, graph.to_ragged(), self._limits)
        tensors = {name: fields[field.key] for name, field in self._fields.items()}
        tensors |= {name: masks[mask_name(schema, rows)] for name, rows in self._row_masks.items()}
        return self._as_members({name: as_array(value) for name, value in tensors.items()})

    def agent(self, masks: Masks, slot: TensorDictBase | None = None) -> Arrays:
        """The entries of one agent. ``slot`` is None for a single agent, or one that is gone."""
        entries = {} if self.mask_key is None else {self.mask_key: self.actions.flags(masks)}
        if isinstance(self._group, SlotGroup):
            entries[NODE_OF_AGENT] = np.array([-1 if slot is None else int(slot["node"])])
        for name, path in self._features.items():
            blank = RowFormat(self._group.observation[path]).blank()
            entries[name] = blank if slot is None else as_array(slot["observation", *path])
        return self._as_members(entries)

    def _as_members(self, arrays: Arrays) -> Arrays:
        return {
            name: value.astype(self._boxes[name].dtype).reshape(self._boxes[name].shape)
            for name, value in arrays.items()
        }

    def steps(self, observations: Mapping[str, Tensor]) -> TensorDict:
        """A step for each observation, with its agent alone in a group and every action allowed."""
        schema, group = self._env_schema.graph, self._group
        # Frameworks turn integers into floats.
        fields = {f.key: observations[name].to(f.row.dtype) for name, f in self._fields.items()}
        fields |= {f.key: fields[f.key].reshape(-1, *f.shape) for f in schema.context}
        masks = {
            mask_name(schema, rows): observations[name] for name, rows in self._row_masks.items()
        }
        first = next(iter(masks.values()))
        steps = TensorDict({self._env_schema.key: unpad_graphs(schema, fields, masks)}, len(first))
        shape = steps.batch_size
        if isinstance(group, SlotGroup):
            node = observations[NODE_OF_AGENT].long()
            slots = {"id": torch.where(node < 0, EMPTY, 0), "node": node, "mask": node >= 0}
            steps[group.name], shape = TensorDict(slots, node.shape), node.shape
            for name, path in self._features.items():
                spec = group.observation[path]
                value = observations[name].to(spec.dtype).reshape(*shape, *spec.shape)
                steps[group.key("observation", *path)] = value
        for part in group.parts:
            if part.masked:
                allowed = first.new_ones(*shape, *part.mask_shape, dtype=torch.bool)
                steps[group.key(MASK, *part.path)] = allowed
        return steps


def _lone(spec: TensorSpec) -> spaces.Box:
    """One value gets an axis, as frameworks fail on a ``Box`` without any."""
    return to_box(spec) if spec.shape else to_box(spec, 1)


def _flags(count: int) -> spaces.Box:
    return spaces.Box(0, 1, (count,), np.int8)
