"""The one stepper of ``GraphEnv``, ``BatchedGraphEnv`` and a vector of ``GraphEnv`` instances.

A step reads the actions of all envs, checks them, lets the subclass call the author's ``act`` and
``observe``, checks what they showed, and builds one TensorDict. So each check runs once for a
whole batch. A controller uses the same checks.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from graphrl.agents.core import (
    ActionPart,
    AgentGroup,
    AgentRows,
    DiscretePart,
    Seats,
    all_true,
    choose_parts,
    first_true,
)
from graphrl.agents.kinds import CategoricalPart
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.envs.accounts import Account
from graphrl.envs.base import SchemaEnv
from graphrl.envs.declaration import Declaration, agent_label
from graphrl.envs.protocol import Instance, Solution
from graphrl.ragged.graph_fields import GraphFields
from graphrl.ragged.unpacked import unpacked
from graphrl.specs.fields import Key, nest
from graphrl.specs.graph import packed_spec
from graphrl.specs.leaves import AgentId
from graphrl.specs.validation import GraphError

Entry = np.ndarray | Tensor | list[object]
"""A leaf of a step. A list holds a Python object for each env."""
Action = Mapping[Key, Tensor]
"""One group's action: by the path of each part, a row for each of its units."""
Actions = Mapping[str | None, Action]
"""The legal action of each group, by its name."""
Rewards = dict[Key, Tensor]
_REGISTERED = (nn.Module, nn.Parameter, TensorSpec)


@dataclass(eq=False, slots=True)
class Observed:
    """The observations of all envs, and the done flags of the step that led to them.

    Attributes:
        fields: the fields of ``graphs`` as a step holds them.
        entries: the other leaves of a step: flags, extras, masks and slots.
        agents: the rows of each group, by its name.
        agent_ids: for each group of slots, the env's own id for each of its rows.
    """

    graphs: Graphs
    fields: dict[Key, Tensor]
    entries: dict[Key, Entry]
    agents: dict[str | None, AgentRows]
    agent_ids: dict[str | None, list[AgentId]] = field(default_factory=dict)

    @classmethod
    def by_single_agent(
        cls,
        group: AgentGroup,
        graphs: Graphs,
        fields: dict[Key, Tensor],
        entries: dict[Key, Entry],
        previous: Observed | None,
    ) -> Observed:
        device, masks = graphs.device, {}
        for path in group.mask_shapes:
            mask = _as_tensor(entries["action_mask", *path])
            masks[path] = mask if graphs.batch_size else mask.unsqueeze(0)
        if previous is None:
            graph = torch.arange(graphs.count, device=device)
            acts = torch.ones_like(graph, dtype=torch.bool)
        else:
            graph, acts = previous.agents[None].graph, previous.agents[None].acts
        seats = Seats(graphs.batch_size, device, done=_as_tensor(entries["done",]))
        agents = AgentRows(graphs, group, graph, None, acts, {}, masks, seats, check=True)
        return cls(graphs, fields, entries, {None: agents})

    def as_step(
        self, graph_key: Key, device: torch.device | None, rewards: Mapping[Key, Tensor]
    ) -> TensorDict:
        """A copy, which the caller may write to."""
        batch_size = self.graphs.batch_size
        leaves: dict[Key, object] = {}
        for key, value in self.entries.items():
            if isinstance(value, np.ndarray):
                leaves[key] = torch.from_numpy(value.copy())
            elif isinstance(value, list):
                objects = [NonTensorData(item) for item in value]
                leaves[key] = NonTensorStack(*objects) if batch_size else objects[0]
            else:
                leaves[key] = value.clone()
        tree = nest({graph_key: self._graph(device), **leaves, **rewards})
        # The shapes are right by construction, and checking them is a tenth of a small env's step.
        build = TensorDict._new_unsafe if device is None else TensorDict
        for name in self.agent_ids:
            tree[name] = build(tree[name], self.agents[name].shape, device)
        return build(tree, batch_size, device)

    def _graph(self, device: torch.device | None) -> TensorDict:
        batch_size, fields = self.graphs.batch_size, {}
        for spec in self.graphs.schema.fields:
            fields[spec.key] = rows = self.fields[spec.key].clone()
            if not batch_size and spec.role != "context":
                fields[spec.key] = unpacked(rows, spec.dim)
        build = GraphFields._new_unsafe if device is None else GraphFields
        return build(nest(fields), batch_size, device)

    def ids_of(self, group: str | None) -> Sequence[AgentId | None]:
        """The id of each of a group's rows. The single agent's is None."""
        return [None] * self.graphs.count if group is None else self.agent_ids[group]

    def input(self, key: Key) -> Tensor:
        """The rows of a field or a feature. The key starts with ``"graph"`` or with a group."""
        if key[0] == "graph":
            return self.graphs.values[key[1:]]
        return self.agents[key[0]].features[key[2:]]

    def require_options(self, previous: Observed | None = None) -> None:
        """Raise if an agent that has to act has no legal option."""
        for name, agents in self.agents.items():
            if previous is not None:
                _reuse_options(previous.agents[name], agents)
            for part in agents.group.parts:
                if isinstance(part, DiscretePart) and part.dependence is None:
                    agent = part.first_without_option(agents, part.options(agents))
                    if agent is not None:
                        raise self._error(agents, agent, _no_option(part))

    def take_action(
        self,
        group: str | None,
        step: TensorDictBase,
        checks: bool = True,
        stepping: np.ndarray | None = None,
    ) -> Action:
        """Read a group's action from a step, draw what its spec left open, and check it.

        ``stepping`` has a flag for each env, and the action of the others may be anything.
        """

        def read(part: ActionPart, agents: AgentRows) -> Tensor:
            value = _read_part(step, part, agents)
            if (holes := part.placeholders(value)) is not None:
                drawn = part.place(agents, part.draw(agents)).to(value.device)
                # In place, so that the rollout records the action that was really taken.
                value.copy_(torch.where(holes, drawn, value))
            return part.take(agents, value)

        return self.legal_action(group, read, checks, stepping)

    def legal_action(
        self,
        group: str | None,
        read: Callable[[ActionPart, AgentRows], Tensor],
        checks: bool = True,
        stepping: np.ndarray | None = None,
    ) -> Action:
        """As :meth:`take_action`, where ``read`` gives a row for each unit of a part."""

        def take(part: ActionPart, agents: AgentRows) -> Tensor:
            flat = read(part, agents)
            if checks and not all_true(legal := part.is_legal(agents, flat)):
                illegal = agents.acts & ~(legal | part.is_skipped(agents))
                if stepping is not None:
                    illegal &= torch.from_numpy(stepping).to(illegal.device)[agents.graph]
                if illegal.any():
                    agent = first_true(illegal)
                    raise self._error(agents, agent, part.why_illegal(agents, flat, agent))
            return flat

        return {part.path: flat for part, flat in choose_parts(self.agents[group], take).items()}

    def _error(self, agents: AgentRows, agent: int, fault: str) -> GraphError:
        name = agents.group.name
        who = agent_label(self.ids_of(name)[agent], name)
        return GraphError(f"{who} {fault}", int(agents.graph[agent]))


def _as_tensor(entry: Entry) -> Tensor:
    return entry if isinstance(entry, Tensor) else torch.from_numpy(entry)


def _reuse_options(before: AgentRows, agents: AgentRows) -> None:
    """A categorical part's options follow from its mask alone, which seldom changes."""
    for part in agents.group.parts:
        if isinstance(part, CategoricalPart) and part.path in before.options:
            mask = agents.masks[part.path]
            if mask.is_cpu and mask.equal(before.masks[part.path]):
                agents.options[part.path] = before.options[part.path]


def _no_option(part: ActionPart) -> str:
    later = [other.name for other in part.later] if isinstance(part, SelectionPart) else []
    condition = f" from which {later} can be completed" if later else ""
    return (
        f"has no legal option for {part.label!r} in this graph{condition}. Give it one (a "
        "selection with optional=True may pass), or terminate it."
    )


def _read_part(step: TensorDictBase, part: ActionPart, agents: AgentRows) -> Tensor:
    """A part's entry, in the group's shape."""
    key = agents.group.key("action", *part.path)
    if (value := step.get(key, None)) is None:
        raise KeyError(f"The action {key!r} is missing.")
    if value.is_floating_point() and not part.spec.dtype.is_floating_point:
        raise ValueError(
            f"The action {key!r} must have dtype {part.spec.dtype}, got {value.dtype}."
        )
    try:
        return part.conform(value, tuple(agents.shape))
    except ValueError as error:
        raise ValueError(f"The action {key!r} {error}") from None


def python_values(agents: AgentRows, action: Action) -> dict[Key, Sequence[object]]:
    """By path, each agent's value as a ``GraphEnv`` gets it. What follows a pass is None."""
    columns: dict[Key, Sequence[object]] = {}
    for part in agents.group.parts:
        values = part.to_python(agents, action[part.path])
        if part.dependence is not None:
            pairs = zip(columns[part.dependence.earlier.path], values, strict=True)
            values = [None if earlier is None else value for earlier, value in pairs]
        columns[part.path] = values
    return columns


@dataclass(frozen=True)
class Solved:
    """An instance with a solution to imitate. The env gets only the instance."""

    instance: Instance
    solution: Solution


@dataclass
class InstanceFeed:
    """What an env takes its episodes from while a caller gives it instances.

    Attributes:
        pick: gives the instance of a new episode, from its place in the vectorized env.
        place: that of a ``GraphEnv``. A ``BatchedGraphEnv`` has all the places.
        keeps_actions: whether to fill ``actions``.
        actions: for each step so far, a ``GraphEnv``'s action, or a batch's ``python_values``.
        solutions: by place, that of the latest instance which was ``Solved``.
    """

    pick: Callable[[int], Instance]
    place: int
    keeps_actions: bool
    actions: list[Any] = field(default_factory=list)
    solutions: dict[int, Solution] = field(default_factory=dict)

    def draw(self, place: int) -> Instance:
        if isinstance(picked := self.pick(place), Solved):
            self.solutions[place] = copy.deepcopy(picked.solution)  # the env may use it up
            return picked.instance
        return picked


class DeclaredEnv(SchemaEnv):
    """An ``EnvBase`` whose specs come from a declaration. With a batch size, it emits packed.

    Its private names are long, so that they do not clash with those of an author's env.
    """

    def __init__(
        self, declared: Declaration, num_envs: int | None, device: torch.device | str | None = None
    ) -> None:
        super().__init__(declared.env_schema, num_envs, device)
        self._declared, batch_size = declared, self.batch_size
        observed = declared.observed
        if batch_size:
            observed = observed.clone()
            observed["graph"] = packed_spec(observed["graph"])

        def batched(spec: Composite) -> Composite:
            return spec.expand(batch_size).to(device) if batch_size else spec.clone()

        self.full_observation_spec = batched(observed)
        self.full_action_spec = batched(declared.actions)
        self.full_reward_spec = batched(declared.rewards)
        self.full_done_spec = batched(declared.flags)
        self.rng = np.random.default_rng()
        self._last_observed: Observed | None = None
        self._steps_in_episodes = np.zeros(batch_size.numel(), np.int64)
        self._instance_feed: InstanceFeed | None = None
        self._account_of_steps = Account(batch_size.numel())

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__ and not issubclass(type(value), _REGISTERED):
            object.__setattr__(self, name, value)  # nn.Module's way is ten times as slow
        else:
            super().__setattr__(name, value)

    @abc.abstractmethod
    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        """Start new episodes in the envs whose flag is true. The others show what they did."""

    @abc.abstractmethod
    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        """Step the envs whose flag is true, and truncate the episodes that reach ``max_steps``."""

    def _set_seed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDict:
        if kwargs:
            raise TypeError(
                f"reset() does not take {min(kwargs)!r}. To play given instances, use "
                "gr.vectorize(MyEnv, 1, instances=[...]). To seed the env, call set_seed."
            )
        which = self._chosen(None if self._last_observed is None else tensordict, "_reset")
        try:
            self._accept_observed(self._restart_and_observe(which))
        except GraphError as error:
            self._note_env_of(error, on_reset=True)
            raise
        self._steps_in_episodes[which] = 0
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        return self._step_flagged(tensordict, self._chosen(tensordict, "_step"))

    def _step_flagged(self, tensordict: TensorDictBase, stepping: np.ndarray) -> TensorDict:
        if (observed := self._last_observed) is None:
            raise RuntimeError("Call reset() before step().")
        self._require_sums_cleared(tensordict)
        checks = self._declared.checks
        try:
            actions = {
                group: observed.take_action(group, tensordict, checks, stepping)
                for group in observed.agents
            }
            observed, rewards = self._act_and_observe(observed, actions, stepping)
            self._accept_observed(observed)
        except GraphError as error:
            self._note_env_of(error, on_reset=False)
            raise
        self._steps_in_episodes += stepping
        return observed.as_step(self._key_of_graph, self.device, rewards)

    def _note_env_of(self, error: GraphError, on_reset: bool) -> None:
        """An error that has a note already came from an env inside the author's code."""
        if self.batch_size and not hasattr(error, "__notes__"):
            when = "on reset" if on_reset else f"at step {self._steps_in_episodes[error.graph]}"
            error.add_note(f"In env {error.graph}, {when}.")

    def _step_proc_data(self, stepped: TensorDictBase) -> TensorDictBase:
        # TorchRL mends the shapes of rewards and flags here. Ours need none of that, and looking
        # takes a tenth of a small env's step.
        is_ours = type(self)._step is DeclaredEnv._step and not self.run_type_checks
        return stepped if is_ours else super()._step_proc_data(stepped)

    def _accept_observed(self, observed: Observed) -> None:
        if self._declared.checks:
            observed.require_options(self._last_observed)
        self._last_observed = observed

    def _current(self) -> TensorDict:
        if self._last_observed is None:
            raise RuntimeError("Call reset() first: legal actions depend on the graph.")
        return self._last_observed.as_step(self._key_of_graph, self.device, {})
