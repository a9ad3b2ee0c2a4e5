"""Categorical, continuous and per-row actions, and ``KINDS``. Selections have their own file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded

from graphrl.agents.core import ActionPart, AgentRows, DiscretePart, PartContext, first_true
from graphrl.agents.dependence import Dependence
from graphrl.agents.legal import LegalActions
from graphrl.agents.selection import SelectionPart
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.actions import After, PerRow, placeholder
from graphrl.specs.fields import Key, RowType, as_array, reshaped
from graphrl.specs.validation import GraphError

_MOST_INTEGERS = 100_000


class CategoricalPart(DiscretePart):
    """``Categorical``, ``MultiCategorical``, ``Binary``, or a ``Bounded`` spec of integers.

    Attributes:
        width: the largest number of options of a component.
        lowest: the value of each component's first option.
        offered: ``[*shape, width]``: which options each component has, as some may have fewer.
    """

    kind = "categorical"

    def __init__(self, path: Key, spec: TensorSpec, context: PartContext) -> None:
        super().__init__(path, spec, context)
        low, high = self.format.bounds or (0, 1)
        spans = np.broadcast_to(np.float64(high) - np.float64(low), self.format.shape)
        if isinstance(spec, Bounded) and spans.max() >= _MOST_INTEGERS:
            raise ValueError(
                f"{context.who}: each integer in the bounds is an option, and there are more than "
                f"{_MOST_INTEGERS:,}. Use a Bounded spec of floats, and round the action."
            )
        self.width = int(spans.max()) + 1
        self.lowest = np.broadcast_to(low, self.format.shape).astype(np.int64)
        self.offered = np.arange(self.width) <= spans[..., None]
        self.masked, self.mask_shape = context.has_mask, self.offered.shape
        self.is_one_choice = spec.shape.numel() == 1
        self._is_uneven, self._is_shifted = not self.offered.all(), bool(self.lowest.any())

    @staticmethod
    def fits(spec: object) -> bool:
        integers = isinstance(spec, Bounded) and not spec.dtype.is_floating_point
        return integers or isinstance(spec, Categorical)

    def options(self, agents: AgentRows) -> LegalActions:
        if self.path not in agents.options:
            if self.masked:
                options = self._allowed_by(agents.mask(self.path), len(agents))
            else:
                options = self.legal_rows(len(agents), agents.graphs.device)
            agents.options[self.path] = options
        return agents.options[self.path]

    def legal_rows(self, count: int, device: torch.device) -> LegalActions:
        """The options of ``count`` values without a mask."""
        mask = torch.ones(count, *self.mask_shape, dtype=torch.bool, device=device)
        return self._allowed_by(mask, count)

    def draw_rows(self, count: int, device: torch.device) -> Tensor:
        return self.legal_rows(count, device).at_random()

    def _allowed_by(self, mask: Tensor, count: int) -> LegalActions:
        if self._is_uneven:
            offered = torch.from_numpy(self.offered).to(mask.device)
            mask = mask.reshape(count, *self.mask_shape) & offered
        legal = LegalActions.from_table(mask, count * self.lowest.size, self.width)
        if not self._is_shifted:
            return legal
        lowest = torch.from_numpy(self.lowest.reshape(-1)).to(mask.device)
        return replace(legal, action=legal.action + lowest[legal.choices.segment_ids % len(lowest)])

    def table_width(self, agents: AgentRows) -> int:
        if self.lowest.item() < 0:
            raise ValueError(
                "Action values and logits are indexed by the action, which must not be negative. "
                "Use a Categorical spec, or train with gr.train."
            )
        return self.lowest.item() + self.width


class ContinuousPart(ActionPart):
    """Floats within bounds, which may be infinite."""

    kind = "continuous"

    @staticmethod
    def fits(spec: object) -> bool:
        return isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point

    def draw(self, agents: AgentRows) -> Tensor:
        return self.draw_rows(len(agents), agents.graphs.device)

    def draw_rows(self, count: int, device: torch.device) -> Tensor:
        flat = self.spec.rand([count]).to(device)
        if isinstance(self.spec, Bounded) and not flat.isfinite().all():  # an open bound
            normal = torch.randn_like(flat).clamp(self.spec.low.to(flat), self.spec.high.to(flat))
            flat = flat.where(flat.isfinite(), normal)
        return flat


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

    def placeholders(self, action: Tensor) -> Tensor | None:
        if not isinstance(action, Ragged) or action.dtype in (torch.bool, torch.uint8):
            return None
        if not (store_and_index(action)[0].values == placeholder(action.dtype)).any():
            return None
        return action == self.spec.rand().to(action.device)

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


# To add a kind, subclass ActionPart or DiscretePart and list it here. Unless it is discrete, it
# also needs a head and a distribution in policy/. docs/architecture.md lists all the steps.
KINDS: list[type[ActionPart]] = [SelectionPart, PerRowPart, CategoricalPart, ContinuousPart]


def make_part(path: Key, spec: TensorSpec, context: PartContext) -> ActionPart:
    if isinstance(spec, After):
        return _make_later_part(path, spec, context)
    for kind in KINDS:
        if kind.fits(spec):
            return kind(path, spec.to("cpu"), context)
    if isinstance(spec, OneHot):
        raise ValueError(
            f"{context.who}: declare a Categorical in place of {type(spec).__name__}. Many TorchRL "
            "wrappers have an option for that, such as categorical_actions=True."
        )
    if isinstance(spec, type):
        raise ValueError(
            f"{context.who}: pass an instance, as in {spec.__name__}(...), not the class."
        )
    raise ValueError(
        f"{context.who}: an action is TorchRL's Categorical, MultiCategorical or Binary spec, a "
        "Bounded one, an Unbounded one of floats, SelectNode, SelectEdge, PerNode, PerEdge, "
        "After, or a dict, list or tuple of these; got "
        f"{type(getattr(spec, 'row', spec)).__name__}."
    )


def _make_later_part(path: Key, after: After, context: PartContext) -> ActionPart:
    part = make_part(path, after.spec, replace(context, after=after))
    who = f"{context.who}, in {part.label!r}"
    selections = {p.name: p for p in context.earlier if isinstance(p, SelectionPart)}
    # A name is that of a part beside this one, or else a dotted path from the top.
    earlier = selections.get(".".join((*path[:-1], after.earlier)), selections.get(after.earlier))
    if earlier is None:
        raise ValueError(
            f"{who}: After must name a SelectNode or SelectEdge that comes before it in the "
            f"action. Those are {list(selections)}; got {after.earlier!r}."
        )
    try:
        part.dependence = Dependence(after.to("cpu"), earlier, part.points_at, context.graph)
    except ValueError as error:
        raise ValueError(f"{who}: {error}") from None
    earlier.later.append(part)
    return part
