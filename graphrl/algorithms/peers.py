"""What the learners of a data-parallel run exchange. All must make the same calls in turn."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Literal, TypeVar, get_args

import cloudpickle
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from graphrl.errors import LearnerLostError

T = TypeVar("T")
Call = Literal["trains", "ends its update", "calls from_each_learner", "calls descend"]
_CALLS = get_args(Call)


class Peers:
    """One learner's link to all, through a gloo process group. Without one, it is alone.

    Attributes:
        ended: whether learner 0 has told the others that the run is over.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group, self.ended = group, False
        self.rank: int = 0 if group is None else group.rank()
        self.count: int = 1 if group is None else group.size()

    def close(self) -> None:
        """Drop the connections, so that nobody goes on waiting for this learner."""
        self._group = None

    def _sum(self, values: Tensor) -> Tensor:
        assert self._group is not None
        try:
            self._group.allreduce([values]).wait()
        except RuntimeError as error:
            raise LearnerLostError(
                "Another learner failed, or died as when it is killed or runs out of memory. "
                "Resume the run from its last checkpoint."
            ) from error
        return values

    def _announce(self, call: Call, size: int) -> list[int]:
        """The size of what each will send. Gloo would abort the process if the calls differed."""
        rows = torch.zeros(self.count, 2, dtype=torch.int64)
        rows[self.rank] = torch.tensor([_CALLS.index(call), size])
        calls, sizes = self._sum(rows).T.tolist()
        for rank, theirs in enumerate(calls):
            if theirs != calls[0]:
                raise RuntimeError(
                    f"Learner 0 {_CALLS[calls[0]]} while learner {rank} {_CALLS[theirs]}. All must "
                    "make the same calls in the same order, also one that has no agents."
                )
        return list(sizes)

    def gather(self, value: T, call: Call = "trains") -> list[T]:
        """The value of each learner, in the order of their ranks."""
        if self.count == 1:
            return [value]
        dumped = torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)
        lengths = self._announce(call, len(dumped))
        joined = torch.zeros(sum(lengths), dtype=torch.uint8)
        joined.split(lengths)[self.rank].copy_(dumped)
        return [pickle.loads(piece.numpy()) for piece in self._sum(joined).split(lengths)]

    def average_gradients(self, weights: Sequence[Tensor], loss: Tensor) -> Tensor:
        """Give each weight the mean gradient, and return the mean loss.

        A missing gradient counts as zero, and stays missing if no learner has one.
        """
        if self.count == 1:
            return loss
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        flat = torch.cat([tensor.detach().flatten() for tensor in (loss, *grads)])
        if len(set(self._announce("calls descend", len(flat)))) > 1:
            raise RuntimeError("The learners call descend with different optimisers.")
        has_grad = torch.tensor([weight.grad is not None for weight in weights])
        total = self._sum(torch.cat([has_grad, flat.cpu()]))
        mean = (total[len(weights) :] / self.count).to(flat.device)
        mean_loss, *means = mean.split([1, *(weight.numel() for weight in weights)])
        for weight, grad, used in zip(weights, means, total[: len(weights)].tolist(), strict=True):
            if used:
                weight.grad = torch.empty_like(weight).copy_(grad.view(weight.shape))
        return mean_loss[0]
