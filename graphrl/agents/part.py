"""What every kind of action provides.

A part works on a batch of tensors, for policies and batched envs. It also works on one instance in
NumPy, since a ``GraphEnv`` could not afford tensors on each step.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, TensorSpec

from graphrl.agents.dependence import Dependence
from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.rows import AgentRows, first_true
from graphrl.specs.actions import After
from graphrl.specs.as_json import dump_leaf, load_leaf
from graphrl.specs.fields import Field, GraphSchema, Key, Owner, RowFormat, RowType, out_of_range


@dataclass(frozen=True)
class Setting:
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


@dataclass(slots=True)
class Scene:
    """One observation of one instance, as far as it decides what a group may do.

    Attributes:
        counts: the number of rows of each node and edge type.
        masks: the action mask of each part that has one, with a row per slot.
        nodes: the node of each slot; None for the single agent, whose slot is 0.
        acting: the slots of the agents that act.
    """

    graph: Mapping[Key, np.ndarray]
    counts: Mapping[Owner, int]
    masks: dict[Key, np.ndarray]
    nodes: np.ndarray | None = None
    acting: Collection[int] = (0,)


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

    def __init__(self, path: Key, spec: TensorSpec, setting: Setting) -> None:
        self.path, self.spec = path, spec
        self.format = RowFormat(spec)

    @property
    def label(self) -> str:
        return ".".join(("action", *self.path))

    @property
    def name(self) -> str:
        """What a user calls it: its key in a dict action, and else ``"action"``."""
        return ".".join(self.path) or "action"

    # Specs

    @property
    def declared(self) -> TensorSpec:
        """Its spec as the env has it, which may be an ``After`` around ``spec``."""
        return self.spec if self.dependence is None else self.dependence.spec

    @staticmethod
    @abc.abstractmethod
    def fits(spec: object) -> bool:
        """Whether ``spec`` declares an action of this kind."""

    def dump_spec(self) -> dict[str, Any]:
        return dump_leaf(self.spec)

    @staticmethod
    def load_spec(saved: dict[str, Any]) -> TensorSpec | None:
        """Undo :meth:`dump_spec`, or give None for the spec of another kind."""
        return load_leaf(saved)

    # Batches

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
        flat = flat.reshape(self.units(agents), *self.format.shape)
        bounds = (0, 1) if self.spec.dtype == torch.bool else self.format.bounds
        outside = out_of_range(flat, bounds)
        per_unit = outside.reshape(len(flat), self.format.row.shape.numel()).sum(1)
        return self.sum_by_agent(agents, per_unit) == 0

    @abc.abstractmethod
    def draw(self, agents: AgentRows) -> Tensor:
        """A random legal value for each unit."""

    def is_placeholder(self, action: Tensor) -> bool:
        """Whether a step's entry came from the spec's ``rand``, which cannot see the graph."""
        return False

    def conform(self, action: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A step's entry in the form that an env reads, for a group of this shape."""
        shape = (*shape, *self.format.shape)
        if action.shape not in (shape, (*shape, 1)):
            raise ValueError(f"must have shape {list(shape)}, got {list(action.shape)}.")
        return action.detach().reshape(shape)

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        """Legal values as a batched env's ``act`` gets them.

        ``order`` is the author's row for each of ours of ``row_type``, or None if they agree.
        """
        return flat.to(self.spec.dtype, copy=True)

    # One instance

    def has_option_in(self, scene: Scene) -> np.ndarray | bool:
        """Whether each slot has a legal value, or one answer for them all."""
        return True

    def decode(self, scene: Scene, value: np.ndarray, slot: int) -> Any:
        """One agent's value as ``act`` gets it. An error's text follows the agent's name."""
        name = f"took an illegal {self.label!r}"
        if self.spec.dtype == torch.bool:  # which has no bounds to check
            self.format.convert(value, name)
        self.format.check(value, name)
        return value.copy() if value.shape else value.item()

    def decode_all(self, scene: Scene, values: np.ndarray, slots: list[int]) -> list[Any]:
        """As :meth:`decode` for several agents. Its error need not say which is at fault."""
        return [self.decode(scene, values[slot], slot) for slot in slots]


class DiscretePart(ActionPart):
    """A part whose legal values can be listed."""

    @abc.abstractmethod
    def options(self, agents: AgentRows) -> LegalActions:
        """The options of each agent, with a choice for each component of its value."""

    @abc.abstractmethod
    def table_width(self, agents: AgentRows) -> int:
        """How many columns a table needs if the actions index it."""

    def has_option(self, agents: AgentRows) -> Tensor:
        return self._all_of_agent(agents, self.options(agents).choices.lengths > 0)

    def is_legal(self, agents: AgentRows, flat: Tensor) -> Tensor:
        legal = self.options(agents)
        return self._all_of_agent(agents, legal.choices.any(legal.taken(flat)))

    def draw(self, agents: AgentRows) -> Tensor:
        legal = self.options(agents)
        self.require_options(agents, legal)
        return legal.at_random()

    def require_options(self, agents: AgentRows, legal: LegalActions) -> None:
        """Raise if an agent that has to act cannot. Nobody has to act in a final state."""
        # For a dependent part, the earlier one has asked.
        if self.dependence is not None or not agents.check or legal.choices.lengths.all():
            return
        stuck = ~self.has_option(agents) & agents.acts
        if (done := agents.seats.done) is not None:
            stuck &= ~done.to(stuck.device).reshape(-1)[agents.graph]
        if stuck.any():
            name = agents.name(first_true(stuck))
            raise ValueError(f"{name} has no legal option for {self.label!r}.")

    def _all_of_agent(self, agents: AgentRows, by_choice: Tensor) -> Tensor:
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
