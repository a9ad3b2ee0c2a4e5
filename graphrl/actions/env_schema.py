"""Who acts in an env, and how, as read from its specs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)

from graphrl.batching.collate import Graphs
from graphrl.specs.actions import PerNode, PerRow, SelectEdge, Selection, SelectNode
from graphrl.specs.convert import with_graph_tensors
from graphrl.specs.fields import Field, GraphSchema, Key, RowFormat
from graphrl.specs.graph import BaseGraphSpec, find_graph_spec, schema_of, unbatched
from graphrl.specs.groups import AgentGroup, SingleAgent, SlotGroup
from graphrl.specs.stacks import FlatStack
from graphrl.specs.trees import leaves

_MOST_INTEGERS = 100_000


@dataclass(frozen=True, eq=False)
class ActionPart:
    """One leaf of an action.

    Attributes:
        path: its place under ``"action"``; empty unless the action is a dict.
        owner: for an action on the graph, the node or edge type that it is about.
        mask_field: for a selection, the field that says which rows are legal.
        masked: whether the observation has an ``"action_mask"`` for it.
    """

    path: Key
    spec: TensorSpec
    owner: Any
    mask_field: Field | None
    masked: bool

    @cached_property
    def format(self) -> RowFormat:
        """The form of one value."""
        return RowFormat(self.spec.row if isinstance(self.spec, PerRow) else self.spec)

    @cached_property
    def selects(self) -> bool:
        return isinstance(self.spec, Selection)

    @cached_property
    def per_row(self) -> bool:
        return isinstance(self.spec, PerRow)

    @cached_property
    def choices(self) -> int:
        """The largest number of options of a categorical value; 0 for any other."""
        row = self.format.row
        if isinstance(row, MultiCategorical):
            return int(row.nvec.max())
        if _is_integer_box(row):
            return int((row.high.long() - row.low.long()).max()) + 1
        return int(row.space.n) if isinstance(row, Categorical) else 0

    @cached_property
    def lowest(self) -> np.ndarray:
        """The value of the first option of each categorical value."""
        low, _ = self.format.bounds or (0, None)
        return np.broadcast_to(low, self.format.shape).astype(np.int64)

    @cached_property
    def offered(self) -> np.ndarray:
        """``[*shape, choices]``: which options each value has, as some may have fewer."""
        _, high = self.format.bounds or (0, self.choices - 1)
        return np.arange(self.choices) <= np.expand_dims(high - self.lowest, -1)

    @property
    def continuous(self) -> bool:
        return not (self.selects or self.choices)

    @property
    def label(self) -> str:
        return ".".join(("action", *self.path))


@dataclass(frozen=True, eq=False)
class EnvSchema:
    """All that a policy needs to know about an env. No size or capacity is part of it."""

    spec: BaseGraphSpec
    key: Key
    groups: tuple[AgentGroup, ...]

    @cached_property
    def graph(self) -> GraphSchema:
        return schema_of(self.spec)

    @classmethod
    def of(cls, env: Any) -> EnvSchema:
        if isinstance(env, EnvSchema):
            return env
        if not isinstance(getattr(env, "full_observation_spec", None), Composite):
            raise TypeError(
                f"Expected an instance of a TorchRL env, got {env!r}. Wrap other envs with "
                "from_gymnasium or from_pettingzoo."
            )
        observed, actions = env.full_observation_spec, env.full_action_spec
        key, spec = find_graph_spec(observed)
        schema = schema_of(spec)
        groups = []
        for name, action in actions.items():
            if name == "action":
                masks = _mask_paths(observed)
                groups.append(
                    make_group(schema, None, _shared_action(name, action, actions.ndim), masks)
                )
                continue
            slots = observed.get(name, None)
            if not (
                isinstance(action, Composite)
                and isinstance(slots, Composite)
                and "action" in action.keys()
                and {"id", "node", "mask"} <= set(slots.keys())
            ):
                raise ValueError(
                    f"The env's action {name!r} must be named 'action', at the root or in a "
                    "group of slots that observes 'id', 'node' and 'mask'."
                )
            ndim = slots["id"].ndim
            features = slots.get("observation", None)
            groups.append(
                make_group(
                    schema,
                    name,
                    _shared_action(name, action["action"], ndim),
                    _mask_paths(slots),
                    getattr(slots["node"], "node_type", None),
                    None if features is None else unbatched(features, ndim).to("cpu"),
                    getattr(slots["node"], "team", "reward" in env.full_reward_spec.keys()),
                )
            )
        return cls(spec, key, tuple(groups))

    def read_graphs(self, steps: TensorDictBase) -> Graphs:
        steps = with_graph_tensors(steps, self.graph, self.key)
        return Graphs(self.graph, FlatStack.of(steps).graphs(self.graph, self.key))

    @property
    def slot_groups(self) -> list[SlotGroup]:
        return [group for group in self.groups if isinstance(group, SlotGroup)]

    def group(self, name: str | None) -> AgentGroup:
        """The group of that name, which may be left out when there is only one."""
        for group in self.groups:
            if group.name == name or (name is None and len(self.groups) == 1):
                return group
        raise ValueError(f"group must be one of {[g.name for g in self.groups]}, got {name!r}.")

    def in_keys(self, group: AgentGroup) -> list[Any]:
        """The leaves that a module reads in order to act for ``group``."""
        keys: list[Any] = [(*self.key, *field.key) for field in self.graph.fields]
        return keys + group.in_keys


def is_categorical(spec: Any) -> bool:
    return isinstance(spec, Categorical) or _is_integer_box(spec)


def _is_integer_box(row: TensorSpec) -> bool:
    return isinstance(row, Bounded) and not row.dtype.is_floating_point


def _shared_action(name: str, action: TensorSpec, ndim: int) -> Any:
    """The action of one agent of one env, which must stand for all."""
    for _, spec in leaves(action):
        limits = [spec.low, spec.high] if isinstance(spec, Bounded) else []
        if isinstance(spec, MultiCategorical) and spec.nvec.shape == spec.shape:
            limits = [spec.nvec]
        if any((limit != limit[(0,) * ndim]).any() for limit in limits if limit.ndim >= ndim):
            raise ValueError(
                f"The limits of the action {name!r} differ between agents or envs, which share a "
                "policy. Give them the same limits and rescale in the env, or make a group of each."
            )
    return unbatched(action, ndim)


def _mask_paths(observed: Composite) -> list[Key]:
    return [path[1:] for path, _ in leaves(observed) if path[0] == "action_mask"]


def make_group(
    schema: GraphSchema,
    name: str | None,
    action: Any,
    masked: list[Key],
    node_type: str | None = None,
    observation: TensorSpec | None = None,
    team: bool = False,
) -> AgentGroup:
    """Check an action against the graph. ``masked`` lists the parts that have a mask."""
    user = "The action" if name is None else f"Group {name!r}"
    node_type = None if name is None else schema.node_type(node_type, user)
    parts = tuple(
        _make_part(schema, user, node_type, path, spec, path in masked)
        for path, spec in leaves(action)
    )
    if not parts:
        raise ValueError(f"{user}: a dict action needs at least one part.")
    if name is None or node_type is None:
        return SingleAgent(parts)
    return SlotGroup(parts, name, node_type, observation, team)


def _make_part(
    schema: GraphSchema, user: str, node_type: str | None, path: Key, spec: Any, masked: bool
) -> ActionPart:
    owner: Any = None
    mask = None
    if isinstance(spec, SelectNode | PerNode):
        owner = schema.node_type(spec.owner, user)
    elif isinstance(spec, Selection | PerRow):
        owner = schema.edge_type(spec.owner, user)
    if isinstance(spec, PerRow) and node_type is not None:
        raise ValueError(
            f"{user}: {type(spec).__name__} is for one agent that sees the whole graph. "
            "Pass it as the env's action=, or give each agent a plain spec."
        )
    if isinstance(spec, SelectEdge) and node_type not in (None, owner[0]):
        raise ValueError(f"{user} sits on {node_type!r} nodes, which no {owner} edge leaves.")
    if isinstance(spec, Selection) and spec.mask_field is not None:
        flags = [f for f in schema.fields if f.owner == owner and f.row.dtype == torch.bool]
        flags = [field for field in flags if field.shape in ((), (1,))]
        mask = next((field for field in flags if field.key[-1] == spec.mask_field), None)
        if mask is None:
            raise ValueError(
                f"{user}: mask={spec.mask_field!r} must name a field of one boolean per row, "
                "declared as Binary(1, dtype=torch.bool); "
                f"of such fields, {owner!r} has {[field.key[-1] for field in flags]}."
            )
    if isinstance(spec, OneHot):
        raise ValueError(
            f"{user}: declare a Categorical in place of {type(spec).__name__}. Many TorchRL "
            "wrappers have an option for that, such as categorical_actions=True."
        )
    if isinstance(spec, type):
        raise ValueError(f"{user}: pass an instance, as in {spec.__name__}(...), not the class.")
    row = spec.row if isinstance(spec, PerRow) else spec
    continuous = isinstance(row, Bounded | Unbounded) and row.dtype.is_floating_point
    if not (continuous or is_categorical(row) or isinstance(spec, Selection)):
        raise ValueError(
            f"{user}: an action is TorchRL's Categorical, MultiCategorical or Binary spec, a "
            "Bounded one, an Unbounded one of floats, SelectNode, SelectEdge, PerNode, PerEdge, or "
            f"a dict, list or tuple of these; got {type(row).__name__}."
        )
    if _is_integer_box(row) and (row.high.cpu().double() - row.low.cpu()).max() >= _MOST_INTEGERS:
        raise ValueError(
            f"{user}: each integer in the bounds is an option, and there are more than "
            f"{_MOST_INTEGERS:,}. Use a Bounded spec of floats, and round the action."
        )
    return ActionPart(path, spec.to("cpu"), owner, mask, masked)
