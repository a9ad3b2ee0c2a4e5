"""How a node relates to one that matters to an agent: the way between them, and their offset.

The encoder cannot know these, as they differ from agent to agent or follow an earlier choice. They
have no running statistics, so each is measured in a unit that its own graph gives.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import linear
from graphrl.policy.gnn.derived import amounts, as_columns, comparable, edge_lengths, is_point
from graphrl.policy.gnn.distances import Paths
from graphrl.policy.scaling import is_amount
from graphrl.ragged.segments import Segments, add_rows
from graphrl.specs.fields import EdgeType, GraphSchema, Key, RowType

MOST_POINTERS = 4
_TINY = 1e-12


class Pointer(NamedTuple):
    """One value of a ``NodeIndex`` among the agents' own features."""

    path: Key
    column: int
    node_type: str

    def rows(self, agents: AgentRows) -> Tensor:
        return agents.batch_rows(agents.features[self.path], self.node_type)[:, self.column]


class Surroundings:
    """How an agent's node relates to the nodes that it points at, and to points that it observes.

    Attributes:
        width: the number of columns, which is 0 if there is nothing to relate.
    """

    def __init__(self, schema: GraphSchema, group: AgentGroup, pointers: list[Pointer]) -> None:
        home = group.node_type or ""
        self._relations = {one: Relation(schema, home, one.node_type) for one in pointers}
        self._points = [
            (path, field)
            for path, row in group.observation.items()
            for field in amounts(schema.nodes[home])
            if is_amount(row) and is_point(row.shape) and field.shape == row.shape
        ]
        self.width = sum(relation.width for relation in self._relations.values())
        self.width += sum(offset_width(field.shape) for _, field in self._points)

    def __call__(self, agents: AgentRows) -> Tensor:
        assert agents.node is not None
        everyone = torch.arange(agents.node.shape[0], device=agents.node.device)
        columns = [
            relation(agents, pointer.rows(agents), everyone, agents.node)
            for pointer, relation in self._relations.items()
        ]
        for path, field in self._points:
            places = as_columns(agents.graphs.values[field.key])
            spread = spread_of(places, agents.graphs.segments[field.owner])
            offset = places.index_select(0, agents.node) - as_columns(agents.features[path])
            columns.append(in_units(offset, spread.index_select(0, agents.graph)).float())
        return torch.cat(columns, 1)


class OptionRelations(nn.Module):
    """Embeds how each option of a selection relates to the nodes that matter to its agent.

    Those are the agent's own, the ones that it points at, and the one that it has just chosen. An
    edge stands for its target.
    """

    def __init__(
        self,
        schema: GraphSchema,
        group: AgentGroup,
        part: SelectionPart,
        pointers: list[Pointer],
        width: int,
    ) -> None:
        super().__init__()
        self._part, self._pointers, home = part, pointers, group.node_type
        self._is_from_home = home is not None and part.own_edges is None
        anchors = [(pointer.node_type, home) for pointer in pointers]
        if home is not None and self._is_from_home:
            anchors.append((home, None))
        if part.dependence is not None:
            anchors.append((_node_type(part.dependence.earlier.row_type), None))
        self._relations = [Relation(schema, _node_type(part.row_type), *one) for one in anchors]
        self.layer = linear(sum(one.width for one in self._relations), width, bias=False)

    @staticmethod
    def are_any(group: AgentGroup, part: SelectionPart, pointers: list[Pointer]) -> bool:
        is_from_home = group.node_type is not None and part.own_edges is None
        return bool(pointers) or is_from_home or part.dependence is not None

    def forward(self, agents: AgentRows, agent: Tensor, rows: Tensor) -> Tensor:
        anchors = [pointer.rows(agents) for pointer in self._pointers]
        if agents.node is not None and self._is_from_home:
            anchors.append(agents.node)
        if (dependence := self._part.dependence) is not None:
            chosen = dependence.chosen_rows(agents)
            anchors.append(_nodes_of(agents.graphs, dependence.earlier.row_type, chosen))
        nodes = _nodes_of(agents.graphs, self._part.row_type, rows)
        pairs = zip(self._relations, anchors, strict=True)
        columns = [relation(agents, anchor, agent, nodes) for relation, anchor in pairs]
        return self.layer(torch.cat(columns, 1).to(self.layer.weight.dtype))


def _node_type(row_type: RowType) -> str:
    return row_type if isinstance(row_type, str) else row_type[2]


def _nodes_of(graphs: Graphs, row_type: RowType, rows: Tensor) -> Tensor:
    """Nodes as they are, and the targets of edges. -1 stays."""
    if isinstance(row_type, str):
        return rows
    return torch.cat([graphs.edges(row_type)[1], rows.new_full((1,), -1)])[rows]


class Relation:
    """From nodes of one type to each agent's *anchor*, which is a node of the same or another.

    Args:
        own_type: the type of the agents' own nodes, if progress from there is to be measured.

    Attributes:
        width: the number of its columns.
    """

    def __init__(
        self, schema: GraphSchema, node_type: str, anchor_type: str, own_type: str | None = None
    ) -> None:
        self._types, self._own_type = (node_type, anchor_type), own_type
        self._fields = comparable(*(amounts(schema.nodes[name]) for name in self._types))
        lengths = edge_lengths(schema, schema.keys)
        # The lengths of the edges, or None for hops, and whether they may be taken backwards.
        self._ways: list[tuple[dict[EdgeType, Key] | None, bool]] = []
        if schema.edges:
            self._ways = [(None, True), (None, False), *((keys, False) for keys in lengths)]
        self.width = 1 + len(self._ways) * (2 + (own_type is not None))
        self.width += sum(offset_width(field.shape) for field, _ in self._fields)

    def __call__(self, agents: AgentRows, anchors: Tensor, agent: Tensor, nodes: Tensor) -> Tensor:
        """A row for each of the ``nodes``, as its ``agent`` sees it; zeros for the anchor -1."""
        graphs, graph = agents.graphs, agents.graph.index_select(0, agent)
        anchor = anchors.index_select(0, agent)
        has_anchor = (anchor >= 0).unsqueeze(1)
        columns = [has_anchor, *self._ways_to(agents, anchors, agent, nodes)]
        for field, other in self._fields:
            ours, theirs = (as_columns(graphs.values[one.key]) for one in (field, other))
            theirs = torch.cat([theirs, theirs.new_zeros(1, theirs.shape[1])])
            spread = spread_of(ours, graphs.segments[field.owner]).index_select(0, graph)
            columns.append(in_units(ours.index_select(0, nodes) - theirs[anchor], spread))
        return torch.cat([column.float() for column in columns], 1) * has_anchor

    def _ways_to(
        self, agents: AgentRows, anchors: Tensor, agent: Tensor, nodes: Tensor
    ) -> list[Tensor]:
        if not self._ways:
            return []
        graphs, paths, place = agents.graphs, Paths(agents.graphs), _place_in_graph(agents)
        # One search serves the first agent of each graph, the next one the second, and so on.
        searches = place.shape[0]
        if graphs.count > 1 and searches:
            searches = int(place.max()) + 1
        starts = torch.where(anchors >= 0, anchors + paths.first[self._types[1]], -1)
        marked = anchors.new_zeros(paths.graph.shape[0] + 1, searches)
        marked = marked.index_put((starts + 1, place), torch.ones_like(place))[1:] > 0
        search, columns = place.index_select(0, agent), []
        for keys, either_way in self._ways:
            lengths = keys and {edge_type: graphs.values[key] for edge_type, key in keys.items()}
            table = paths.to_nearest(marked, lengths, either_way)
            if lengths:
                table = table / _mean_length(graphs, lengths).index_select(0, paths.graph)
            steps = table[nodes + paths.first[self._types[0]], search]
            columns += [1 / (1 + steps), steps.log1p().where(steps < torch.inf, 0)]
            if self._own_type is not None and agents.node is not None:
                own = agents.node.index_select(0, agent) + paths.first[self._own_type]
                gain = table[own, search].clamp(max=1e6) - steps.clamp(max=1e6)
                columns.append(gain.clamp(-4, 4))
        return [column.unsqueeze(1) for column in columns]


def _place_in_graph(agents: AgentRows) -> Tensor:
    """Each agent's number among those of its graph."""
    if agents.graphs.count == 1:
        return torch.arange(agents.graph.shape[0], device=agents.graph.device)
    return Segments.from_segment_ids(agents.graph, agents.graphs.count).local()


def _mean_length(graphs: Graphs, lengths: dict[EdgeType, Tensor]) -> Tensor:
    """``[graphs, 1]``."""
    sizes = torch.cat([values.detach().reshape(-1).float().abs() for values in lengths.values()])
    graph = torch.cat([graphs.segments[edge_type].segment_ids for edge_type in lengths])
    sums = add_rows(torch.stack([sizes, torch.ones_like(sizes)], 1), graph, graphs.count)
    return sums[:, :1] / sums[:, 1:].clamp(min=1) + _TINY


def spread_of(values: Tensor, rows: Segments) -> Tensor:
    """Each graph's deviation: of each column, or of all together if they are a point."""
    variance = rows.mean((values - rows.spread(rows.mean(values))).square()).detach()
    return (variance.sum(1, keepdim=True) if is_point(values.shape[1:]) else variance).sqrt()


def offset_width(shape: tuple[int, ...]) -> int:
    return 2 * torch.Size(shape).numel() + 2 * is_point(shape)


def in_units(offset: Tensor, spread: Tensor) -> Tensor:
    """An offset's direction, and its size beside the ``spread``, from a hundredth of that up."""
    has_length = is_point(offset.shape[1:])
    size = (offset.square().sum(1, keepdim=True) + _TINY**2).sqrt() if has_length else offset.abs()
    unit = spread.where(spread > 0, size.detach()) + _TINY
    columns = [offset / (size + unit / 100), offset / (size + unit)]
    if has_length:
        columns += [(size / unit).log1p(), (100 * size / unit).log1p() / 4]
    return torch.cat(columns, 1)
