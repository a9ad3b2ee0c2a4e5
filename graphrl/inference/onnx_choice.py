"""The greedy action on one graph, with tables of flags where training has lists of options.

Those lists need loops and searches that ONNX does not have.
"""

from __future__ import annotations

import torch
from torch import Tensor

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.core import AgentRows
from graphrl.agents.legal import PASS
from graphrl.agents.selection import SelectionPart
from graphrl.policy.choosing import PartChoice
from graphrl.policy.heads import Head
from graphrl.policy.trunk import Embedded

_LOWEST = torch.finfo(torch.float32).min


def greedy_by_tables(choice: PartChoice) -> Tensor:
    """What ``greedy`` chooses, in operations that can be exported."""
    head, embedded = choice.head, choice.embedded
    if head.earlier is not None:
        embedded = head.earlier(embedded)
    if isinstance(head.part, SelectionPart):
        return _select(head, head.part, embedded)
    out, value = head.unit_outputs(embedded), head.value
    if isinstance(value, CategoricalPart):
        logits = out.reshape(out.shape[0], *value.mask_shape)
        best = logits.masked_fill(~_categories(value, embedded.agents), -torch.inf).argmax(-1)
        return best + torch.from_numpy(value.lowest)
    action = head.greedy_value(out)
    return action.reshape(action.shape[0], *value.format.shape)


def _categories(part: CategoricalPart, agents: AgentRows) -> Tensor:
    offered = torch.from_numpy(part.offered).unsqueeze(0)
    return offered & agents.masks[part.path] if part.masked else offered


def _select(head: Head, part: SelectionPart, embedded: Embedded) -> Tensor:
    """An agent without any option gets ``PASS``."""
    agents, legal = embedded.agents, _completable(part, embedded.agents)
    passing = torch.full_like(agents.acts, _LOWEST, dtype=torch.float32)
    if head.passing is not None:
        passing = head.passing(embedded.hidden).squeeze(1).where(part.may_pass(agents), passing)
    if part.dependence is not None:
        chosen = part.dependence.chosen_rows(agents)
        fits = _goes_with(part, agents)
        after_a_pass = fits.new_zeros(1, fits.shape[1])
        legal = legal & torch.cat([after_a_pass, fits])[chosen + 1]  # PASS is -1
    agent, row = legal.nonzero(as_tuple=True)
    embedding_row = agent
    if head.earlier is not None and head.earlier.links is not None:
        sources, targets = _links(part, agents)
        leads_to_option = (sources == chosen.unsqueeze(1)) & legal[:, targets]
        chooser, edge = leads_to_option.nonzero(as_tuple=True)
        option_of_cell = legal.flatten().long().cumsum(0) - 1
        option = option_of_cell[chooser * legal.shape[1] + targets[edge]]
        embedded, embedding_row = head.earlier.with_links(embedded, agent, edge, option)
    scores = head.outputs(embedded, row, embedding_row).reshape(-1)
    table = torch.full_like(legal, -torch.inf, dtype=scores.dtype).index_put((agent, row), scores)
    best = torch.cat([table, passing.unsqueeze(1)], 1).argmax(1)
    return best.masked_fill(best == legal.shape[1], PASS)


def _completable(part: SelectionPart, agents: AgentRows) -> Tensor:
    """``[agents, rows]``: the unmasked rows from which each later part has a legal value."""
    graph = agents.graphs
    legal = agents.acts.unsqueeze(1).expand(-1, graph.segments[part.row_type].total)
    if part.mask_field is not None:
        legal = legal & graph.values[part.mask_field.key].reshape(1, -1)
    if part.own_edges is not None and agents.node is not None:
        legal = legal & (graph.values[part.own_edges][0] == agents.node.unsqueeze(1))
    for later in part.later:
        if isinstance(later, SelectionPart):
            left = _completable(later, agents).float() @ _goes_with(later, agents).float().T
            legal = legal & ((left > 0) | later.may_pass(agents).unsqueeze(1))
        elif isinstance(later, CategoricalPart):
            has_option = _categories(later, agents).any(-1).unsqueeze(-1)
            legal = legal & has_option.flatten(1).all(1, keepdim=True)
    return legal


def _goes_with(part: SelectionPart, agents: AgentRows) -> Tensor:
    """``[earlier rows, rows]``: whether the part may select a row after an earlier choice."""
    dependence, segments = part.dependence, agents.graphs.segments
    assert dependence is not None
    earlier, later = segments[dependence.earlier.row_type], segments[part.row_type]
    fits = torch.ones(earlier.total, later.total, dtype=torch.bool)
    if dependence.edge_type is not None:
        sources, targets = _links(part, agents)
        linked = torch.zeros_like(fits, dtype=torch.int64)
        linked = linked.index_put((sources, targets), torch.ones_like(sources))
        fits = linked > 0 if dependence.among == "neighbors" else linked == 0
    if dependence.excludes_chosen:
        fits = fits & (earlier.all_rows.unsqueeze(1) != later.all_rows)
    return fits


def _links(part: SelectionPart, agents: AgentRows) -> tuple[Tensor, Tensor]:
    """The earlier row that each link leaves, and the row of this part that it leads to."""
    edge_type = None if part.dependence is None else part.dependence.edge_type
    assert edge_type is not None
    sources, targets = agents.graphs.edges(edge_type)
    if part.row_type == edge_type:
        return sources, agents.graphs.segments[edge_type].all_rows
    return sources, targets
