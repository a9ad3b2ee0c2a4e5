"""The choice of one node or one edge, or of none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentRows, DiscretePart, PartContext, all_true
from graphrl.agents.legal import PASS, LegalActions
from graphrl.specs.actions import SelectEdge, Selection, placeholder
from graphrl.specs.fields import Field, Key, RowType


class SelectionPart(DiscretePart):
    """``SelectNode`` or ``SelectEdge``. Its action mask is one flag: whether it may pass.

    Attributes:
        noun: ``"node"`` or ``"edge"``.
        later: the parts that depend on it.
        own_edges: the key of the ``edge_index``, if each agent chooses among the edges that leave
            its node.
    """

    kind = "selection"
    is_one_choice = True
    mask_shape = (1,)
    row_type: RowType

    def __init__(self, path: Key, spec: Selection, context: PartContext) -> None:
        super().__init__(path, spec, context)
        self.noun = "edge" if isinstance(spec, SelectEdge) else "node"
        self.row_type = self.points_at = spec.row_type_in(context.graph, context.who)
        self.optional, self.masked = spec.optional, spec.optional and context.has_mask
        self.later: list[ActionPart] = []
        self.own_edges: Key | None = None
        # After a SelectNode, among="neighbors" means the edges of that node, not the agent's.
        from_chosen = context.after is not None and context.after.among == "neighbors"
        if isinstance(self.row_type, tuple) and context.node_type is not None and not from_chosen:
            if self.row_type[0] != context.node_type:
                raise ValueError(
                    f"{context.who} sits on {context.node_type!r} nodes, which no {self.row_type} "
                    "edge leaves."
                )
            self.own_edges = context.graph.edge_index[self.row_type].key
        self.mask_field = None if spec.mask_field is None else self._find_mask(context)

    def _find_mask(self, context: PartContext) -> Field:
        flags = {
            field.key[-1]: field
            for field in context.graph.fields
            if field.owner == self.row_type
            and field.row.dtype == torch.bool
            and field.shape in ((), (1,))
        }
        if self.spec.mask_field not in flags:
            raise ValueError(
                f"{context.who}: mask={self.spec.mask_field!r} must name a field of one boolean "
                "per row, declared as Binary(1, dtype=torch.bool); "
                f"of such fields, {self.row_type!r} has {list(flags)}."
            )
        return flags[self.spec.mask_field]

    @staticmethod
    def fits(spec: object) -> bool:
        return isinstance(spec, Selection)

    def options(self, agents: AgentRows) -> LegalActions:
        options = self._listed(agents)
        if self.dependence is None:
            return options
        options = self.dependence.narrow(agents, options)
        return options.with_pass(self.may_pass(agents) | self.is_skipped(agents))

    def _listed(self, agents: AgentRows) -> LegalActions:
        """As much of :meth:`options` as holds whatever is chosen before, and so can be kept."""
        if self.path not in agents.options:
            options = self._completable(agents)
            if self.optional and self.dependence is None:
                options = options.with_pass(self.may_pass(agents))
            agents.options[self.path] = options
        return agents.options[self.path]

    def may_pass(self, agents: AgentRows) -> Tensor:
        if self.masked:
            return agents.mask(self.path).reshape(-1)
        return torch.full_like(agents.acts, self.optional)

    def _completable(self, agents: AgentRows) -> LegalActions:
        """The unmasked rows from which each later part has a legal value."""
        options = self._unmasked(agents)
        for part in self.later:
            assert part.dependence is not None
            if isinstance(part, SelectionPart):
                kept = part.dependence.leaves_option(agents, options, part._listed(agents))
                if part.optional:
                    kept = kept | options.choices.spread(part.may_pass(agents))
            else:
                kept = options.choices.spread(part.has_option(agents))
            options = options.select(kept)
        return options

    def _unmasked(self, agents: AgentRows) -> LegalActions:
        graphs, rows = agents.graphs, agents.graphs.segments[self.row_type]
        if self.mask_field is None:
            by_graph = LegalActions(
                rows, rows.local() if rows.count > 1 else rows.all_rows, rows.all_rows
            )
        else:
            by_graph = LegalActions.from_flags(graphs.values[self.mask_field.key], rows)
        if agents.node is None:  # the single agent: one for each graph
            return by_graph
        if self.own_edges is None:
            return by_graph.matching(by_graph.choices.segment_ids, rows.count, agents.graph)
        sources = graphs.values[self.own_edges][0]
        if self.mask_field is not None:
            sources = sources[by_graph.source]
        return by_graph.matching(sources, graphs.segments[self.row_type[0]].total, agents.node)

    def why_illegal(self, agents: AgentRows, flat: Tensor, agent: int) -> str:
        row = int(flat.reshape(-1)[agent])
        if row == PASS and self.optional:
            return f"passed for {self.label!r}, but its action_mask forbids that."
        return (
            f"chose {self.noun} {row} for {self.label!r}, but {self._why_not(agents, agent, row)}."
        )

    def _why_not(self, agents: AgentRows, agent: int, row: int) -> str:
        """Which of the steps of :meth:`options` left out a row."""
        graphs, graph = agents.graphs, int(agents.graph[agent])
        rows = graphs.segments[self.row_type]
        if row == PASS:
            return "only a selection with optional=True may pass"
        if not 0 <= row < rows.lengths[graph]:
            return f"the graph has {rows.lengths[graph]} {self.noun}s"
        in_batch = row + rows.ptr[graph]
        if self.mask_field is not None and not graphs.values[self.mask_field.key][in_batch]:
            return f"{self.mask_field.key[-1]!r} is false there"
        if self.own_edges is not None and agents.node is not None:
            first = graphs.segments[self.row_type[0]].ptr[graph]
            source, node = graphs.values[self.own_edges][0, in_batch], agents.node[agent]
            if source != node:
                return f"that edge leaves node {source - first}, and the agent is at {node - first}"
        completable = self._listed(agents).includes(torch.full_like(agents.graph, row))
        if self.dependence is None or not completable[agent]:
            return f"{[part.name for part in self.later]} cannot be completed from it"
        earlier = self.dependence.earlier
        noun = "node" if isinstance(earlier.row_type, str) else "edge"
        chosen = agents.chosen[earlier.path][agent] - graphs.segments[earlier.row_type].ptr[graph]
        among = self.dependence.among
        return f"it is not among the {among} of {noun} {chosen}, its {earlier.label!r}"

    def seen_by_later(self, agents: AgentRows, flat: Tensor) -> AgentRows:
        if not self.later:
            return agents
        local, rows = flat.reshape(-1).long(), agents.graphs.segments[self.row_type]
        is_row = (local >= 0) & (local < rows.lengths[agents.graph])
        if self.dependence is not None:
            is_row &= ~self.is_skipped(agents)
        chosen = torch.where(is_row, local + rows.ptr[agents.graph], PASS)
        return replace(agents, chosen={**agents.chosen, self.path: chosen})

    def table_width(self, agents: AgentRows) -> int:
        """Passing is the last column, which -1 indexes."""
        most_rows = max([1, *agents.graphs.segments[self.row_type].lengths.tolist()])
        return most_rows + 1 if self.optional else most_rows

    def placeholders(self, action: Tensor) -> Tensor | None:
        if action.dtype != self.spec.dtype:
            return None
        real = action != placeholder(action.dtype)
        return None if all_true(real) else ~real

    def to_python(self, agents: AgentRows, flat: Tensor) -> Sequence[object]:
        return [None if row == PASS else row for row in flat.flatten().tolist()]

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        chosen = flat + agents.graphs.segments[self.row_type].ptr[:-1]
        if self.optional or self.dependence is not None:
            chosen = chosen.masked_fill((flat == PASS) | self.is_skipped(agents), PASS)
            order = None if order is None else torch.cat([order, order.new_full((1,), PASS)])
        return chosen if order is None else order[chosen]
