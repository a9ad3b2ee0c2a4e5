"""One of a fixed number of options, for each component of a value."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec

from graphrl.agents.legal import LegalActions
from graphrl.agents.part import DiscretePart, Scene, Setting
from graphrl.agents.rows import AgentRows
from graphrl.ragged.segments import Segments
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

    def __init__(self, path: Key, spec: TensorSpec, setting: Setting) -> None:
        super().__init__(path, spec, setting)
        low, high = self.format.bounds or (0, 1)
        spans = np.broadcast_to(np.float64(high) - np.float64(low), self.format.shape)
        if isinstance(spec, Bounded) and spans.max() >= _MOST_INTEGERS:
            raise ValueError(
                f"{setting.who}: each integer in the bounds is an option, and there are more than "
                f"{_MOST_INTEGERS:,}. Use a Bounded spec of floats, and round the action."
            )
        self.width = int(spans.max()) + 1
        self.lowest = np.broadcast_to(low, self.format.shape).astype(np.int64)
        self.offered = np.arange(self.width) <= spans[..., None]
        self.masked, self.mask_shape = setting.has_mask, self.offered.shape
        self.is_one_choice = spec.shape.numel() == 1

    @staticmethod
    def fits(spec: object) -> bool:
        integers = isinstance(spec, Bounded) and not spec.dtype.is_floating_point
        return integers or isinstance(spec, Categorical)

    def options(self, agents: AgentRows) -> LegalActions:
        if not self.masked:
            return self.legal_rows(len(agents), agents.graphs.device)
        mask = agents.mask(self.path)
        return self._allowed_by(mask.reshape(len(agents), *self.mask_shape))

    def legal_rows(self, count: int, device: torch.device) -> LegalActions:
        """The options of ``count`` values without a mask."""
        return self._allowed_by(
            torch.ones(count, *self.mask_shape, dtype=torch.bool, device=device)
        )

    def draw_rows(self, count: int, device: torch.device) -> Tensor:
        return self.legal_rows(count, device).at_random()

    def _allowed_by(self, mask: Tensor) -> LegalActions:
        if not self.offered.all():
            mask = mask & torch.from_numpy(self.offered).to(mask.device)
        source = mask.reshape(-1).nonzero().squeeze(1)
        choices = Segments.from_segment_ids(source // self.width, mask.numel() // self.width)
        action = source % self.width
        if self.lowest.any():
            lowest = torch.from_numpy(self.lowest.reshape(-1)).to(mask.device)
            action = action + lowest[choices.segment_ids % len(lowest)]
        return LegalActions(choices, action, source)

    def table_width(self, agents: AgentRows) -> int:
        if self.lowest.item() < 0:
            raise ValueError(
                "Action values and logits are indexed by the action, which must not be negative. "
                "Use a Categorical spec, or train with gr.train."
            )
        return self.lowest.item() + self.width

    def has_option_in(self, scene: Scene) -> np.ndarray | bool:
        if not self.masked:
            return True
        mask = scene.masks[self.path]
        return (mask & self.offered).any(-1).reshape(len(mask), -1).all(1)

    def decode(self, scene: Scene, value: np.ndarray, slot: int) -> Any:
        if not self.masked:
            return super().decode(scene, value, slot)
        mask = scene.masks[self.path][slot]
        if not value.shape:  # the common case, kept fast
            option = int(value) - int(self.lowest)
            if 0 <= option < self.width and mask[option]:
                return value.item()
        decoded = super().decode(scene, value, slot)
        options = value.astype(np.int64) - self.lowest
        if not np.take_along_axis(mask, options[..., None], -1).all():
            raise ValueError(
                f"took an illegal {self.label!r}: {value} is masked. For legal random actions, "
                "use RandomPolicy(env)."
            )
        return decoded

    def decode_all(self, scene: Scene, values: np.ndarray, slots: list[int]) -> list[Any]:
        if self.masked and not self.format.shape:  # the common case, kept fast
            taken, lowest = values.take(slots).tolist(), int(self.lowest)
            masks = scene.masks[self.path].take(slots, 0).tolist()
            pairs = zip(taken, masks, strict=True)
            if all(
                0 <= value - lowest < self.width and mask[value - lowest] for value, mask in pairs
            ):
                return taken
        return super().decode_all(scene, values, slots)
