"""How a node relates to one that matters to an agent: the way between them, and their offset.

The encoder cannot know these, as they differ from agent to agent or follow an earlier choice. They
have no running statistics, so each is measured in a unit that its own graph gives.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.dependence import Dependence
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import linear, pointed_at
from graphrl.policy.gnn.derived import edge_lengths
from graphrl.policy.gnn.distances import LengthField, Paths
from graphrl.policy.gnn.offsets import (
    amounts,
    as_columns,
    as_float,
    comparable,
    everyone,
    is_point,
    length_of,
    less_means,
    side_by_side,
)
from graphrl.policy.scaling import is_amount
from graphrl.ragged.segments import Segments
from graphrl.specs.fields import GraphSchema, Key, RowType

_MOST_POINTERS = 4
_TINY = 1e-12


class Anchor(NamedTuple):
    """A node that matters to each agent.

    Attributes:
        nodes: gives that node for each agent, or -1.
        outward: paths along the edges start at the anchor, and do not end there.
    """

    node_type: str
    nodes: Callable[[AgentRows], Tensor]
    outward: bool = False


def pointers_of(group: AgentGroup, node_types: dict[Key, str]) -> list[Anchor]:
    """The first nodes that the agents' own features point at, in the fields of ``node_types``."""
    return [
        Anchor(node_type, partial(_pointed_nodes, path, column, node_type))
        for path, node_type in node_types.items()
        for column in range(group.observation[path].shape.numel())
    ][:_MOST_POINTERS]


def anchors_of(group: AgentGroup, part: SelectionPart, pointers: list[Anchor]) -> list[Anchor]:
    """What a selection's options relate to: the pointers, the agent's node, its earlier choice."""
    anchors = list(pointers)
    if group.node_type is not None and part.own_edges is None:
        anchors.append(Anchor(group.node_type, attrgetter("node"), outward=True))
    if (dependence := part.dependence) is not None:
        chosen = partial(_chosen_nodes, dependence)
        anchors.append(Anchor(_node_type(dependence.earlier.row_type), chosen, outward=True))
    return anchors


def _pointed_nodes(path: Key, column: int, node_type: str, agents: AgentRows) -> Tensor:
    return agents.batch_rows(agents.features[path], node_type)[:, column]


def _chosen_nodes(dependence: Dependence, agents: AgentRows) -> Tensor:
    return _nodes_of(agents.graphs, dependence.earlier.row_type, dependence.chosen_rows(agents))


class Surroundings:
    """How an agent's node relates to the nodes that it points at, and to points that it observes.

    Attributes:
        width: the number of columns, which is 0 if there is nothing to relate.
    """

    def __init__(self, schema: GraphSchema, group: AgentGroup, pointers: list[Anchor]) -> None:
        home = group.node_type or ""
        self._relations = [Relation(schema, home, pointer) for pointer in pointers]
        self._points = [
            (path, field)
            for path, row in group.observation.items()
            for field in amounts(schema.nodes[home])
            if is_amount(row) and is_point(row.shape) and field.shape == row.shape
        ]
        self.width = sum(relation.width for relation in self._relations)
        self.width += sum(offset_width(field.shape) for _, field in self._points)

    def __call__(self, agents: AgentRows) -> Tensor:
        assert agents.node is not None
        each = torch.arange(agents.node.shape[0], device=agents.node.device)
        columns = [relation(agents, each, agents.node) for relation in self._relations]
        for path, field in self._points:
            places = as_columns(agents.graphs.values[field.key])
            spread = spread_of(places, agents.graphs.segments[field.owner])
            offset = places.index_select(0, agents.node) - as_columns(agents.features[path])
            columns.append(in_units(offset, spread.index_select(0, agents.graph)))
        return side_by_side(columns)


class OptionRelations(nn.Module):
    """Embeds how each option of a selection relates to its agent's ``anchors``.

    An edge stands for its target. ``home`` is the type of the agents' own nodes.
    """

    def __init__(
        self,
        schema: GraphSchema,
        row_type: RowType,
        anchors: list[Anchor],
        home: str | None,
        width: int,
    ) -> None:
        super().__init__()
        self._row_type = row_type
        self._relations = [
            Relation(schema, _node_type(row_type), anchor, None if anchor.outward else home)
            for anchor in anchors
        ]
        self.layer = linear(sum(one.width for one in self._relations), width, bias=False)

    def forward(self, agents: AgentRows, agent: Tensor, rows: Tensor) -> Tensor:
        nodes = _nodes_of(agents.graphs, self._row_type, rows)
        columns = [relation(agents, agent, nodes) for relation in self._relations]
        return self.layer(side_by_side(columns).to(self.layer.weight.dtype))


def _node_type(row_type: RowType) -> str:
    return row_type if isinstance(row_type, str) else row_type[2]


def _nodes_of(graphs: Graphs, row_type: RowType, rows: Tensor) -> Tensor:
    """Nodes as they are, and the targets of edges. -1 stays."""
    if isinstance(row_type, str):
        return rows
    return torch.cat([graphs.edges(row_type)[1], rows.new_full((1,), -1)])[rows]


class Relation:
    """From nodes of one type to each agent's anchor, in ``width`` columns.

    With ``own_type``, that of the agents' own nodes, it also measures the progress from there.
    """

    def __init__(
        self, schema: GraphSchema, node_type: str, anchor: Anchor, own_type: str | None = None
    ) -> None:
        self._schema, self._node_type = schema, node_type
        self._anchor, self._own_type = anchor, own_type
        ours, theirs = (amounts(schema.nodes[name]) for name in (node_type, anchor.node_type))
        self._fields = comparable(ours, theirs)
        self._lengths = edge_lengths(schema, schema.keys)
        ways = 2 + len(self._lengths) if schema.edges else 0
        self.width = 1 + ways * (2 + (own_type is not None))
        self.width += sum(offset_width(field.shape) for field, _ in self._fields)

    def __call__(self, agents: AgentRows, agent: Tensor, nodes: Tensor) -> Tensor:
        """A row for each of the ``nodes``, as its ``agent`` sees it; zeros for the anchor -1."""
        graphs, graph = agents.graphs, agents.graph.index_select(0, agent)
        anchors = self._anchor.nodes(agents)
        anchor = anchors.index_select(0, agent)
        columns = [has_anchor := (anchor >= 0).unsqueeze(1)]
        if self._schema.edges:
            columns += self._ways(agents, anchors, agent, nodes)
        for field, other in self._fields:
            ours, theirs = (as_columns(graphs.values[one.key]) for one in (field, other))
            offset = ours.index_select(0, nodes) - pointed_at(theirs, anchor)
            spread = spread_of(ours, graphs.segments[field.owner]).index_select(0, graph)
            columns.append(in_units(offset, spread))
        return side_by_side(columns) * has_anchor

    def _ways(
        self, agents: AgentRows, anchors: Tensor, agent: Tensor, nodes: Tensor
    ) -> list[Tensor]:
        """How near the nodes are in each way, and how much nearer than the agent's own."""
        paths, count = Paths(agents.graphs, self._schema, self._lengths), nodes.shape[0]
        anchors = anchors.where(anchors < 0, anchors + paths.first[self._anchor.node_type])
        nodes = nodes + paths.first[self._node_type]
        if self._own_type is not None and agents.node is not None:
            own = agents.node.index_select(0, agent) + paths.first[self._own_type]
            agent, nodes = torch.cat([agent, agent]), torch.cat([nodes, own])
        steps = paths.to_anchors(anchors, agent, nodes, self._anchor.outward)
        if self._lengths:
            means = [_mean_length(agents.graphs, keys) for keys in self._lengths]
            units = torch.cat([means[0].new_ones(agents.graphs.count, 2), *means], 1)
            steps = steps / units.index_select(0, agents.graph.index_select(0, agent))
        gains = []
        if self._own_type is not None:
            steps, from_own = steps.split([count, count])
            gains.append((from_own.clamp(max=1e6) - steps.clamp(max=1e6)).clamp(-4, 4))
        return [1 / (1 + steps), steps.log1p().where(steps < torch.inf, 0), *gains]


def _mean_length(graphs: Graphs, keys: LengthField) -> Tensor:
    """``[graphs, 1]``."""
    sums, counts = [], []
    for edge_type, key in keys.items():
        edges = graphs.segments[edge_type]
        sums.append(edges.sum(as_columns(graphs.values[key].detach()).float().abs()))
        counts.append(edges.lengths.unsqueeze(1))
    return (sum(sums[1:], sums[0]) / sum(counts[1:], counts[0]).clamp(min=1)).clamp(min=_TINY)


def spread_of(values: Tensor, rows: Segments) -> Tensor:
    """Each graph's deviation: of each column, or of all together if they are a point."""
    values = values.detach()
    variance = rows.mean(less_means(values, rows, values, rows, everyone(rows))[:, 0].square())
    return (variance.sum(1, keepdim=True) if is_point(values.shape[1:]) else variance).sqrt()


def offset_width(shape: tuple[int, ...]) -> int:
    return 2 * torch.Size(shape).numel() + 2 * is_point(shape)


def in_units(offset: Tensor, spread: Tensor) -> Tensor:
    """An offset's direction, and its size beside the ``spread``, from a hundredth of that up."""
    offset, has_length = as_float(offset), is_point(offset.shape[1:])
    size = length_of(offset) if has_length else offset.abs()
    unit = spread.to(size.dtype).where(spread > 0, size.detach()).clamp(min=_TINY)
    columns = [offset / (size + unit / 100), offset / (size + unit)]
    if has_length:
        columns += [(size / unit).log1p(), (100 * size / unit).log1p() / 4]
    return torch.cat(columns, 1)
