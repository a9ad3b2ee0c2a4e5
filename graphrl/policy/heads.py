"""From embeddings to the distribution of one part of an action."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import TensorSpec

from graphrl.agents.core import ActionPart, DiscretePart
from graphrl.agents.dependence import Dependence
from graphrl.agents.kinds import CategoricalPart, ContinuousPart, PerRowPart
from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.selection import SelectionPart
from graphrl.policy.distributions import (
    Choices,
    PartDistribution,
    SquashedNormal,
    UsersDistribution,
    greedy_value,
)
from graphrl.policy.fields import (
    Columns,
    as_tensor,
    join,
    linear,
    output_layer,
    pointed_at,
    project,
)
from graphrl.policy.modes import evaluating
from graphrl.policy.pairs import OptionRelations, anchors_of
from graphrl.policy.probing import build, require_rows_apart, trial_rows
from graphrl.policy.trunk import Embedded, Trunk
from graphrl.ragged.kernels import count_each
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import RowType

HeadFactory = Callable[[TensorSpec, int], nn.Module]
Kind = Literal["actor", "q"]


class Head(nn.Module, abc.ABC):
    """The network of one part. It runs on each agent, or on each row that the part is about.

    Attributes:
        value: the part that describes the value of one unit.
        logits: the outputs that a discrete part needs: one for a row that can be selected, or one
            for each option of a categorical value.
        earlier: for a part in an ``After``, reads the choices before it.
        passing: for an optional selection, the score of taking none.
    """

    def __init__(self, trunk: Trunk, part: ActionPart) -> None:
        super().__init__()
        self.part = part
        self.earlier = None if part.dependence is None else EarlierChoices(trunk, part.dependence)
        self.passing: nn.Module | None = None
        if isinstance(part, SelectionPart) and part.optional:
            hidden = linear(trunk.width, trunk.width)
            self.passing = nn.Sequential(hidden, nn.ReLU(), output_layer(trunk.width, 1))
        self.relations: OptionRelations | None = None
        if isinstance(part, SelectionPart) and trunk.has_pairs:
            if anchors := anchors_of(trunk.group, part, trunk.pointers):
                graph, home = trunk.env_schema.graph, trunk.group.node_type
                self.relations = OptionRelations(graph, part.row_type, anchors, home, trunk.width)
        self.value = part.each if isinstance(part, PerRowPart) else part
        self.logits = self.value.offered.size if isinstance(self.value, CategoricalPart) else 1

    @abc.abstractmethod
    def outputs(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Any:
        """The outputs for each agent, or for each of some ``rows`` as its ``agent`` sees it.

        They are a tensor, but for the distribution that a user's head gives for a continuous part.
        """

    @abc.abstractmethod
    def continuous(self, embedded: Embedded) -> PartDistribution:
        """The distribution of a continuous part."""

    def forward(self, embedded: Embedded) -> PartDistribution:
        agents = embedded.agents
        if self.earlier is not None:
            embedded = self.earlier(embedded)
        if not isinstance(self.value, DiscretePart):
            return self.continuous(embedded)
        legal, scores = self.scores(embedded)
        if isinstance(self.part, DiscretePart):
            self.part.require_options(agents, legal)
        return Choices(legal, scores)

    def scores(self, embedded: Embedded) -> tuple[LegalActions, Tensor]:
        """The legal options of a discrete part, and a score for each."""
        agents = embedded.agents
        if isinstance(self.part, DiscretePart):
            legal = self.part.options(agents)
        else:
            assert isinstance(self.value, CategoricalPart)
            legal = self.value.legal_rows(self.part.units(agents), agents.graphs.device)
        if self.part.points_at is not None:
            scores = self._score_selection(embedded, legal)
        else:
            scores = self.unit_outputs(embedded).reshape(-1).index_select(0, legal.source)
        return legal, _at_least_float32(scores)

    def _score_selection(self, embedded: Embedded, legal: LegalActions) -> Tensor:
        if self.passing is None and self.earlier is None:
            return self._score_rows(embedded, legal)
        passes = legal.action == PASS
        scores = embedded.hidden.new_zeros(len(passes))  # after a pass, there is no other option
        if self.passing is not None:
            scores = legal.choices.spread(self.passing(embedded.hidden).squeeze(1))
        of_rows = self._score_rows(embedded, legal.select(~passes))
        return scores.index_copy(0, (~passes).nonzero().squeeze(1), of_rows.to(scores.dtype))

    def _score_rows(self, embedded: Embedded, legal: LegalActions) -> Tensor:
        links = None
        if self.earlier is not None and self.earlier.links is not None:
            links = self.earlier.dependence.links_from_chosen(embedded.agents, legal)
        return self.score_options(embedded, legal.choices.segment_ids, legal.source, links)

    def score_options(
        self, embedded: Embedded, agent: Tensor, rows: Tensor, links: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """A score for each of a selection's ``rows``, as its ``agent`` sees it.

        ``links`` has the edges from the earlier choice, and the option that each leads to.
        """
        terms = []
        if self.earlier is not None and links is not None:
            terms.append(self.earlier.along_links(embedded, *links, agent.shape[0]))
        if self.relations is not None:
            terms.append(self.relations(embedded.agents, agent, rows))
        if terms:  # each option then has an embedding of the agent to itself
            embedded = replace(embedded, hidden=sum(terms, embedded.hidden.index_select(0, agent)))
            agent = torch.arange(agent.shape[0], device=agent.device)
        return self.outputs(embedded, rows, agent).reshape(-1)

    def unit_outputs(self, embedded: Embedded) -> Any:
        if self.part.row_type is None:
            return self.outputs(embedded, None, None)
        rows = embedded.agents.graphs.segments[self.part.row_type]
        return self.outputs(embedded, rows.all_rows, rows.segment_ids)


class DefaultHead(Head):
    """Two layers. A continuous value is a squashed normal."""

    def __init__(
        self, trunk: Trunk, part: ActionPart, kind: Kind, normal: type[SquashedNormal]
    ) -> None:
        super().__init__(trunk, part)
        width, row_type = trunk.width, part.row_type
        self.hidden = linear(width, width) if row_type is None else RowLayer(trunk, row_type)
        discrete = isinstance(self.value, DiscretePart)
        if not (discrete or isinstance(self.value, ContinuousPart)):
            raise NotImplementedError(f"There is no head for an action of the kind {part.kind!r}.")
        outputs = self.logits if discrete else 2 * self.value.spec.shape.numel()
        self.out, self.normal = output_layer(width, outputs), normal
        if discrete and kind == "actor":
            # Agents that begin alike have no gradient at a uniform policy, so it starts off one.
            self.out = linear(width, outputs, gain=0.5)

    def outputs(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Tensor:
        inputs = (embedded.hidden,) if rows is None else (embedded, rows, agent)
        return self.out(self.hidden(*inputs).relu())

    def continuous(self, embedded: Embedded) -> PartDistribution:
        loc, raw = _at_least_float32(self.unit_outputs(embedded)).chunk(2, -1)
        return self.normal(self.part, loc, nn.functional.softplus(raw) + 1e-3)


class UsersHead(Head):
    """A user's module in place of our layers. Which options are legal remains our job."""

    def __init__(self, trunk: Trunk, part: ActionPart, factory: HeadFactory) -> None:
        super().__init__(trunk, part)
        self.inputs = None if part.row_type is None else RowInputs(trunk, part.row_type)
        width = trunk.width
        if self.inputs is not None:
            width += self.inputs.width + self.inputs.pointed_width
        spec = self.value.spec.clone()
        self.module = build(factory, f"heads[{part.name!r}]", spec=spec, width=width)
        with evaluating(self.module):
            self._require_fit(self.module(torch.zeros(2, width)))
            outputs = [self.module(trial_rows(4, width)[:count]) for count in (2, 4)]
        with suppress(NotImplementedError):  # a distribution may have no mean
            values = [out if isinstance(out, Tensor) else greedy_value(out) for out in outputs]
            require_rows_apart(f"the head of {part.name!r}", *values)

    def _require_fit(self, out: object) -> None:
        """Check the outputs for two rows."""
        found: object = type(out).__name__
        if isinstance(self.value, DiscretePart):
            wanted = f"[rows, {self.logits}] logits"
            fits = isinstance(out, Tensor) and out.numel() == 2 * self.logits and len(out) == 2
            found = list(out.shape) if isinstance(out, Tensor) else found
        else:
            shape = [2, *self.part.format.shape]
            if isinstance(out, Distribution):
                found = [*out.batch_shape, *out.event_shape]
            wanted, fits = f"a torch distribution of shape {shape}", found == shape
        if not fits:
            raise ValueError(
                f"The head of {self.part.name!r} must return {wanted}. For 2 rows it gave {found}."
            )

    def outputs(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Any:
        if self.inputs is None or rows is None or agent is None:
            return self.module(embedded.hidden)
        hidden = embedded.hidden.index_select(0, agent)
        columns = [as_tensor(part, hidden) for part in self.inputs.read(embedded, rows)]
        columns += self.inputs.pointed_at(embedded, rows)
        return self.module(torch.cat([hidden, *columns], 1))

    def continuous(self, embedded: Embedded) -> PartDistribution:
        return UsersDistribution(self.part, self.unit_outputs(embedded))


def make_heads(
    trunk: Trunk, kind: Kind, factories: Mapping[str, HeadFactory], normal: type[SquashedNormal]
) -> list[Head]:
    """A head for each part of the trunk's group. A name may start with ``"group/"``."""
    parts = [(group, part.name) for group in trunk.env_schema.groups for part in group.parts]
    known = {key for group, name in parts for key in (name, group.prefixed(name))}
    if unknown := factories.keys() - known:
        raise ValueError(f"heads names {min(unknown)!r}, which is not one of {sorted(known)}.")
    heads: list[Head] = []
    for part in trunk.group.parts:
        factory = factories.get(trunk.group.prefixed(part.name), factories.get(part.name))
        if factory is None:
            heads.append(DefaultHead(trunk, part, kind, normal))
        else:
            heads.append(UsersHead(trunk, part, factory))
    return heads


def _at_least_float32(out: Tensor) -> Tensor:
    """Sampling in bfloat16 is biased."""
    return out.to(torch.promote_types(out.dtype, torch.float32))


class RowInputs:
    """A node is its embedding. An edge is those of its ends, its fields, and its own if any."""

    def __init__(self, trunk: Trunk, row_type: RowType) -> None:
        self.row_type, graph = row_type, trunk.env_schema.graph
        fields = [] if isinstance(row_type, str) else graph.edges[row_type]
        self._readers = {field.key: trunk.reader_of(field.key) for field in fields}
        self.width = trunk.widths.get(row_type, 0)
        self.width += sum(reader.widths[key] for key, reader in self._readers.items())
        if isinstance(row_type, tuple):
            self.width += trunk.widths[row_type[0]] + trunk.widths[row_type[2]]
        self._pointers = pointers = [field for field in fields if field.target]
        self.pointed_width = sum(trunk.widths[f.target] * f.row.shape.numel() for f in pointers)

    def read(self, embedded: Embedded, rows: Tensor) -> list[Columns]:
        graphs, dtype = embedded.agents.graphs, embedded.hidden.dtype
        columns: list[Columns] = []
        if isinstance(self.row_type, tuple):
            ends = graphs.edges(self.row_type)[:, rows]
            for node_type, nodes in zip(self.row_type[::2], ends, strict=True):
                columns.append(embedded.encoded[node_type].index_select(0, nodes))
        if (embeddings := embedded.encoded.get(self.row_type)) is not None:
            takes_all = rows is graphs.segments[self.row_type].all_rows
            columns.append(embeddings if takes_all else embeddings.index_select(0, rows))
        for key, reader in self._readers.items():
            columns.append(reader.columns(key, graphs.values[key][rows], dtype))
        return columns

    def pointed_at(self, embedded: Embedded, rows: Tensor) -> list[Tensor]:
        """The nodes in the ``NodeIndex`` fields of these edges."""
        values, encoded = embedded.agents.graphs.values, embedded.encoded
        return [pointed_at(encoded[f.target], values[f.key][rows]) for f in self._pointers]


class RowLayer(nn.Module):
    """A linear layer on a row and the agent that sees it, which runs once for each agent."""

    def __init__(self, trunk: Trunk, row_type: RowType) -> None:
        super().__init__()
        self.inputs = RowInputs(trunk, row_type)
        self.rows = linear(self.inputs.width, trunk.width)
        self.agents = linear(trunk.width, trunk.width, bias=False)
        pointed = self.inputs.pointed_width
        self.references = linear(pointed, trunk.width, bias=False) if pointed else None

    def forward(self, embedded: Embedded, rows: Tensor, agent: Tensor) -> Tensor:
        hidden = project(self.rows, join(self.inputs.read(embedded, rows)))
        if self.references is not None:
            hidden = hidden + self.references(torch.cat(self.inputs.pointed_at(embedded, rows), 1))
        return hidden + self.agents(embedded.hidden).index_select(0, agent)


class EarlierChoices(nn.Module):
    """Adds to an agent's embedding what it chose, and the edges that lead on from there.

    A part sees the whole chain that it depends on: its earlier part, that of this one, and so on.
    """

    def __init__(self, trunk: Trunk, dependence: Dependence) -> None:
        super().__init__()
        self.dependence, self._chain = dependence, [dependence]
        while (before := self._chain[-1].earlier.dependence) is not None:
            self._chain.append(before)
        self._inputs = [RowInputs(trunk, link.earlier.row_type) for link in self._chain]
        self.chosen = nn.ModuleList(linear(rows.width, trunk.width) for rows in self._inputs)
        self.links: nn.Linear | None = None
        if dependence.reads_links:
            assert dependence.edge_type is not None
            self._link_inputs = RowInputs(trunk, dependence.edge_type)
            self.links = linear(self._link_inputs.width, trunk.width)

    def forward(self, embedded: Embedded) -> Embedded:
        hidden = embedded.hidden
        for dependence, inputs, layer in zip(self._chain, self._inputs, self.chosen, strict=True):
            rows = dependence.chosen_rows(embedded.agents)
            choosers = (rows != PASS).nonzero().squeeze(1)
            seen = project(layer, join(inputs.read(embedded, rows[choosers])))
            hidden = hidden + add_rows(seen, choosers, hidden.shape[0])
        return replace(embedded, hidden=hidden)

    def along_links(
        self, embedded: Embedded, edges: Tensor, targets: Tensor, options: int
    ) -> Tensor:
        """For each option, the mean of the ``edges`` that lead to it. ``targets`` says which."""
        assert self.links is not None
        links = project(self.links, join(self._link_inputs.read(embedded, edges)))
        count = count_each(targets, options).clamp(min=1).unsqueeze(1)
        return add_rows(links, targets, options) / count
