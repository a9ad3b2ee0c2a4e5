"""What one agent observes in a fixed-size env: a flat dict of arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.schema import EnvSchema
from graphrl.batching.padding import MASKS, Limits, mask_name, pad_graphs, unpad_graphs
from graphrl.integrations.action_spaces import ActionSpaces, Masks
from graphrl.integrations.spaces import MASK, spaces, to_box
from graphrl.specs.columns import graphs_under, read_columns, read_steps
from graphrl.specs.fields import Field, Key, Owner, RowFormat, as_array
from graphrl.specs.ids import EMPTY

NODE_OF_AGENT = "agent/node"

Arrays = dict[str, np.ndarray]


def mask_key(env_schema: EnvSchema, row_type: Owner) -> str:
    return f"{MASKS}/{mask_name(env_schema.graph, row_type)}"


def _name(key: Key) -> str:
    """Not with dots, as frameworks name their modules after these."""
    return "/".join(key)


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
        self._features = {
            _name(("agent", "observation", *path)): path for path in group.observation
        }
        boxes = [(_name(field.key), self._box(field)) for field in env_schema.graph.fields]
        boxes += [(mask_key(env_schema, own), _flags(limit)) for own, limit in limits.items()]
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
        self.space: Any = spaces.Dict(dict(boxes))

    def _box(self, field: Field) -> spaces.Box:
        if field.role == "context":
            return _lone(field.row)
        if field.role == "edge_index":
            nodes = max(self._limits[end] for end in field.ends)
            return spaces.Box(0, nodes, (2, self._limits[field.owner]), np.int64)
        return to_box(field.row, self._limits[field.owner])

    def graph(self, step: TensorDictBase) -> Arrays:
        """The entries that all agents share, from a step without batch axes."""
        schema, key = self._env_schema.graph, self._env_schema.key
        columns = read_columns(schema, graphs_under(read_steps(step, schema, key), schema, key))
        fields, masks = pad_graphs(schema, columns, self._limits)
        tensors = {_name(key): value for key, value in fields.items()}
        tensors |= {_name((MASKS, name)): mask for name, mask in masks.items()}
        return self._as_members({name: as_array(value) for name, value in tensors.items()})

    def agent(self, masks: Masks, slot: TensorDictBase | None = None) -> Arrays:
        """An agent's own entries. ``slot`` is None for a single agent, and for one that is gone."""
        own = {} if self.mask_key is None else {self.mask_key: self.actions.flags(masks)}
        if isinstance(self._group, SlotGroup):
            own[NODE_OF_AGENT] = np.array([-1 if slot is None else int(slot["node"])])
        for name, path in self._features.items():
            blank = RowFormat(self._group.observation[path]).blank()
            own[name] = blank if slot is None else as_array(slot["observation", *path])
        return self._as_members(own)

    def _as_members(self, arrays: Arrays) -> Arrays:
        return {
            name: value.astype(self.space[name].dtype).reshape(self.space[name].shape)
            for name, value in arrays.items()
        }

    def steps(self, observations: Mapping[str, Tensor]) -> TensorDict:
        """A step for each observation, with its agent alone in a group and every action allowed."""
        schema, group = self._env_schema.graph, self._group
        # Frameworks turn integers into floats.
        fields = {f.key: observations[_name(f.key)].to(f.row.dtype) for f in schema.fields}
        fields |= {f.key: fields[f.key].reshape(-1, *f.shape) for f in schema.context}
        masks = {
            mask_name(schema, own): observations[mask_key(self._env_schema, own)]
            for own in self._limits
        }
        first = next(iter(masks.values()))
        steps = TensorDict({self._env_schema.key: unpad_graphs(schema, fields, masks)}, len(first))
        shape = steps.batch_size
        if isinstance(group, SlotGroup):
            node = observations[NODE_OF_AGENT].long()
            own = {"id": torch.where(node < 0, EMPTY, 0), "node": node, "mask": node >= 0}
            steps[group.name], shape = TensorDict(own, node.shape), node.shape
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
