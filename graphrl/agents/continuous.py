"""Floats within bounds, which may be infinite."""

from __future__ import annotations

import torch
from torch import Tensor
from torchrl.data import Bounded, Unbounded

from graphrl.agents.core import ActionPart, AgentRows


class ContinuousPart(ActionPart):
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
