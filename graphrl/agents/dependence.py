"""How the options of a later part follow from an earlier selection.

Each question is answered for a batch of tensors, and for one instance in NumPy. None lists the
pairs of an earlier and a later option, unless they are edges of the graph.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.rows import AgentRows
from graphrl.ragged.segments import Segments
from graphrl.specs.actions import After
from graphrl.specs.fields import EdgeType, GraphSchema, RowType

if TYPE_CHECKING:
    from graphrl.agents.part import Scene
    from graphrl.agents.selection import SelectionPart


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
        self, spec: After, earlier: SelectionPart, row_type: RowType | None, graph: GraphSchema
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
            self._edge_index = graph.edge_index[self.edge_type].key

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

    # Batches

    def chosen_rows(self, agents: AgentRows) -> Tensor:
        """Each agent's earlier choice as a row of the batch, or ``PASS`` if it chose none."""
        local = agents.chosen[self.earlier.path]
        rows = agents.graphs.segments[self.earlier.row_type]
        inside = (local >= 0) & (local < rows.lengths[agents.graph])
        return torch.where(inside, local + rows.ptr[agents.graph], PASS)

    def narrow(self, agents: AgentRows, later: LegalActions) -> LegalActions:
        """Those of the ``later`` options that go with each agent's earlier choice."""
        chosen = self.chosen_rows(agents)
        kept = later.choices.spread(chosen != PASS)
        if self.excludes_chosen:
            kept = kept & (later.source != later.choices.spread(chosen))
        if self.edge_type is not None:
            linked = torch.zeros_like(kept)
            linked[self.links_from_chosen(agents, later)[1]] = True
            kept = kept & (linked if self.among == "neighbors" else ~linked)
        return later.select(kept)

    def links_from_chosen(self, agents: AgentRows, later: LegalActions) -> tuple[Tensor, Tensor]:
        """The edges from each agent's earlier choice to a ``later`` option, and those options."""
        chosen = self.chosen_rows(agents)
        choosers = (chosen != PASS).nonzero().squeeze(1)
        _, edges, options = self._follow(agents, choosers, chosen[choosers], later, distinct=False)
        return edges, options

    def leaves_option(
        self, agents: AgentRows, earlier: LegalActions, later: LegalActions
    ) -> Tensor:
        """For each ``earlier`` option, whether one of the ``later`` ones goes with it."""
        agent, rows = earlier.choices.segment_ids, earlier.source
        left = later.choices.lengths[agent]
        if self.excludes_chosen:
            left = left - (self._find(agents, later, agent, rows) >= 0).long()
        if self.edge_type is not None:
            start, _, options = self._follow(agents, agent, rows, later, distinct=True)
            if self.excludes_chosen:  # a self loop would rule the node out twice
                start = start[later.source[options] != rows[start]]
            linked = torch.bincount(start, minlength=len(rows))
            left = linked if self.among == "neighbors" else left - linked
        return left > 0

    def _follow(
        self, agents: AgentRows, agent: Tensor, rows: Tensor, later: LegalActions, distinct: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The links from each of ``rows`` to a ``later`` option of its ``agent``.

        For each link that is its place in ``rows``, its edge and the option. With ``distinct``,
        parallel edges count once.
        """
        assert self.edge_type is not None
        graphs = agents.graphs
        sources, targets = graphs.edges(self.edge_type)
        if self.row_type == self.edge_type:
            targets = torch.arange(len(sources), device=graphs.device)
        pairs, edges = (sources * graphs.segments[self.row_type].total + targets).sort()
        if distinct:
            edges = edges[pairs.diff(prepend=pairs[:1] - 1) > 0]
        nodes = graphs.segments[self.edge_type[0]].total
        leaving = Segments.from_segment_ids(sources[edges], nodes)
        links = Segments(leaving.lengths[rows])
        start, edges = links.segment_ids, edges[links.rows(leaving.ptr[rows])]
        options = self._find(agents, later, agent[start], targets[edges])
        found = options >= 0
        return start[found], edges[found], options[found]

    def _find(self, agents: AgentRows, later: LegalActions, agent: Tensor, rows: Tensor) -> Tensor:
        """The place of each row among the ``later`` options of its ``agent``, or -1."""
        if not later.choices.total:
            return torch.full_like(rows, -1)
        # Options are listed by agent and then by row, with passing last, so their keys ascend.
        total = agents.graphs.segments[self.row_type].total
        keys = later.choices.segment_ids * (total + 1) + later.source % (total + 1)
        wanted = agent * (total + 1) + rows
        place = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        return torch.where(keys[place] == wanted, place, -1)

    # One instance

    def goes_with(self, scene: Scene, chosen: int, row: int) -> bool:
        """Whether the later part may select ``row`` after ``chosen``."""
        if self.excludes_chosen and row == chosen:
            return False
        if self.edge_type is None:
            return True
        sources, targets = self._links_in(scene)
        return bool(((sources == chosen) & (targets == row)).any()) == (self.among == "neighbors")

    def leaves_option_in(self, scene: Scene, later: np.ndarray) -> np.ndarray:
        """For each earlier row, whether one of the ``later`` rows that are true goes with it."""
        left = np.full(scene.counts[self.earlier.row_type], later.sum())
        if self.excludes_chosen:
            left -= later
        if self.edge_type is not None:
            sources, targets = self._links_in(scene)
            counted = later[targets]
            if self.excludes_chosen:
                counted &= sources != targets
            pairs = np.unique(sources[counted] * len(later) + targets[counted])
            linked = np.bincount(pairs // max(len(later), 1), minlength=len(left))
            left = linked if self.among == "neighbors" else left - linked
        return left > 0

    def _links_in(self, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
        sources, targets = scene.graph[self._edge_index]
        return sources, np.arange(len(sources)) if self.row_type == self.edge_type else targets
