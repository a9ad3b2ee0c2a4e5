"""The agents of a batch as one flat list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.legal import LegalActions
from graphrl.batching.graphs import Graphs
from graphrl.ragged.stacks import graph_name
from graphrl.specs.fields import Key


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
        chosen: by path, the values of the selections that later parts depend on.
        options: by path, the options of the selections that have been listed.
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
        device, done = graphs.device, steps.get("done", None)

        def read(*names: str) -> Tensor:
            return seats.take(entry(steps, group.key(*names)).to(device))

        if isinstance(group, SlotGroup):
            present, ids = group.is_present(steps), steps[group.key("id")]
            slots = present.to(device).reshape(-1).nonzero().squeeze(1)
            seats = Seats(present.shape, home or device, slots, ids, done)
            graph, acts, local = slots // present.shape[-1], read("mask").reshape(-1), read("node")
            node = local + graphs.segments[group.node_type].ptr.take(graph)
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
            agents._require_inside(local)
        return agents

    def _require_inside(self, local: Tensor) -> None:
        sizes = self.graphs.segments[self.group.node_type].lengths.take(self.graph)
        outside = (local < 0) | (local >= sizes)
        if outside.any():
            agent = first_true(outside)
            raise ValueError(f"{self.name(agent)} is at node {local[agent]}, outside its graph.")

    def __len__(self) -> int:
        return self.graph.shape[0]

    @property
    def shape(self) -> torch.Size:
        return self.seats.shape

    def mask(self, path: Key) -> Tensor:
        if path not in self.masks:
            raise KeyError(f"The entry {self.group.key('action_mask', *path)!r} is missing.")
        return self.masks[path]

    def having_chosen(self, path: Key, values: Tensor) -> AgentRows:
        return replace(self, chosen={**self.chosen, path: values})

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


def entry(steps: TensorDictBase, key: NestedKey) -> Tensor:
    value = steps.get(key, None)
    if value is None:
        raise KeyError(f"The entry {key!r} is missing.")
    return value


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])
