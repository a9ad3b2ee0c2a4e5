"""The agents of a batch as one flat list."""

from __future__ import annotations

import copy
from typing import Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.legal import LegalActions
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import graph_name
from graphrl.ragged.trust import must_check
from graphrl.specs.fields import EdgeType, GraphSchema, Key, Owner


class GraphRows(Protocol):
    """Graphs with their rows concatenated, as in a PyG batch."""

    schema: GraphSchema
    batch_size: torch.Size
    count: int
    device: torch.device
    origin: torch.device
    segments: dict[Owner, Segments]
    values: dict[Key, Tensor]

    def edges(self, edge_type: EdgeType) -> Tensor:
        """The ``edge_index``, with nodes as rows of the whole batch."""


class AgentRows:
    """The agents of one group in a batch, a row each, without the empty slots.

    Attributes:
        shape: the group's shape: ``[*batch, capacity]``, or ``[*batch]`` for the single agent.
        graph: the graph of each agent.
        node: the row of each agent's node in the batch; None for the single agent.
        acts: false for an agent that waits, or is present only so that its value can be read.
        chosen: by path, the values of the selections that later parts depend on.
        options: by path, the options of the selections that have been listed.
    """

    def __init__(self, steps: TensorDictBase, graphs: GraphRows, group: AgentGroup) -> None:
        self.steps, self.graphs, self.group = steps, graphs, group
        self.chosen: dict[Key, Tensor] = {}
        self.options: dict[Key, LegalActions] = {}
        self._slots: Tensor | None = None
        self.node: Tensor | None = None
        if isinstance(group, SlotGroup):
            present = group.is_present(steps).to(graphs.device)
            self.shape = present.shape
            self._slots = present.reshape(-1).nonzero().squeeze(1)
            self.graph = self._slots // self.shape[-1]
            self.acts = self.take(group.acts(steps)).reshape(-1)
            self.node = self._own_nodes(graphs.segments[group.node_type])
        else:
            self.shape = graphs.batch_size
            self.graph = torch.arange(graphs.count, device=graphs.device)
            self.acts = torch.ones_like(self.graph, dtype=torch.bool)

    def _own_nodes(self, nodes: Segments) -> Tensor:
        local = self.read("node")
        if must_check():
            outside = (local < 0) | (local >= nodes.lengths.take(self.graph))
            if outside.any():
                agent = first_true(outside)
                raise ValueError(
                    f"{self.name(agent)} is at node {local[agent]}, outside its graph."
                )
        return local + nodes.ptr.take(self.graph)

    def __len__(self) -> int:
        return self.graph.shape[0]

    def reading(self, steps: TensorDictBase, group: AgentGroup) -> AgentRows:
        """The same agents for another module, which may have other entries and another view."""
        same = copy.copy(self)
        same.steps, same.group, same.options = steps, group, {}
        return same

    def having_chosen(self, path: Key, values: Tensor) -> AgentRows:
        later = copy.copy(self)
        later.chosen = self.chosen | {path: values}
        return later

    def name(self, agent: int) -> str:
        graph = graph_name(int(self.graph[agent]), self.graphs.batch_size)
        if self._slots is None:
            return f"The agent of graph {graph}"
        return f"Agent {self.read('id')[agent]} of group {self.group.name!r} in graph {graph}"

    def read(self, *names: str) -> Tensor:
        """One of the group's entries, with a row per agent."""
        key = self.group.key(*names)
        value = self.steps.get(key, None)
        if value is None:
            raise KeyError(f"The entry {key!r} is missing.")
        return self.take(value)

    def take(self, dense: Tensor) -> Tensor:
        """From the group's shape to a row per agent."""
        dense = dense.to(self.graphs.device)
        flat = dense.reshape(self.shape.numel(), *dense.shape[len(self.shape) :])
        return flat if self._slots is None else flat.index_select(0, self._slots)

    def in_slots(self, flat: Tensor) -> Tensor:
        """Undo :meth:`take`, with zeros in the empty slots."""
        if self._slots is not None:
            zeros = flat.new_zeros(self.shape.numel(), *flat.shape[1:])
            flat = zeros.index_copy(0, self._slots, flat)
        return flat.reshape((*self.shape, *flat.shape[1:]))

    def place(self, flat: Tensor) -> Tensor:
        """As :meth:`in_slots`, on the device of the steps."""
        return self.in_slots(flat).to(self.graphs.origin)

    def batch_rows(self, local: Tensor, node_type: str) -> Tensor:
        """The rows in the batch of the nodes that each agent's ``NodeIndex`` points at."""
        nodes = self.graphs.segments[node_type]
        local = local.reshape(local.shape[0], local.shape[1:].numel())
        inside = (local >= 0) & (local < nodes.lengths[self.graph, None])
        outside = (~inside & (local != -1)).any(1) & self.acts
        if must_check() and outside.any():
            agent = first_true(outside)
            raise ValueError(
                f"{self.name(agent)} observes node {local[agent].tolist()}, outside its graph."
            )
        return torch.where(inside, local + nodes.ptr[self.graph, None], -1)


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])
