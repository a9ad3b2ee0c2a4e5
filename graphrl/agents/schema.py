"""Who acts in an env and how, as read from its specs, and an actor's narrower view of that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase, ObservationNorm, RewardSum, VecNorm, VecNormV2

from graphrl.agents.core import ActionPart, AgentGroup, PartContext
from graphrl.agents.kinds import make_part
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError
from graphrl.settings import require_known
from graphrl.specs.fields import GraphSchema, Key, as_key, leaves
from graphrl.specs.graph import BaseGraphSpec, find_graph_spec, schema_of, unbatched
from graphrl.specs.leaves import EMPTY, AgentNode

SIGNALS = ("reward", "done", "terminated")
AGENT_RETURN = "episode_reward"
"""Where TorchRL's ``RewardSum`` keeps the sum of a group's rewards."""


@dataclass(frozen=True, eq=False)
class SingleAgent(AgentGroup):
    """One agent that sees the whole graph. It always acts, and its entries are at the root."""

    def key(self, *names: str) -> NestedKey:
        return names[0] if len(names) == 1 else names

    def is_present(self, steps: TensorDictBase) -> Tensor:
        return torch.ones(steps.batch_size, dtype=torch.bool, device=steps["done"].device)

    acts = is_present

    def waits(self, steps: TensorDictBase) -> Tensor:
        return ~self.acts(steps)

    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        signals = {name: following[name] for name in SIGNALS}
        return signals | {"reward": signals["reward"].float()}


@dataclass(frozen=True, eq=False)
class SlotGroup(AgentGroup):
    """Agents on nodes. Their entries are under the group's name, with a row for each slot."""

    name: str
    node_type: str
    private: bool = False

    def key(self, *names: str) -> NestedKey:
        return (self.name, *names) if names else self.name

    def is_present(self, steps: TensorDictBase) -> Tensor:
        return steps[self.name, "id"] != EMPTY

    def acts(self, steps: TensorDictBase) -> Tensor:
        return steps[self.name, "mask"]

    def waits(self, steps: TensorDictBase) -> Tensor:
        before, after = steps[self.name], steps["next", self.name]
        if not self.may_wait:
            return torch.zeros_like(before["mask"])
        idle = self.is_present(steps) & ~before["mask"]
        # A truncated agent is idle too, but then leaves its slot without being terminated.
        stays = after["id"] == before["id"]
        if "is_init" in after.keys():
            stays &= ~after["is_init"].reshape(idle.shape)
        if "terminated" in after.keys():
            stays |= after["terminated"].reshape(idle.shape)
        return idle & stays

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = [self.key(name) for name in ("id", "node", "mask")]
        keys += [self.key("observation", *path) for path in self.observation]
        return keys + super().in_keys

    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        """A group without a reward of its own gets the root's.

        The end of an episode ends every trajectory in it, also where a transform ended it at the
        root alone.
        """
        slots = following[self.name]
        going = (self.is_present if self.may_wait else self.acts)(following).unsqueeze(-1)
        if "is_init" in slots.keys():  # a newcomer did not act on this step
            going = going & ~slots["is_init"]

        def from_root(name: str) -> Tensor:
            return following[name].reshape(*following.batch_size, 1, 1).expand(going.shape)

        reward = slots["reward"] if "reward" in slots.keys() else from_root("reward")
        signals = {"reward": reward.float()}
        if "done" not in slots.keys():  # then a reward counts for whoever was in the slot
            return signals | {name: from_root(name) for name in ("done", "terminated")}
        going = going & ~slots["done"]
        return signals | {
            name: slots[name] | (going & from_root(name)) for name in ("done", "terminated")
        }


@dataclass(frozen=True, eq=False)
class EnvSchema:
    """All that a policy needs to know about an env. No size or capacity is part of it.

    Attributes:
        hidden: in an actor's view of the env, the names of the fields that it lacks.
        viewed: the schema that has those too.
    """

    spec: BaseGraphSpec
    key: Key
    groups: tuple[AgentGroup, ...]
    hidden: frozenset[str] = frozenset()
    viewed: EnvSchema | None = None

    @cached_property
    def graph(self) -> GraphSchema:
        return schema_of(self.spec).without(self.hidden)

    @property
    def has_private_nodes(self) -> bool:
        return any(group.private for group in self.slot_groups)

    @property
    def whole(self) -> EnvSchema:
        return self.viewed or self

    @classmethod
    def of(cls, env: EnvLike) -> EnvSchema:
        if isinstance(env, EnvSchema):
            return env
        observed, actions, rewards = _specs_of(env)
        key, spec = find_graph_spec(observed)
        schema = schema_of(spec)
        groups = tuple(_group_of(observed, actions, rewards, schema, n) for n in actions.keys())
        if isinstance(env, EnvBase):
            for module in env.modules():
                _check_transform(module, {group.name for group in groups if group.may_wait})
        return cls(spec, key, groups)

    def read_graphs(self, steps: TensorDictBase, *, check: bool = True) -> Graphs:
        return Graphs.from_steps(steps, self.graph, self.key, check=check)

    @property
    def slot_groups(self) -> list[SlotGroup]:
        return [group for group in self.groups if isinstance(group, SlotGroup)]

    def group(self, name: str | None) -> AgentGroup:
        """The group of that name, which may be left out when there is only one."""
        for group in self.groups:
            if group.name == name or (name is None and len(self.groups) == 1):
                return group
        raise ValueError(f"group must be one of {[g.name for g in self.groups]}, got {name!r}.")

    def in_keys(self, group: AgentGroup) -> list[NestedKey]:
        """The leaves that a module reads in order to act for ``group``."""
        keys: list[NestedKey] = [(*self.key, *field.key) for field in self.graph.fields]
        return keys + group.in_keys


EnvLike: TypeAlias = EnvBase | Composite | EnvSchema
"""An env, its ``specs``, or its schema."""


def _specs_of(env: EnvBase | Composite) -> tuple[Composite, Composite, Composite]:
    """Those of the observations, the actions and the rewards."""
    if isinstance(env, Composite) and "output_spec" in env.keys():
        outputs, actions = env["output_spec"], env["input_spec", "full_action_spec"]
        return outputs["full_observation_spec"], actions, outputs["full_reward_spec"]
    if not isinstance(getattr(env, "full_observation_spec", None), Composite):
        advice = "Wrap other envs with from_gymnasium or from_pettingzoo."
        if isinstance(env, Composite):
            advice = "Without an env, pass gr.EnvSpecs(spec, action=...)."
        elif callable(env):
            advice = "Call it to make one."
        raise TypeError(f"Expected an instance of a TorchRL env, got {env!r:.200}. {advice}")
    return env.full_observation_spec, env.full_action_spec, env.full_reward_spec


def _check_transform(module: Any, changing: set[str | None]) -> None:
    """Refuse one that would go wrong on the ``changing`` groups, whose agents come and go."""
    # Our envs clear a slot's sum when its agent leaves, but know it only by its usual name.
    if isinstance(module, RewardSum):
        for key in map(as_key, module.out_keys):
            if changing.intersection(key[:-1]) and key[-1] != AGENT_RETURN:
                raise ValueError(
                    f"RewardSum would hand {key} on to the next agent in a slot. Use "
                    "gr.AgentRewardSum."
                )
    # Normalisers take no mask. Only a buffer that init_stats fills is made with this attribute.
    measures = isinstance(module, ObservationNorm) and hasattr(module.loc, "persistent")
    if measures or isinstance(module, VecNorm | VecNormV2):
        for key in map(as_key, module.in_keys):
            if key[0] in changing:
                raise ValueError(
                    f"{type(module).__name__} would count the empty slots in its statistics of "
                    f"{key}. Pass ObservationNorm a loc and a scale of your own, or leave the "
                    "scaling to gr.train."
                )


def _group_of(
    observed: Composite, actions: Composite, rewards: Composite, graph: GraphSchema, name: str
) -> AgentGroup:
    """The group behind one entry of the env's action spec."""
    action = actions[name]
    if name == "action":
        shared = _shared_action(name, action, actions.ndim)
        return make_group(graph, None, shared, _mask_paths(observed))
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
    ndim, features = slots["id"].ndim, slots.get("observation", None)
    return make_group(
        graph,
        name,
        _shared_action(name, action["action"], ndim),
        _mask_paths(slots),
        getattr(slots["node"], "node_type", None),
        None if features is None else unbatched(features, ndim).to("cpu"),
        getattr(slots["node"], "team", "reward" in rewards.keys()),
        isinstance(slots["node"], AgentNode),
        getattr(slots["node"], "private", False),
    )


def _shared_action(name: str, action: TensorSpec, ndim: int) -> TensorSpec:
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
    graph: GraphSchema,
    name: str | None,
    action: object,
    masked: Collection[Key],
    node_type: str | None = None,
    observation: object = None,
    team: bool = False,
    may_wait: bool = False,
    private: bool = False,
) -> AgentGroup:
    """Check an action against the graph.

    ``action`` and ``observation`` are specs or nested dicts of them. ``masked`` lists the parts
    that have a mask.
    """
    who = "The action" if name is None else f"Group {name!r}"
    node_type = None if name is None else graph.node_type(node_type, who)
    parts: tuple[ActionPart, ...] = ()
    for path, spec in leaves(action):
        parts += (make_part(path, spec, PartContext(graph, who, node_type, path in masked, parts)),)
    if not parts:
        raise ValueError(f"{who}: a dict action needs at least one part.")
    if name is None or node_type is None:
        return SingleAgent(parts)
    fields = {} if observation is None else dict(leaves(observation))
    return SlotGroup(parts, name, node_type, fields, team, may_wait, private)


def feature_name(path: Key) -> str:
    """What a user calls one of an agent's own features."""
    return ".".join(("observation", *path))


def field_keys(env_schema: EnvSchema) -> dict[str, list[Key]]:
    """By each name that can be hidden, the entries of a step that it stands for."""
    fields = [field for field in env_schema.graph.fields if field.role != "edge_index"]
    keys = {field.name: [(*env_schema.key, *field.key)] for field in fields}
    for group in env_schema.slot_groups:
        for path in group.observation:
            keys.setdefault(feature_name(path), []).append((group.name, "observation", *path))
    return keys


def hide(env_schema: EnvSchema, names: Collection[str]) -> EnvSchema:
    """The view without the named fields and features, which only a critic may read."""
    if not names:
        return env_schema
    for name in names:
        require_known(name, field_keys(env_schema), "field in critic_only:")
    _require_actor_can_do_without(env_schema, names)
    spec = env_schema.spec.clone()
    for field in env_schema.graph.fields:
        if field.name in names:
            del spec[field.key]
    groups = tuple(_without_features(group, names) for group in env_schema.groups)
    return EnvSchema(spec, env_schema.key, groups, frozenset(names), env_schema)


def _without_features(group: AgentGroup, names: Collection[str]) -> AgentGroup:
    kept = {path: row for path, row in group.observation.items() if feature_name(path) not in names}
    return replace(group, observation=kept)


def _require_actor_can_do_without(env_schema: EnvSchema, names: Collection[str]) -> None:
    for node_type, fields in env_schema.graph.nodes.items():
        if all(field.name in names for field in fields):
            raise InputError(
                f"critic_only hides every field of the {node_type!r} nodes, and the actor needs "
                "one to count them. A constant will do."
            )
    for group in env_schema.groups:
        for part in group.parts:
            if part.mask_field is not None and part.mask_field.name in names:
                raise InputError(
                    f"critic_only hides {part.mask_field.name!r}, which the actor needs as the "
                    f"mask of its {part.label}."
                )
