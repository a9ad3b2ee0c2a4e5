"""One of a fixed number of options, for each component of a value."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec

from graphrl.agents.core import AgentRows, DiscretePart, PartContext
from graphrl.agents.legal import LegalActions
from graphrl.specs.fields import Key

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

    def why_illegal(self, agents: AgentRows, flat: Tensor, agent: int) -> str:
        value = np.asarray(self.to_python(agents, flat)[agent])
        masked = (
            f"took an illegal {self.label!r}: {value} is masked. For legal random actions, use "
            "RandomPolicy(env)."
        )
        return self._fault_of(value) or masked

    def table_width(self, agents: AgentRows) -> int:
        if self.lowest.item() < 0:
            raise ValueError(
                "Action values and logits are indexed by the action, which must not be negative. "
                "Use a Categorical spec, or train with gr.train."
            )
        return self.lowest.item() + self.width
