"""How the options of a later part follow from an earlier selection.

No method lists the pairs of an earlier and a later option, unless they are edges of the graph.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.legal import PASS, LegalActions
from graphrl.batching.graphs import Graphs
from graphrl.ragged.kernels import Array, arange, compiled
from graphrl.ragged.segments import Segments
from graphrl.specs.actions import After
from graphrl.specs.fields import EdgeType, GraphSchema, Key, RowType


class EarlierPart(Protocol):
    """What a dependence reads of the ``SelectionPart`` that it follows."""

    path: Key
    row_type: RowType
    dependence: Dependence | None

    @property
    def label(self) -> str: ...


class Choosers(Protocol):
    """What a dependence reads of ``AgentRows``."""

    @property
    def graphs(self) -> Graphs: ...

    @property
    def chosen(self) -> Mapping[Key, Tensor]: ...


class Dependence:
    """What an ``After`` says about one later part.

    A *link* is an edge that leaves an earlier option. It leads to its target if the later part
    selects a node, and to itself if that selects an edge.

    Attributes:
        row_type: what the later part selects, or None if it is a plain value.
        edge_type: that of the links, or None if ``among`` needs none.
        excludes_chosen: whether the earlier choice itself is ruled out.
    """

    def __init__(
        self, spec: After, earlier: EarlierPart, row_type: RowType | None, graph: GraphSchema
    ) -> None:
        self.spec, self.among, self.earlier, self.row_type = spec, spec.among, earlier, row_type
        same_type = row_type == earlier.row_type
        if self.among == "others" and not same_type:
            raise ValueError(
                f"among='others' is for two choices of one type, and these are of "
                f"{earlier.row_type!r} and {row_type!r}."
            )
        self.excludes_chosen = same_type and self.among in ("others", "non_neighbors")
        self.edge_type: EdgeType | None = None
        if self.among in ("neighbors", "non_neighbors"):
            self.edge_type = self._find_edge_type(graph)

    @property
    def reads_links(self) -> bool:
        """Whether each option is a node at the end of a link, which tells something about it."""
        return self.among == "neighbors" and self.row_type != self.edge_type

    def _find_edge_type(self, graph: GraphSchema) -> EdgeType:
        source, wanted = self.earlier.row_type, self.spec.edge_type
        if not isinstance(source, str):
            raise ValueError(f"among={self.among!r} follows a SelectNode, not a SelectEdge.")
        fitting = [e for e in graph.edges if e[0] == source and self.row_type in (e, e[2])]
        if not fitting:
            raise ValueError(
                f"among={self.among!r} needs edges from {source!r} to {self.row_type!r}, and the "
                f"graph has {list(graph.edges)}."
            )
        if wanted is None and len(fitting) == 1:
            return fitting[0]
        if wanted not in fitting:
            raise ValueError(f"the edge_type of After must be one of {fitting}; got {wanted!r}.")
        return wanted

    def chosen_rows(self, agents: Choosers) -> Tensor:
        """Each agent's earlier choice as a row of the batch, or ``PASS`` if it chose none."""
        return agents.chosen[self.earlier.path]

    def narrow(self, agents: Choosers, later: LegalActions) -> LegalActions:
        """Those of the ``later`` options that go with each agent's earlier choice."""
        linked = torch.zeros_like(later.source, dtype=torch.bool)
        if self.edge_type is not None:
            linked.index_fill_(0, self.links_from_chosen(agents, later)[1], True)
        if self.among == "neighbors":
            return later.select(linked)
        chosen = later.choices.spread(self.chosen_rows(agents))
        kept = ~linked & (chosen != PASS)
        return later.select(kept & (later.source != chosen) if self.excludes_chosen else kept)

    def links_from_chosen(self, agents: Choosers, later: LegalActions) -> tuple[Tensor, Tensor]:
        """The edges from each agent's earlier choice to a ``later`` option, and those options."""
        chosen = self.chosen_rows(agents)
        everyone = arange(later.choices.count, chosen.device)
        return self._follow(agents, everyone, chosen, later, distinct=False)[1:]

    def leaves_option(self, agents: Choosers, earlier: LegalActions, later: LegalActions) -> Tensor:
        """For each ``earlier`` option, whether one of the ``later`` ones goes with it."""
        agent, rows = earlier.choices.segment_ids, earlier.source
        links = torch.zeros_like(rows)
        if self.edge_type is not None:
            start, _, options = self._follow(agents, agent, rows, later, distinct=True)
            if self.excludes_chosen:  # a self loop would rule the node out twice
                start = start[later.source[options] != rows[start]]
            links = torch.bincount(start, minlength=len(rows))
        if self.among == "neighbors":
            return links.bool()
        left = later.choices.lengths.take(agent) - links
        if self.excludes_chosen:
            left -= (self._find(agents, later, agent, rows) >= 0).long()
        return left > 0

    def _follow(
        self, agents: Choosers, agent: Tensor, rows: Tensor, later: LegalActions, distinct: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The links from each of ``rows`` to a ``later`` option of its ``agent``.

        For each link that is its place in ``rows``, its edge and the option. With ``distinct``,
        parallel edges count once. No link leaves ``PASS``.
        """
        assert self.edge_type is not None
        graphs = agents.graphs
        sources, targets = graphs.edges(self.edge_type)
        if self.row_type == self.edge_type:
            targets = graphs.segments[self.edge_type].all_rows
        nodes = graphs.segments[self.edge_type[0]].total + 1  # PASS indexes the one more
        if rows.is_cpu:  # one loop in place of the thirty operations below
            tensors = sources, targets, agent, rows, later.choices.ptr, later.source
            arrays = (np.ascontiguousarray(tensor.numpy()) for tensor in tensors)
            start, edges, options = map(torch.from_numpy, _links(nodes, distinct, *arrays))
            return start, edges, options
        pairs, edges = (sources * graphs.segments[self.row_type].total + targets).sort()
        if distinct:
            edges = edges[pairs.diff(prepend=pairs[:1] - 1) > 0]
        leaving = Segments.from_segment_ids(sources[edges], nodes)
        by_row = Segments(leaving.lengths[rows])
        start, edges = by_row.segment_ids, edges[by_row.rows(leaving.ptr[rows])]
        options = self._find(agents, later, agent[start], targets[edges])
        found = options >= 0
        return start[found], edges[found], options[found]

    def _find(self, agents: Choosers, later: LegalActions, agent: Tensor, rows: Tensor) -> Tensor:
        """The place of each row among the ``later`` options of its ``agent``, or -1."""
        if not later.choices.total:
            return torch.full_like(rows, -1)
        # Options are listed by agent and then by row, with passing last, so their keys ascend.
        total = agents.graphs.segments[self.row_type].total
        keys = later.choices.segment_ids * (total + 1) + later.source % (total + 1)
        wanted = agent * (total + 1) + rows
        place = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        return torch.where(keys[place] == wanted, place, -1)


@compiled
def _links(
    nodes: int,
    distinct: bool,
    sources: Array,
    targets: Array,
    agent: Array,
    rows: Array,
    option_ptr: Array,
    option_rows: Array,
) -> tuple[Array, Array, Array]:
    """``Dependence._follow`` on the CPU."""
    # The edges that leave each node, as linked lists.
    first, following = np.full(nodes, -1), np.empty(len(sources), np.int64)
    degree = np.zeros(nodes, np.int64)
    for edge in range(len(sources) - 1, -1, -1):
        node = sources[edge]
        if not 0 <= node < nodes - 1:
            raise IndexError("An edge leaves a node outside the graph.")
        following[edge], first[node] = first[node], edge
        degree[node] += 1
    most = 0
    for node in rows:
        most += degree[node]
    links, found = np.empty((3, most), np.int64), 0
    reached_from = np.full(len(option_rows), -1)
    for start in range(len(rows)):
        edge = first[rows[start]]
        while edge >= 0:
            # An agent's options ascend, with passing last, so bisect them.
            low, high, row = option_ptr[agent[start]], option_ptr[agent[start] + 1], -1
            while low < high:
                middle = (low + high) // 2
                if option_rows[middle] != PASS and option_rows[middle] < targets[edge]:
                    low = middle + 1
                else:
                    high, row = middle, option_rows[middle]
            if row == targets[edge] != PASS and not (distinct and reached_from[low] == start):
                links[0, found], links[1, found], links[2, found] = start, edge, low
                reached_from[low] = start
                found += 1
            edge = following[edge]
    return links[0, :found], links[1, :found], links[2, :found]
