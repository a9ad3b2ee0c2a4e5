"""A group of agents, its agents in a batch, and the parts of their action.

These three types refer to each other. The kinds of group are in ``schema.py``, and the kinds of
action in ``kinds.py``.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite, TensorSpec

from graphrl.agents.dependence import Dependence
from graphrl.agents.legal import PASS, LegalActions
from graphrl.batching.graphs import Graphs
from graphrl.ragged.stacks import graph_name
from graphrl.specs.actions import After
from graphrl.specs.fields import Field, GraphSchema, Key, RowFormat, RowType, as_array, out_of_range
from graphrl.specs.leaves import EMPTY

NOT_PADDING = ("collector", "mask")
"""In a batch of whole episodes, the key that flags the steps which were played."""


@dataclass(frozen=True, eq=False)
class AgentGroup(abc.ABC):
    """Agents that share a policy. Code that uses these methods also fits a single agent.

    Each method that says who does something gives booleans of the group's shape. That is
    ``[*batch, capacity]``, or ``[*batch]`` for the single agent.

    Attributes:
        parts: the leaves of each agent's action.
        name: None for the single agent.
        node_type: the type of node that the agents sit on.
        observation: the specs of each agent's own features, by their path under ``"observation"``.
        team: whether the root reward counts what these agents earn.
        may_wait: whether the env can say whose turn it is. In any other, an agent that is present
            and does not act has ended.

    Examples:
        A loss over those who count, for the ``update`` of a :class:`Learner`:

        >>> def mean_log_prob(group, actor, batch):
        ...     log_prob = actor.get_dist(batch).log_prob(batch[group.key("action")])
        ...     return log_prob[group.counts_in_loss(batch)].mean()
    """

    parts: tuple[ActionPart, ...]
    name: str | None = None
    node_type: str | None = None
    observation: dict[Key, TensorSpec] = field(default_factory=dict)
    team: bool = False
    may_wait: bool = False

    @abc.abstractmethod
    def key(self, *names: str) -> NestedKey:
        """Where a step holds one of the group's entries, such as ``"action"``."""

    @abc.abstractmethod
    def is_present(self, steps: TensorDictBase) -> Tensor:
        """The agents that get a value estimate. That includes one that has just been truncated."""

    @abc.abstractmethod
    def acts(self, steps: TensorDictBase) -> Tensor:
        """Whose action the env takes."""

    @abc.abstractmethod
    def waits(self, steps: TensorDictBase) -> Tensor:
        """Who does not act on a step, but has a trajectory that goes through it. Needs "next"."""

    def takes_part(self, steps: TensorDictBase) -> Tensor:
        """Whose reward and done flags a step holds: those who act or wait."""
        return self.acts(steps) | self.waits(steps)

    def counts_in_loss(self, steps: TensorDictBase) -> Tensor:
        """Whose step a policy learns from."""
        return self.acts(steps)

    @property
    def loss_mask_key(self) -> NestedKey | None:
        """The entry with which a TorchRL loss leaves out those who do not count."""
        return None if self.name is None else self.key("mask")

    @abc.abstractmethod
    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        """Each agent's ``reward``, ``done`` and ``terminated``, from a ``"next"`` entry."""

    def fill_signals(self, steps: TensorDictBase) -> None:
        """Write :meth:`signals` under ``"next"``, where TorchRL's losses read them."""
        following = steps["next"]
        for name, value in self.signals(following).items():
            following.set(self.key(name), value)

    @property
    def action_spec(self) -> Composite:
        """The spec of one agent's action, under the keys that a step has."""
        return Composite({self.key("action", *p.path): p.declared.clone() for p in self.parts})

    @cached_property
    def mask_shapes(self) -> dict[Key, tuple[int, ...]]:
        """That of one agent's mask, for each part that has one."""
        return {part.path: part.mask_shape for part in self.parts if part.masked}

    def prefixed(self, name: str, separator: str = "/") -> str:
        """The name of a metric or a column for this group."""
        return name if self.name is None else f"{self.name}{separator}{name}"

    @property
    def label(self) -> str:
        """How a message names the group."""
        return "The agent" if self.name is None else f"Group {self.name!r}"

    @property
    def in_keys(self) -> list[NestedKey]:
        """The entries beside the graph that a policy reads."""
        return [self.key("action_mask", *part.path) for part in self.parts if part.masked]


@dataclass(frozen=True, eq=False)
class Seats:
    """Where the agents' rows sit in the steps that they came from.

    Attributes:
        shape: the group's: ``[*batch, capacity]``, or ``[*batch]`` for the single agent.
        device: that of the steps.
        slots: the flat place of each agent in ``shape``; None if every place holds one.
        ids: the id in each place, for messages.
        done: the steps' flag, if they have one. Nobody has to act in a final state.
    """

    shape: torch.Size
    device: torch.device
    slots: Tensor | None = None
    ids: Tensor | None = None
    done: Tensor | None = None

    def take(self, dense: Tensor) -> Tensor:
        flat = dense.reshape(self.shape.numel(), *dense.shape[len(self.shape) :])
        return flat if self.slots is None else flat.index_select(0, self.slots)


@dataclass(frozen=True, eq=False)
class AgentRows:
    """The agents of one group in some graphs, a row each, without the empty slots.

    Attributes:
        graph: ``[agents]``, the graph of each agent.
        node: ``[agents]``, the row of each agent's node in the batch; None for the single agent.
        acts: ``[agents]``, false for one that waits, or is present only to have its value read.
        features: by their path under ``"observation"``, ``[agents, *shape]``.
        masks: by the path of their part of the action, ``[agents, *mask_shape]``.
        check: whether the data is new, so that what is read beside it must be checked too.
        chosen: by path, the selections that later parts depend on, as rows of the batch or PASS.
        options: by path, the options that have been listed, whatever is chosen before them.
    """

    graphs: Graphs
    group: AgentGroup
    graph: Tensor
    node: Tensor | None
    acts: Tensor
    features: Mapping[Key, Tensor]
    masks: Mapping[Key, Tensor]
    seats: Seats
    check: bool = False
    chosen: Mapping[Key, Tensor] = field(default_factory=dict)
    options: dict[Key, LegalActions] = field(default_factory=dict)

    @classmethod
    def from_steps(
        cls,
        steps: TensorDictBase,
        graphs: Graphs,
        group: AgentGroup,
        *,
        check: bool = True,
        home: torch.device | None = None,
    ) -> AgentRows:
        """Those that are present. ``home`` is the steps' device, if the graphs have left it."""
        if check:
            steps = _without_padding(steps, graphs, group)
        device, done = graphs.device, steps.get("done", None)

        def read(*names: str) -> Tensor:
            return seats.take(entry(steps, group.key(*names)).to(device))

        if group.node_type is not None:
            present, ids = group.is_present(steps), steps[group.key("id")]
            slots = present.to(device).reshape(-1).nonzero().squeeze(1)
            seats = Seats(present.shape, home or device, slots, ids, done)
            graph, acts, local = slots // present.shape[-1], read("mask").reshape(-1), read("node")
            nodes = graphs.segments[group.node_type]
            node = local + nodes.ptr.take(graph)
        else:
            seats = Seats(graphs.batch_size, home or device, done=done)
            graph, node = torch.arange(graphs.count, device=device), None
            acts = torch.ones_like(graph, dtype=torch.bool)
        features = {path: read("observation", *path) for path in group.observation}
        masks = {
            part.path: read("action_mask", *part.path)
            for part in group.parts
            if part.masked and group.key("action_mask", *part.path) in steps  # a critic needs none
        }
        agents = cls(graphs, group, graph, node, acts, features, masks, seats, check)
        if check and node is not None:
            outside = (local < 0) | (local >= nodes.lengths.take(graph))
            if outside.any():
                row = first_true(outside)
                raise ValueError(f"{agents.name(row)} is at node {local[row]}, outside its graph.")
        return agents

    def __len__(self) -> int:
        return self.graph.shape[0]

    @property
    def shape(self) -> torch.Size:
        return self.seats.shape

    def mask(self, path: Key) -> Tensor:
        if path not in self.masks:
            raise KeyError(f"The entry {self.group.key('action_mask', *path)!r} is missing.")
        return self.masks[path]

    def name(self, agent: int) -> str:
        """How a message names one of them."""
        graph = graph_name(int(self.graph[agent]), self.graphs.batch_size)
        if self.seats.ids is None:
            return f"The agent of graph {graph}"
        agent_id = self.take(self.seats.ids)[agent]
        return f"Agent {agent_id} of group {self.group.name!r} in graph {graph}"

    def read(self, steps: TensorDictBase, *names: str) -> Tensor:
        """One of the group's entries in ``steps``, with a row for each agent."""
        return self.take(entry(steps, self.group.key(*names)))

    def take(self, dense: Tensor) -> Tensor:
        """From the group's shape to a row for each agent."""
        return self.seats.take(dense.to(self.graphs.device))

    def in_slots(self, flat: Tensor) -> Tensor:
        """Undo :meth:`take`, with zeros in the empty slots."""
        if self.seats.slots is not None:
            zeros = flat.new_zeros(self.shape.numel(), *flat.shape[1:])
            flat = zeros.index_copy(0, self.seats.slots, flat)
        return flat.reshape((*self.shape, *flat.shape[1:]))

    def place(self, flat: Tensor) -> Tensor:
        """As :meth:`in_slots`, on the device of the steps."""
        return self.in_slots(flat).to(self.seats.device)

    def batch_rows(self, local: Tensor, node_type: str) -> Tensor:
        """The rows in the batch of the nodes that each agent's ``NodeIndex`` points at."""
        nodes = self.graphs.segments[node_type]
        local = local.reshape(local.shape[0], local.shape[1:].numel())
        inside = (local >= 0) & (local < nodes.lengths[self.graph, None])
        outside = (~inside & (local != -1)).any(1) & self.acts
        if self.check and outside.any():
            agent = first_true(outside)
            raise ValueError(
                f"{self.name(agent)} observes node {local[agent].tolist()}, outside its graph."
            )
        return torch.where(inside, local + nodes.ptr[self.graph, None], -1)


def _without_padding(steps: TensorDictBase, graphs: Graphs, group: AgentGroup) -> TensorDictBase:
    """TorchRL pads trajectories with zeros, which would read as an agent in an empty graph."""
    if group.node_type is None:
        if (real := steps.get(NOT_PADDING, None)) is None or "done" not in steps.keys():
            return steps
        return steps.copy().set("done", steps["done"] | ~real.reshape(steps["done"].shape))
    if all_true(has_nodes := graphs.segments[group.node_type].lengths > 0):
        return steps
    ids = steps[group.key("id")]
    is_empty = ~has_nodes.view(*graphs.batch_size, 1).to(ids.device)
    return steps.copy().set(group.key("id"), ids.masked_fill(is_empty & ~group.acts(steps), EMPTY))


@dataclass(frozen=True)
class PartContext:
    """What a part is built for.

    Attributes:
        who: how a message names the agents.
        node_type: the type of node that they sit on; None for the single agent.
        has_mask: whether the observation has an ``"action_mask"`` for the part.
        earlier: the parts of the action that come before it.
        after: the ``After`` around its spec, if any.
    """

    graph: GraphSchema
    who: str
    node_type: str | None
    has_mask: bool
    earlier: tuple[ActionPart, ...] = ()
    after: After | None = None


class ActionPart(abc.ABC):
    """One leaf of an action. Each kind of action is a subclass, listed in ``kinds.py``.

    A part has a value for each *unit*, which is an agent unless the kind says otherwise.

    Attributes:
        kind: the name by which an algorithm says that it takes this kind.
        path: its place under ``"action"``; empty unless the action is a dict.
        format: the shape, dtype and range of one unit's value.
        row_type: for an action on the graph, the node or edge type that it is about.
        points_at: the node or edge type whose rows its values name, if they do.
        mask_field: the boolean field of the graph that says which rows are legal, if any.
        masked: whether the observation has an ``"action_mask"`` for it.
        mask_shape: the shape of one agent's mask.
        is_one_choice: whether each agent makes one discrete choice, so that each has a Q-value.
        optional: whether it is a selection that may pass.
        dependence: how it follows an earlier selection, if it is in an ``After``.
    """

    kind: ClassVar[str]
    row_type: RowType | None = None
    points_at: RowType | None = None
    mask_field: Field | None = None
    masked = False
    mask_shape: tuple[int, ...] = ()
    is_one_choice = False
    optional = False
    dependence: Dependence | None = None

    def __init__(self, path: Key, spec: TensorSpec, context: PartContext) -> None:
        self.path, self.spec = path, spec
        self.format = RowFormat(spec)

    @property
    def label(self) -> str:
        return ".".join(("action", *self.path))

    @property
    def name(self) -> str:
        """What a user calls it: its key in a dict action, and else ``"action"``."""
        return ".".join(self.path) or "action"

    @property
    def declared(self) -> TensorSpec:
        """Its spec as the env has it, which may be an ``After`` around ``spec``."""
        return self.spec if self.dependence is None else self.dependence.spec

    @staticmethod
    @abc.abstractmethod
    def fits(spec: object) -> bool:
        """Whether ``spec`` declares an action of this kind."""

    # Values, for all agents at once

    def units(self, agents: AgentRows) -> int:
        return len(agents)

    def sum_by_agent(self, agents: AgentRows, per_unit: Tensor) -> Tensor:
        return per_unit

    def take(self, agents: AgentRows, action: Tensor) -> Tensor:
        """From a step's entry to a row per unit."""
        return agents.take(action)

    def place(self, agents: AgentRows, flat: Tensor) -> Tensor:
        """Undo :meth:`take`."""
        dense = agents.place(flat.reshape(len(agents), *self.format.shape).to(self.spec.dtype))
        if isinstance(self.spec, Bounded):  # empty slots obey the spec too
            return dense.clamp(self.spec.low.to(dense.device), self.spec.high.to(dense.device))
        return dense

    def seen_by_later(self, agents: AgentRows, flat: Tensor) -> AgentRows:
        """The ``agents`` to ask the following parts about, once this one has the value ``flat``."""
        return agents

    def is_skipped(self, agents: AgentRows) -> Tensor:
        """Whether each agent has passed on the earlier part, so that this value means nothing."""
        if self.dependence is None:
            return torch.zeros_like(agents.acts)
        return self.dependence.chosen_rows(agents) == PASS

    def has_option(self, agents: AgentRows) -> Tensor:
        """Whether each agent has a legal value."""
        return torch.ones_like(agents.acts)

    def is_legal(self, agents: AgentRows, flat: Tensor) -> Tensor:
        """Whether each agent's value is legal."""
        shape = (self.units(agents), *self.format.shape)
        if flat.is_cpu and self._fault_of(as_array(flat).reshape(shape)) is None:
            return torch.from_numpy(np.ones(len(agents), bool))  # NumPy sees that much sooner
        flat = flat.reshape(shape)
        bounds = (0, 1) if self.spec.dtype == torch.bool else self.format.bounds
        outside = out_of_range(flat, bounds)
        per_unit = outside.reshape(len(flat), self.format.row.shape.numel()).sum(1)
        return self.sum_by_agent(agents, per_unit) == 0

    def why_illegal(self, agents: AgentRows, flat: Tensor, agent: int) -> str:
        """For an agent that :meth:`is_legal` refuses: the words that follow its name."""
        value = np.asarray(self.to_python(agents, flat)[agent])
        return self._fault_of(value) or (
            f"took an illegal {self.label!r}: {value} is masked. For legal random actions, use "
            "RandomPolicy(env)."
        )

    def _fault_of(self, values: np.ndarray) -> str | None:
        """How the values break the spec, if they do."""
        name = f"took an illegal {self.label!r}"
        try:
            if self.spec.dtype == torch.bool:  # which has no bounds to check
                self.format.convert(values, name)
            self.format.check(values, name)
        except ValueError as error:
            return str(error)
        return None

    @abc.abstractmethod
    def draw(self, agents: AgentRows) -> Tensor:
        """A random legal value for each unit."""

    def placeholders(self, action: Tensor) -> Tensor | None:
        """Where a step's entry came from the spec's ``rand``, which cannot see the graph."""
        return None

    def conform(self, action: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A step's entry in the form that an env reads, for a group of this shape."""
        shape = (*shape, *self.format.shape)
        if action.shape == shape and not action.requires_grad:
            return action
        if action.shape not in (shape, (*shape, 1)):
            raise ValueError(f"must have shape {list(shape)}, got {list(action.shape)}.")
        return action.detach().reshape(shape)

    # Legal values as an env's ``act`` gets them

    def to_python(self, agents: AgentRows, flat: Tensor) -> Sequence[object]:
        """For a ``GraphEnv``: each agent's value, as a number or an array."""
        if not self.format.shape:
            return flat.flatten().tolist()
        return list(as_array(flat).reshape(len(agents), *self.format.shape).copy())

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        """For a ``BatchedGraphEnv``: one tensor.

        ``order[i]`` is the env's number for our row ``i`` of ``row_type``; None if all are equal.
        """
        return flat.to(self.spec.dtype, copy=True)


class DiscretePart(ActionPart):
    """A part made of independent discrete choices. Its :meth:`options` define what is legal."""

    @abc.abstractmethod
    def options(self, agents: AgentRows) -> LegalActions:
        """The options of each agent, with a choice for each component of its value."""

    @abc.abstractmethod
    def table_width(self, agents: AgentRows) -> int:
        """How many columns a table needs if the actions index it."""

    def has_option(self, agents: AgentRows) -> Tensor:
        return self._all_of_agent(agents, self.options(agents).choices.lengths > 0)

    def is_legal(self, agents: AgentRows, flat: Tensor) -> Tensor:
        return self._all_of_agent(agents, self.options(agents).includes(flat))

    def draw(self, agents: AgentRows) -> Tensor:
        legal = self.options(agents)
        self.require_options(agents, legal)
        return legal.at_random()

    def require_options(self, agents: AgentRows, legal: LegalActions) -> None:
        """Raise if the data is new, and an agent that has to act cannot."""
        if agents.check and (agent := self.first_without_option(agents, legal)) is not None:
            raise ValueError(f"{agents.name(agent)} has no legal option for {self.label!r}.")

    def first_without_option(self, agents: AgentRows, legal: LegalActions) -> int | None:
        """An agent that has to act and cannot. Nobody has to act in a final state."""
        # A dependent part has an option after each option of the earlier part.
        if self.dependence is not None or all_true(legal.choices.lengths):
            return None
        stuck = ~self.has_option(agents) & agents.acts
        if (done := agents.seats.done) is not None:
            stuck &= ~done.to(stuck.device).reshape(-1)[agents.graph]
        return first_true(stuck) if stuck.any() else None

    def _all_of_agent(self, agents: AgentRows, by_choice: Tensor) -> Tensor:
        if self.is_one_choice:
            return by_choice
        return by_choice.view(len(agents), self.spec.shape.numel()).all(1)


def choose_parts(
    agents: AgentRows, choose: Callable[[ActionPart, AgentRows], Tensor]
) -> dict[ActionPart, Tensor]:
    """The value of each part in turn. ``choose`` gets the agents with their earlier choices."""
    action = {}
    for part in agents.group.parts:
        action[part] = choose(part, agents)
        agents = part.seen_by_later(agents, action[part])
    return action


def entry(steps: TensorDictBase, key: NestedKey) -> Tensor:
    value = steps.get(key, None)
    if value is None:
        raise KeyError(f"The entry {key!r} is missing.")
    return value


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])


def all_true(flags: Tensor) -> bool:
    if flags.is_cpu:  # a third of torch's time on a few values
        return np.count_nonzero(flags.numpy()) == flags.numel()
    return bool(flags.all())
