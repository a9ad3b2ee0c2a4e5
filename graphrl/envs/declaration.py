"""From an author's declaration to TorchRL's specs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torchrl.data import Categorical, Composite, NonTensor, TensorSpec, Unbounded

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.schema import EnvSchema, make_group
from graphrl.envs.protocol import Agents
from graphrl.envs.sequences import as_dicts, as_tuples, masks_by_path, with_sequences
from graphrl.specs.actions import Selection, without_after
from graphrl.specs.fields import GraphSchema, Key, RowFormat
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.specs.leaves import AgentNode, row_spec
from graphrl.specs.trees import leaves, nest

FLAGS = ("done", "terminated", "truncated")
_TAKEN = ("graph", "action", "action_mask", "reward", "next", "collector", *FLAGS)


class Declaration:
    """The checked arguments of an env's constructor, and the unbatched specs that follow.

    Attributes:
        checks: whether each step checks the values of the observation and the action.
    """

    def __init__(
        self,
        spec: BaseGraphSpec,
        action: Any,
        agents: Agents | Mapping[str, Agents] | None,
        extras: Mapping[str, Any] | None,
        max_steps: int | None,
    ) -> None:
        if (action is None) == (agents is None):
            raise ValueError(
                "Pass either action= (one agent that sees the whole graph) or agents=, not "
                f"{'neither' if action is None else 'both'}."
            )
        if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
            raise ValueError(f"max_steps must be a positive int or None, got {max_steps!r}.")
        self.max_steps, self.checks = max_steps, True
        self.nested = isinstance(agents, Mapping)
        self.agents: dict[str, Agents] = {}
        if agents is not None:
            self.agents = dict(agents) if isinstance(agents, Mapping) else {"agents": agents}
            if not self.agents or not all(isinstance(a, Agents) for a in self.agents.values()):
                raise ValueError(f"agents must be an Agents or a dict of them, got {agents!r}.")
        names = [*self.agents, *(extras or {})]
        for name in names:
            if not isinstance(name, str) or name in _TAKEN or names.count(name) > 1:
                raise ValueError(f"{name!r} cannot name a group or an extra: the name is taken.")

        schema = schema_of(spec)
        self.observed = Composite(graph=spec.clone())
        self.actions, self.rewards, self.flags = Composite(), Composite(), _flags()
        groups = []
        self.sequences: dict[str | None, dict[Key, type]] = {}
        if action is not None:
            action, self.sequences[None] = as_dicts(action)
            groups.append(make_group(schema, None, action, _masked(action)))
            self._add(groups[0], self.observed, self.actions)
        for name, members in self.agents.items():
            groups.append(self._make_slot_group(schema, name, members))
            self._add_slots(groups[-1], members.capacity, schema.heterogeneous)
        self.team = [name for name, members in self.agents.items() if members.reward == "team"]
        if action is not None or self.team:
            self.rewards["reward"] = Unbounded((1,))
        self.env_schema = EnvSchema(spec.clone(), ("graph",), tuple(groups))

        # An extra without a format is a Python object.
        self.extras: dict[str, RowFormat | None] = {}
        for name, extra in (extras or {}).items():
            if extra is str or isinstance(extra, NonTensor):
                self.observed[name], self.extras[name] = NonTensor((), example_data=""), None
            else:
                self.observed[name] = row_spec(extra, f"Extra {name!r}")
                self.extras[name] = RowFormat(self.observed[name])

        self.bfloat16_keys = [
            key for key, spec in leaves(self.observed) if spec.dtype == torch.bfloat16
        ]

    @classmethod
    def from_schema(cls, env_schema: EnvSchema) -> Declaration:
        """What an env with this schema declared, but for capacities, extras and rewards."""
        action, agents = None, {}
        for group in env_schema.groups:
            own = as_tuples(nest({part.path: part.declared for part in group.parts}))
            if isinstance(group, SlotGroup):
                node_type = group.node_type if env_schema.graph.heterogeneous else None
                features = nest(group.observation) if group.observation else None
                agents[group.name] = Agents(own, 1, node_type=node_type, observation=features)
            else:
                action = own
        lone = agents["agents"] if agents.keys() == {"agents"} else None
        return cls(env_schema.spec, action, lone or agents or None, None, None)

    def require_extras(self, given: Mapping[str, Any]) -> None:
        if given.keys() != self.extras.keys():
            raise ValueError(
                f"Observation.extras has {list(given)}, but the env's extras= declares "
                f"{list(self.extras)}. Declare each as a width, a spec or str."
            )

    def as_declared(self, group: AgentGroup, by_path: dict[Key, Any]) -> Any:
        """The parts of an action in the dicts, lists and tuples that the author declared."""
        if () in by_path:
            return by_path[()]
        return with_sequences(nest(by_path), self.sequences[group.name])

    def masks_by_path(self, group: AgentGroup, given: Any) -> dict[Key, Any]:
        """The author's action mask for each part that has one."""
        return masks_by_path(given, self.sequences[group.name])

    def _make_slot_group(self, schema: GraphSchema, name: str, members: Agents) -> AgentGroup:
        features = _feature_specs(members.observation, f"The observation of group {name!r}")
        action, self.sequences[name] = as_dicts(members.action)
        team = members.reward == "team"
        return make_group(
            schema, name, action, _masked(action), members.node_type, features, team, may_wait=True
        )

    @staticmethod
    def _add(group: AgentGroup, observed: Composite, actions: Composite) -> None:
        for part in group.parts:
            actions["action", *part.path] = part.declared.clone()
            if part.masked:
                observed["action_mask", *part.path] = _boolean(*part.mask_shape)

    def _add_slots(self, group: AgentGroup, capacity: int, heterogeneous: bool) -> None:
        observed = Composite(
            id=Unbounded((), dtype=torch.int64),
            node=AgentNode(group.node_type if heterogeneous else None, group.team),
            mask=_boolean(),
            is_init=_boolean(1),
        )
        for path, spec in group.observation.items():
            observed["observation", *path] = spec
        actions = Composite()
        self._add(group, observed, actions)
        self.observed[group.name] = observed.expand(capacity)
        self.actions[group.name] = actions.expand(capacity)
        self.rewards[group.name] = Composite(reward=Unbounded((1,))).expand(capacity)
        self.flags[group.name] = _flags().expand(capacity)


def _feature_specs(declared: Any, name: str) -> Any:
    """``Agents.observation``, with a spec for each width."""
    if declared is None:
        return None
    fields = dict(leaves(declared))
    if not fields or not all(isinstance(key, str) for path in fields for key in path):
        raise ValueError(f"{name} must have at least one field, and strings as their names.")
    return nest({path: row_spec(spec, name) for path, spec in fields.items()})


def _boolean(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


def _flags() -> Composite:
    return Composite({name: _boolean(1) for name in FLAGS})


def _masked(action: Any) -> list[Key]:
    """The parts that get a mask: the categorical ones, and the selections that may pass."""
    specs = {path: without_after(spec) for path, spec in leaves(action)}
    return [
        path
        for path, spec in specs.items()
        if CategoricalPart.fits(spec) or (isinstance(spec, Selection) and spec.optional)
    ]
