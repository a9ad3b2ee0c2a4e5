"""The agents of a batch and their legal options, as flat lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded

from graphrl.actions.env_schema import ActionPart
from graphrl.batching.collate import Graphs
from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import wrap
from graphrl.specs.actions import SelectEdge
from graphrl.specs.groups import AgentGroup
from graphrl.specs.ids import EMPTY
from graphrl.specs.stacks import FlatStack, graph_name


@dataclass(frozen=True)
class LegalActions:
    """The legal options of some choices.

    Attributes:
        choices: how the options split into choices.
        action: the action that takes each option.
        source: where each option is: a node or edge of the batch, or a flat categorical output.
    """

    choices: Segments
    action: Tensor
    source: Tensor

    def taken(self, action: Tensor) -> Tensor:
        """Whether each option is the one that ``action``, with a value per choice, takes."""
        return self.action == self.choices.spread(action.reshape(-1).long())

    def best(self, scores: Tensor) -> Tensor:
        """The action of each choice's best option; 0 if it has none."""
        return torch.cat([self.action, self.action.new_zeros(1)])[self.choices.argmax(scores)]


class AgentRows:
    """The agents of one group in a batch, without the empty slots.

    Attributes:
        shape: ``[*batch, capacity]``, or ``[*batch]`` for the single agent.
        graph: the graph of each agent.
        node: the row of each agent's node in the batch.
        alive: false for an agent that only appears so that its value can be read.
    """

    def __init__(self, td: TensorDictBase, graphs: Graphs, group: AgentGroup) -> None:
        self.td, self.graphs, self.group = td, graphs, group
        self.slots: Tensor | None = None
        if group.name is None:
            self.shape = graphs.batch_size
            self.graph = torch.arange(graphs.count, device=graphs.device)
            self.alive = torch.ones_like(self.graph, dtype=torch.bool)
            return
        ids = td.get(group.key("id")).to(graphs.device)
        self.shape = ids.shape
        self.slots = (ids != EMPTY).reshape(-1).nonzero().squeeze(1)
        self.graph = self.slots // self.shape[-1]
        self.alive = self.read("mask").reshape(-1)
        nodes, local = graphs.segments[group.node_type], self.read("node")
        for agent in ((local < 0) | (local >= nodes.lengths[self.graph])).nonzero()[:1, 0]:
            raise ValueError(f"{self.name(agent)} is at node {local[agent]}, outside its graph.")
        self.node = local + nodes.ptr[self.graph]

    def __len__(self) -> int:
        return self.graph.shape[0]

    def name(self, agent: Any) -> str:
        graph = graph_name(int(self.graph[agent]), self.graphs.batch_size)
        if self.slots is None:
            return f"The agent of graph {graph}"
        return f"Agent {self.read('id')[agent]} of group {self.group.name!r} in graph {graph}"

    def read(self, *names: str) -> Tensor:
        """One of the group's entries, with a row per agent."""
        key = self.group.key(*names)
        value = self.td.get(key, None)
        if value is None:
            raise KeyError(f"The entry {key!r} is missing.")
        return self.take(value)

    def take(self, dense: Tensor) -> Tensor:
        dense = dense.to(self.graph.device)
        flat = dense.reshape(self.shape.numel(), *dense.shape[len(self.shape) :])
        return flat if self.slots is None else flat.index_select(0, self.slots)

    def observed_nodes(self, node_type: str) -> Tensor:
        """The rows in the batch that each agent's ``NodeIndex`` observation points at."""
        nodes, local = self.graphs.segments[node_type], self.read("observation")
        local = local.reshape(len(self), local.shape[1:].numel())
        outside = ((local < -1) | (local >= nodes.lengths[self.graph, None])).any(1) & self.alive
        if outside.any():
            agent = outside.nonzero()[0, 0]
            raise ValueError(
                f"{self.name(agent)} observes node {local[agent].tolist()}, outside its graph."
            )
        rows = local + nodes.ptr[self.graph, None]
        return rows.where((local >= 0) & (local < nodes.lengths[self.graph, None]), -1)

    def place(self, flat: Tensor) -> Tensor:
        """Undo :meth:`take`: zeros in the empty slots, and on the device of the steps."""
        return self.in_slots(flat).to(self.graphs.origin)

    def in_slots(self, flat: Tensor) -> Tensor:
        if self.slots is not None:
            zeros = flat.new_zeros(self.shape.numel(), *flat.shape[1:])
            flat = zeros.index_copy(0, self.slots, flat)
        return flat.reshape((*self.shape, *flat.shape[1:]))

    def units(self, part: ActionPart) -> int:
        """How many values ``part`` needs: one per agent, or one per node or edge."""
        return self.graphs.segments[part.owner].total if part.per_row else len(self)

    def take_action(self, part: ActionPart, action: Tensor) -> Tensor:
        """A part of an action with one row per unit."""
        if not part.per_row:
            return self.take(action)
        action = FlatStack([], [len(self.shape)], None, self.shape).ragged(
            [action.to(self.graph.device)]
        )
        if not torch.equal(action.lengths().reshape(-1), self.graphs.segments[part.owner].lengths):
            raise ValueError(f"{part.label!r} must have one row for each row of its graph.")
        return action.concat()

    def place_action(self, part: ActionPart, flat: Tensor) -> Tensor:
        """Undo :meth:`take_action`."""
        row = part.format.row
        flat = flat.reshape(self.units(part), *row.shape).to(row.dtype)
        if part.per_row:
            origin, ptr = self.graphs.origin, self.graphs.segments[part.owner].ptr
            store = Store(flat.detach().to(origin, copy=True), ptr.to(origin, copy=True), 0)
            return wrap(store).reshape(self.shape)
        dense = self.place(flat)
        if isinstance(row, Bounded):  # empty slots obey the spec too
            return dense.clamp(row.low.to(dense.device), row.high.to(dense.device))
        return dense

    def options(self, part: ActionPart) -> LegalActions:
        """The legal options of a discrete part: one choice per unit and component."""
        return self._rows(part) if part.selects else self._categories(part)

    def _rows(self, part: ActionPart) -> LegalActions:
        rows = self.graphs.segments[part.owner]
        if part.mask_field is None:
            legal = torch.arange(rows.total, device=self.graph.device)
        else:
            legal = self.graphs.values[part.mask_field.key].reshape(-1).nonzero().squeeze(1)
        if self.slots is not None and isinstance(part.spec, SelectEdge):
            sources = self.graphs.values[self.graphs.schema.edge_index[part.owner].key][0]
            sources, order = sources[legal].sort(stable=True)
            legal, wanted = legal[order], self.node
            offered = Segments.from_owner(sources, self.graphs.segments[part.owner[0]].total)
        else:
            offered, wanted = Segments.from_owner(rows.owner[legal], rows.count), self.graph
        choices = offered
        if self.slots is not None:
            choices = Segments(offered.lengths[wanted])
            legal = legal[choices.rows(offered.ptr[wanted])]
        return LegalActions(choices, legal - choices.spread(rows.ptr[self.graph]), legal)

    def _categories(self, part: ActionPart) -> LegalActions:
        device, width = self.graph.device, part.choices
        shape = (self.units(part), *part.format.shape, width)
        if part.masked:
            legal = self.read("action_mask", *part.path).reshape(shape)
        else:
            legal = torch.ones(shape, dtype=torch.bool, device=device)
        if not part.offered.all():
            legal = legal & torch.from_numpy(part.offered).to(device)
        source = legal.reshape(-1).nonzero().squeeze(1)
        choices = Segments.from_owner(source // width, legal.numel() // width)
        action = source % width
        if part.lowest.any():
            lowest = torch.from_numpy(part.lowest.reshape(-1)).to(device)
            action = action + lowest[choices.owner % len(lowest)]
        return LegalActions(choices, action, source)

    def require_options(self, part: ActionPart, options: LegalActions) -> None:
        """Raise if an agent that has to act cannot. Nobody has to act in a final state."""
        stuck = options.choices.lengths == 0
        if part.per_row or not stuck.any():
            return
        stuck = stuck.view(len(self), -1).any(1) & self.alive
        if (done := self.td.get("done", None)) is not None:
            stuck &= ~done.to(stuck.device).reshape(-1)[self.graph]
        for agent in stuck.nonzero()[:1, 0]:
            raise ValueError(f"{self.name(agent)} has no legal option for {part.label!r}.")

    def random_action(self, part: ActionPart) -> Tensor:
        """A uniformly random legal action."""
        if part.continuous:
            flat = part.format.row.rand([self.units(part)]).to(self.graph.device)
            if part.format.bounds is not None and not flat.isfinite().all():  # an open bound
                low, high = (torch.as_tensor(bound).to(flat) for bound in part.format.bounds)
                flat = flat.where(flat.isfinite(), torch.randn_like(flat).clamp(low, high))
        else:
            options = self.options(part)
            self.require_options(part, options)
            flat = options.best(torch.rand(options.action.shape, device=self.graph.device))
        return self.place_action(part, flat)
