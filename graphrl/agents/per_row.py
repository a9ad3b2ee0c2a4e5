"""A value for each node or each edge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.continuous import ContinuousPart
from graphrl.agents.core import ActionPart, AgentRows, PartContext, SavedSpec, first_true
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.actions import PerEdge, PerNode, PerRow, is_placeholder
from graphrl.specs.as_json import load_edge_type, load_leaf
from graphrl.specs.fields import Key, RowType, as_array, reshaped
from graphrl.specs.validation import GraphError


class PerRowPart(ActionPart):
    """``PerNode`` or ``PerEdge``. Its units are the rows, and a step holds it as a ``Ragged``.

    Attributes:
        each: the part that describes one row's value.
    """

    kind = "per_row"
    row_type: RowType

    def __init__(self, path: Key, spec: PerRow, context: PartContext) -> None:
        super().__init__(path, spec, context)
        self.row_type = spec.row_type_in(context.graph, context.who)
        if context.node_type is not None:
            raise ValueError(
                f"{context.who}: {type(spec).__name__} is for one agent that sees the whole graph. "
                "Pass it as the env's action=, or give each agent a plain spec."
            )
        kind = CategoricalPart if CategoricalPart.fits(spec.row) else ContinuousPart
        self.each: CategoricalPart | ContinuousPart = kind(
            path, spec.row, replace(context, has_mask=False)
        )
        self.format = self.each.format

    @staticmethod
    def fits(spec: object) -> bool:
        if not isinstance(spec, PerRow):
            return False
        return CategoricalPart.fits(spec.row) or ContinuousPart.fits(spec.row)

    def dump_spec(self) -> SavedSpec:
        name = "PerEdge" if isinstance(self.spec, PerEdge) else "PerNode"
        return {"kind": name, "row": self.each.dump_spec(), "type": self.spec.row_type}

    @staticmethod
    def load_spec(saved: SavedSpec) -> PerRow | None:
        if saved["kind"] == "PerNode":
            return PerNode(load_leaf(saved["row"]), node_type=saved["type"])
        if saved["kind"] == "PerEdge":
            return PerEdge(load_leaf(saved["row"]), edge_type=load_edge_type(saved["type"]))
        return None

    def units(self, agents: AgentRows) -> int:
        return agents.graphs.segments[self.row_type].total

    def sum_by_agent(self, agents: AgentRows, per_unit: Tensor) -> Tensor:
        return agents.graphs.segments[self.row_type].sum(per_unit)

    def take(self, agents: AgentRows, action: Tensor) -> Tensor:
        graphs = agents.graphs
        if action.device != graphs.device:
            action = action.to(graphs.device)
        ragged, rows = self.conform(action, tuple(agents.shape)), graphs.segments[self.row_type]
        if not agents.check:
            return ragged.concat()
        store, index = store_and_index(ragged)
        index = index.flatten()
        lengths = store.lengths(index)
        if not torch.equal(lengths, rows.lengths):
            graph = first_true(lengths != rows.lengths)
            raise GraphError(
                f"{self.label!r} must have one row for each row of its graph: expected "
                f"{rows.lengths[graph]}, got {lengths[graph]}. For random actions, use "
                "RandomPolicy(env).",
                graph,
                agents.shape,
            )
        flat = store.gather(index, rows)
        return reshaped(flat, (rows.total, *self.format.shape), f"The rows of {self.label!r}")

    def place(self, agents: AgentRows, flat: Tensor) -> Tensor:
        origin, rows = agents.seats.device, agents.graphs.segments[self.row_type]
        values = flat.detach().reshape(rows.total, *self.format.shape)
        values = values.to(origin, self.spec.dtype, copy=True)
        return wrap(Store(values, rows.ptr.to(origin, copy=True), 0)).reshape(agents.shape)

    def draw(self, agents: AgentRows) -> Tensor:
        return self.each.draw_rows(self.units(agents), agents.graphs.device)

    def is_placeholder(self, action: Tensor) -> bool:
        return isinstance(action, Ragged) and is_placeholder(store_and_index(action)[0].values)

    def conform(self, action: Tensor, shape: tuple[int, ...]) -> Ragged:
        if isinstance(action, Ragged):
            return action
        graphs = action.reshape(torch.Size(shape).numel(), *action.shape[len(shape) :])
        return Ragged.from_list(list(graphs)).reshape(shape)

    def to_python(self, agents: AgentRows, flat: Tensor) -> Sequence[object]:
        values = as_array(flat).reshape(len(flat), *self.format.shape).copy()
        bounds = agents.graphs.segments[self.row_type].ptr.tolist()
        return [values[start:end] for start, end in pairwise(bounds)]

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        flat = flat.reshape(len(flat), *self.format.shape).to(self.spec.dtype)
        return flat if order is None else torch.empty_like(flat).index_copy_(0, order, flat)
