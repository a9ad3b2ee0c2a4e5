"""From an author's declaration to TorchRL's specs, and how both kinds of env read plain values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Categorical, Composite, NonTensor, TensorSpec, Unbounded

from graphrl.agents.core import AgentGroup
from graphrl.agents.kinds import CategoricalPart
from graphrl.agents.schema import EnvSchema, SlotGroup, make_group
from graphrl.envs.protocol import Agents, Observation
from graphrl.specs.actions import Selection, without_after
from graphrl.specs.fields import GraphSchema, Key, RowFormat, as_array, leaves, nest
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.specs.leaves import AgentId, AgentNode, row_spec

FLAGS = ("done", "terminated", "truncated")
_TAKEN = ("graph", "action", "action_mask", "reward", "next", "collector", *FLAGS)

Sequences = dict[Key, type]
"""Where an action has a list or a tuple. A TensorDict holds the items under "0", "1" and so on."""


class _ExtraFormat(RowFormat):
    """In an extra, NaN stands for a missing value."""

    def check(self, array: np.ndarray, name: str) -> None:
        if array.dtype.kind == "f" and np.isnan(array).any():
            array = np.where(np.isnan(array), np.clip(0, *self.bounds or (0, 0)), array)
        super().check(array, name)


class Declaration:
    """The checked arguments of an env's constructor, and the unbatched specs that follow.

    Attributes:
        checks: whether each step checks the values of the observation and the action.
        nested: whether all that is by agent id is nested by group.
        team: the names of the groups whose agents share one reward.
        extras: the format of each extra, or None for a Python object.
        bfloat16_keys: the entries beside the graph that NumPy has to carry as float32.
    """

    def __init__(
        self,
        spec: BaseGraphSpec,
        action: object,
        agents: Agents | Mapping[str, Agents] | None,
        extras: Mapping[str, object] | None,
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
            if not (isinstance(name, str) and name):
                raise ValueError(f"The name of a group or an extra must be text, got {name!r}.")
            if name in _TAKEN or names.count(name) > 1:
                raise ValueError(f"{name!r} cannot name a group or an extra: the name is taken.")

        schema = schema_of(spec)
        self.observed = Composite(graph=spec.clone())
        self.actions, self.rewards, self.flags = Composite(), Composite(), _flags()
        groups = []
        self.sequences: dict[str | None, Sequences] = {}
        if action is not None:
            action, self.sequences[None] = as_dicts(action)
            groups.append(make_group(schema, None, action, _masked(action)))
            _add_parts(groups[0], self.observed, self.actions)
        for name, members in self.agents.items():
            groups.append(self._add_slots(schema, name, members))
        self.team = [name for name, members in self.agents.items() if members.reward == "team"]
        if action is not None or self.team:
            self.rewards["reward"] = Unbounded((1,))
        self.env_schema = EnvSchema(self.observed["graph"], ("graph",), tuple(groups))

        self.extras: dict[str, RowFormat | None] = {}
        for name, extra in (extras or {}).items():
            if extra is str or isinstance(extra, NonTensor):
                self.observed[name], self.extras[name] = NonTensor((), example_data=""), None
            else:
                self.observed[name] = row_spec(extra, f"Extra {name!r}")
                self.extras[name] = _ExtraFormat(self.observed[name])

        self.bfloat16_keys = [
            key
            for key, spec in leaves(self.observed)
            if spec.dtype == torch.bfloat16 and key[0] != "graph"
        ]

    def require_observation(self, seen: object) -> None:
        if not isinstance(seen, Observation):
            raise TypeError(
                f"observe() must return an Observation, got {type(seen).__name__}. "
                "Wrap the graph: Observation(graph)."
            )
        for name in () if self.agents else ("agents", "features", "acting"):
            if getattr(seen, name) is not None:
                raise ValueError(
                    f"Observation.{name} is for envs with agents=; this one has a single agent."
                )

    def require_extras(self, extras: Mapping[str, object]) -> None:
        if extras.keys() != self.extras.keys():
            raise ValueError(
                f"Observation.extras has {list(extras)}, but the env's extras= declares "
                f"{list(self.extras)}. Declare each as a width, a spec or str."
            )

    def as_declared(self, group: AgentGroup, by_path: Mapping[Key, object]) -> object:
        """The parts of an action in the dicts, lists and tuples that the author declared."""
        return _with_sequences(nest(by_path), self.sequences[group.name])

    def read_masks(
        self, group: AgentGroup, masks: object, agent: AgentId | None, envs: tuple[int, ...] = ()
    ) -> dict[Key, np.ndarray | Tensor]:
        """Those that the author gave for one agent, or for that of so many ``envs``, by path."""
        by_path: dict[Key, np.ndarray | Tensor] = {}
        who = agent_label(agent, group.name)
        for path, mask in _masks_by_path(masks, self.sequences[group.name]).items():
            if path not in group.mask_shapes:
                raise ValueError(
                    f"{who}: action_mask is for categorical actions and optional selections, and "
                    f"{'.'.join(('action', *path))!r} is not one. A selection names a field of "
                    "the graph instead, as in SelectNode(mask='free'). For an action with parts, "
                    "give a dict with a mask by part."
                )
            shape = (*envs, *group.mask_shapes[path])
            is_ready = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == shape
            if envs and is_ready:
                by_path[path] = cast(Tensor, mask)  # it stays on its device
            else:
                by_path[path] = _as_flags(mask, shape, who)
        return by_path

    def _add_slots(self, schema: GraphSchema, name: str, members: Agents) -> AgentGroup:
        features = _feature_specs(members.observation, f"The observation of group {name!r}")
        action, self.sequences[name] = as_dicts(members.action)
        team, capacity = members.reward == "team", members.capacity
        group = make_group(
            schema, name, action, _masked(action), members.node_type, features, team, may_wait=True
        )
        observed = Composite(
            id=Unbounded((), dtype=torch.int64),
            node=AgentNode(
                group.node_type if schema.heterogeneous else None, team, members.private
            ),
            mask=_boolean(),
            is_init=_boolean(1),
        )
        for path, spec in group.observation.items():
            observed["observation", *path] = spec
        actions = Composite()
        _add_parts(group, observed, actions)
        self.observed[name] = observed.expand(capacity)
        self.actions[name] = actions.expand(capacity)
        self.rewards[name] = Composite(reward=Unbounded((1,))).expand(capacity)
        self.flags[name] = _flags().expand(capacity)
        return group


def arguments_of(env_schema: EnvSchema) -> dict[str, Any]:
    """The ``action`` and the ``agents`` that an env with this schema declared, less capacities."""
    action, agents = None, {}
    for group in env_schema.groups:
        parts = _as_tuples(nest({part.path: part.declared for part in group.parts}))
        if isinstance(group, SlotGroup):
            agents[group.name] = Agents(
                parts,
                capacity=1,
                node_type=group.node_type if env_schema.graph.heterogeneous else None,
                observation=nest(group.observation) if group.observation else None,
                private=group.private,
            )
        else:
            action = parts
    lone = agents["agents"] if agents.keys() == {"agents"} else None
    return {"action": action, "agents": lone or agents or None}


def _add_parts(group: AgentGroup, observed: Composite, actions: Composite) -> None:
    for part in group.parts:
        actions["action", *part.path] = part.declared.clone()
        if part.masked:
            observed["action_mask", *part.path] = _boolean(*part.mask_shape)


def _feature_specs(declared: object, name: str) -> object:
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


def _masked(action: object) -> list[Key]:
    """The parts that get a mask: the categorical ones, and the selections that may pass."""
    specs = {path: without_after(spec) for path, spec in leaves(action)}
    return [
        path
        for path, spec in specs.items()
        if CategoricalPart.fits(spec) or (isinstance(spec, Selection) and spec.optional)
    ]


def as_dicts(action: object, path: Key = ()) -> tuple[object, Sequences]:
    """A declared action with dicts alone, and where it had sequences."""
    sequences: Sequences = {}
    if isinstance(action, list | tuple):
        sequences[path] = list if isinstance(action, list) else tuple
        action = _numbered(action)
    if not isinstance(action, Mapping):
        return action, sequences
    branches = {}
    for name, branch in action.items():
        branches[name], inner = as_dicts(branch, (*path, name))
        sequences |= inner
    return branches, sequences


def _as_tuples(action: object) -> object:
    """A stored action, with a tuple for each dict whose keys are "0", "1" and so on."""
    if not isinstance(action, dict):
        return action
    branches = {name: _as_tuples(branch) for name, branch in action.items()}
    numbered = list(branches) == [str(place) for place in range(len(branches))]
    return tuple(branches.values()) if numbered else branches


def _with_sequences(action: object, sequences: Sequences, path: Key = ()) -> object:
    """Undo :func:`as_dicts`, for an action that was taken."""
    if not sequences or not isinstance(action, dict):
        return action
    branches = {
        name: _with_sequences(branch, sequences, (*path, name)) for name, branch in action.items()
    }
    return sequences[path](branches.values()) if path in sequences else branches


def _masks_by_path(masks: object, sequences: Sequences, path: Key = ()) -> dict[Key, object]:
    """The leaves of a mask that is nested like its action. None masks nothing."""
    if path in sequences and isinstance(masks, list | tuple):
        masks = _numbered(masks)
    if not isinstance(masks, Mapping):
        return {} if masks is None else {path: masks}
    by_path: dict[Key, object] = {}
    for name, branch in masks.items():
        by_path |= _masks_by_path(branch, sequences, (*path, str(name)))
    return by_path


def _numbered(items: list[object] | tuple[object, ...]) -> dict[str, object]:
    return {str(place): item for place, item in enumerate(items)}


def agent_label(agent: AgentId | None, group: str | None) -> str:
    """How a message names an agent."""
    name = repr(agent) if isinstance(agent, str) else agent  # NumPy's ints have a long repr
    return "The agent" if group is None else f"Agent {name} of group {group!r}"


def as_reward(reward: Any) -> float:
    """One reward as a float. The caller starts an error's text with the receiver's name."""
    try:
        is_array = not isinstance(reward, float) and hasattr(reward, "item")
        number = float(reward.item() if is_array else reward)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not abs(number) < 3e38:  # beyond float32
        raise ValueError(f"a reward must be one finite number, got {reward!r:.100}.")
    return number


def read_reward(reward: object, receiver: str = "Outcome.reward") -> float:
    """As :func:`as_reward`, where None stands for 0."""
    try:
        return 0.0 if reward is None else as_reward(reward)
    except ValueError as error:
        raise ValueError(f"{receiver}: {error}") from None


def read_end(flag: object, name: str, advice: str = "") -> bool:
    """One episode's ``terminated`` or ``truncated``."""
    if isinstance(flag, Tensor | np.ndarray | np.generic) and flag.shape in ((), (1,)):
        flag = flag.item()
    if isinstance(flag, int | float) and flag in (0, 1):
        return bool(flag)
    raise ValueError(f"Outcome.{name} must be a bool, got {flag!r:.100}.{advice}")


def _as_flags(mask: object, shape: tuple[int, ...], who: str) -> np.ndarray:
    array = as_array(mask) if isinstance(mask, Tensor) else np.asarray(mask)
    flags = array.dtype == bool or np.isin(array, (0, 1)).all()
    if not flags or array.squeeze().shape != tuple(size for size in shape if size != 1):
        hint = " That of a selection says only whether it may pass." if shape[-1] == 1 else ""
        raise ValueError(
            f"{who}: expected an action_mask of booleans with shape {list(shape)}, "
            f"got {mask!r:.80}.{hint}"
        )
    return array.reshape(shape).astype(bool)
