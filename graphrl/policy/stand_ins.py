"""What stands in for a table of logits, which two of TorchRL's losses expect an actor to store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from graphrl.policy.choosing import StoredAction
from graphrl.ragged.marked import Marked


class RecordedDraw(Distribution):
    """For ``KLPENPPOLoss``: the policy that collected, as far as a step has recorded it."""

    arg_constraints: dict[str, Constraint] = {}  # noqa: RUF012

    def __init__(self, action: StoredAction, log_prob: Tensor) -> None:
        super().__init__(log_prob.shape, validate_args=False)
        self._action, self._log_prob = action, log_prob

    def kl_to(self, other: Distribution) -> Tensor:
        """An estimate from the one draw, which is right on average and never negative."""
        log_ratio = other.log_prob(self._action) - self._log_prob
        return log_ratio.expm1() - log_ratio


class ScoredAction(Marked):
    """For ``BCLoss``, which takes the cross-entropy of what an actor wrote as its action."""

    log_prob_of: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.cross_entropy and isinstance(args[0], cls):
                if kwargs and kwargs["reduction"] == "none":
                    return -args[0].log_prob_of(args[1].reshape(args[0].shape))
            return func(*args, **kwargs or {})
