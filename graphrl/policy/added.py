"""Weights that a ``state_dict`` from the first release lacks.

With zeros in them, a network computes what it did then.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

ADDED = frozenset(["references", "edge_inputs", "smooth_bounds"])


def fill_added_weights(
    module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """A hook for ``register_load_state_dict_pre_hook``."""
    given = {key.removeprefix(prefix).split(".")[0] for key in state_dict if key.startswith(prefix)}
    for name, weight in module.state_dict().items():
        if given and name.split(".")[0] in ADDED - given:
            state_dict[prefix + name] = torch.zeros_like(weight)
