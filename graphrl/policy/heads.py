"""From embeddings to the distribution of one part of an action."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.continuous import ContinuousPart
from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.part import ActionPart, DiscretePart
from graphrl.agents.per_row import PerRowPart
from graphrl.agents.selection import SelectionPart
from graphrl.policy.added import fill_added_weights
from graphrl.policy.distributions import Choices, PartDistribution, UsersDistribution
from graphrl.policy.earlier_choices import EarlierChoices
from graphrl.policy.features import join, output_layer
from graphrl.policy.normals import Clamped, Squashed, open_side
from graphrl.policy.probing import build, evaluating, warn_if_batch_dependent
from graphrl.policy.row_inputs import RowInputs, RowLayer
from graphrl.policy.trunk import Embedded, Trunk

HeadFactory = Callable[[TensorSpec, int], nn.Module]


class Head(nn.Module, abc.ABC):
    """The network of one part. It runs on each agent, or on each row that the part is about.

    Attributes:
        value: the part that describes the value of one unit.
        logits: how many a discrete part needs from each run: one for a row that can be selected,
            or one for each option of a categorical value.
        earlier: for a part in an ``After``, reads the choices before it.
        passing: for an optional selection, the score of taking none.
    """

    def __init__(self, trunk: Trunk, part: ActionPart) -> None:
        super().__init__()
        self.part = part
        self.earlier = None if part.dependence is None else EarlierChoices(trunk, part.dependence)
        self.passing: nn.Module | None = None
        if isinstance(part, SelectionPart) and part.optional:
            hidden = nn.Linear(trunk.width, trunk.width)
            self.passing = nn.Sequential(hidden, nn.ReLU(), output_layer(trunk.width, 1))
        self.value = part.each if isinstance(part, PerRowPart) else part
        self.logits = self.value.offered.size if isinstance(self.value, CategoricalPart) else 1

    @abc.abstractmethod
    def _run(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Any:
        """The outputs for each agent, or for each of some ``rows`` as its ``agent`` sees it."""

    @abc.abstractmethod
    def _continuous(self, out: Any, units: int) -> PartDistribution:
        """The distribution that the outputs of a continuous part stand for."""

    def forward(self, embedded: Embedded) -> PartDistribution:
        agents = embedded.agent_rows
        if self.earlier is not None:
            embedded = self.earlier(embedded)
        if not isinstance(self.value, DiscretePart):
            return self._continuous(self._for_each_unit(embedded), self.part.units(agents))
        legal, scores = self.scores(embedded)
        if isinstance(self.part, DiscretePart):
            self.part.require_options(agents, legal)
        return Choices(legal, scores)

    def scores(self, embedded: Embedded) -> tuple[LegalActions, Tensor]:
        """The legal options of a discrete part, and a score for each."""
        agents = embedded.agent_rows
        if isinstance(self.part, DiscretePart):
            legal = self.part.options(agents)
        else:
            assert isinstance(self.value, CategoricalPart)
            legal = self.value.legal_rows(self.part.units(agents), agents.graphs.device)
        if self.part.points_at is not None:
            scores = self._score_selection(embedded, legal)
        else:
            scores = self._for_each_unit(embedded).reshape(-1).index_select(0, legal.source)
        return legal, _at_least_float32(scores)

    def _score_selection(self, embedded: Embedded, legal: LegalActions) -> Tensor:
        if self.passing is None and self.earlier is None:
            return self._score_rows(embedded, legal)
        passes = legal.action == PASS
        scores = embedded.agents.new_zeros(len(passes))  # after a pass, there is no other option
        if self.passing is not None:
            scores = legal.choices.spread(self.passing(embedded.agents).squeeze(1))
        of_rows = self._score_rows(embedded, legal.select(~passes))
        return scores.index_copy(0, (~passes).nonzero().squeeze(1), of_rows.to(scores.dtype))

    def _score_rows(self, embedded: Embedded, legal: LegalActions) -> Tensor:
        agent = legal.choices.segment_ids
        if self.earlier is not None:
            embedded, agent = self.earlier.by_option(embedded, legal)
        return self._run(embedded, legal.source, agent).reshape(-1)

    def _for_each_unit(self, embedded: Embedded) -> Any:
        if self.part.row_type is None:
            return self._run(embedded, None, None)
        rows = embedded.agent_rows.graphs.segments[self.part.row_type]
        return self._run(embedded, rows.all_rows, rows.segment_ids)


class DefaultHead(Head):
    """Two layers. A continuous value is a squashed normal."""

    smooth_bounds: Tensor | None

    def __init__(self, trunk: Trunk, part: ActionPart) -> None:
        super().__init__(trunk, part)
        width, row_type = trunk.width, part.row_type
        self.hidden = nn.Linear(width, width) if row_type is None else RowLayer(trunk, row_type)
        discrete = isinstance(self.value, DiscretePart)
        if not (discrete or isinstance(self.value, ContinuousPart)):
            raise NotImplementedError(f"There is no head for an action of the kind {part.kind!r}.")
        self.out = output_layer(
            width, self.logits if discrete else 2 * self.value.spec.shape.numel()
        )
        # Zero in a policy from the first release, which clamps an action at a single bound.
        half_open = not discrete and bool(open_side(part).any())
        self.register_buffer("smooth_bounds", torch.ones(()) if half_open else None)
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def _run(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Tensor:
        hidden = (
            self.hidden(embedded.agents) if rows is None else self.hidden(embedded, rows, agent)
        )
        return self.out(hidden.relu())

    def _continuous(self, out: Tensor, units: int) -> PartDistribution:
        loc, raw = _at_least_float32(out).chunk(2, -1)
        clamps = self.smooth_bounds is not None and not self.smooth_bounds
        return (Clamped if clamps else Squashed)(self.part, loc, nn.functional.softplus(raw) + 1e-3)


class UsersHead(Head):
    """A user's module in place of our layers. Which options are legal remains our job."""

    def __init__(self, trunk: Trunk, part: ActionPart, factory: HeadFactory) -> None:
        super().__init__(trunk, part)
        self.inputs = None if part.row_type is None else RowInputs(trunk, part.row_type)
        width = trunk.width
        if self.inputs is not None:
            width += self.inputs.width + self.inputs.pointed_width
        self.module = build(
            factory, f"heads[{part.name!r}]", spec=self.value.spec.clone(), width=width
        )
        warn_if_batch_dependent(self.module)
        with evaluating(self.module):
            out = self.module(torch.zeros(2, width))
        if not isinstance(self.value, DiscretePart):
            self._continuous(out, 2)
        elif not isinstance(out, Tensor) or out.numel() != 2 * self.logits or len(out) != 2:
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"The head of {part.name!r} must return [rows, {self.logits}] logits. For 2 rows "
                f"it gave {found}."
            )

    def _run(self, embedded: Embedded, rows: Tensor | None, agent: Tensor | None) -> Any:
        if self.inputs is None or rows is None or agent is None:
            return self.module(embedded.agents)
        columns = self.inputs.read(embedded, rows, lookups=False)
        columns += self.inputs.pointed_at(embedded, rows)
        return self.module(join([embedded.agents.index_select(0, agent), *columns]))

    def _continuous(self, out: Any, units: int) -> PartDistribution:
        return UsersDistribution(self.part, out, units)


def make_heads(trunk: Trunk, factories: Mapping[str, HeadFactory] | None) -> list[Head]:
    """A head for each part of the trunk's group. A name may start with ``"group/"``."""
    factories = factories or {}
    groups = trunk.env_schema.groups
    known = {name for g in groups for p in g.parts for name in (p.name, g.prefixed(p.name))}
    if unknown := factories.keys() - known:
        raise ValueError(f"heads names {min(unknown)!r}, which is not one of {sorted(known)}.")
    heads: list[Head] = []
    for part in trunk.group.parts:
        factory = factories.get(trunk.group.prefixed(part.name), factories.get(part.name))
        heads.append(
            DefaultHead(trunk, part) if factory is None else UsersHead(trunk, part, factory)
        )
    return heads


def _at_least_float32(out: Tensor) -> Tensor:
    """Sampling in bfloat16 is biased."""
    return out.to(torch.promote_types(out.dtype, torch.float32))
