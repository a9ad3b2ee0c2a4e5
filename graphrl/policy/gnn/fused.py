"""Run an operation as compiled loops where that is possible, and as plain torch elsewhere."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

_WORK_PER_THREAD = 2**20  # edges times width; less does not pay for starting a thread
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as under is_grads_batched


def is_transformed() -> bool:
    """Whether a tracer, a compiler, ``torch.func`` or forward mode runs. They need plain torch."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def fits_loops(*tensors: Tensor) -> bool:
    if is_transformed() or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in tensors:
        if tensor.dtype != torch.float32 or not tensor.is_cpu or _is_batched(tensor):
            return False
    return True


def array(tensor: Tensor) -> np.ndarray:
    """A view for the loops. Call it only while no gradients are recorded."""
    return np.ascontiguousarray(tensor.numpy())


def run_loop(
    loop: Callable[..., None],
    nodes: int,
    work: int,
    *arguments: object,
    sums: Sequence[Tensor] = (),
) -> None:
    """Call ``loop(first, last, *arguments, *sums)`` on shares of the nodes, in torch's threads."""
    threads = min(torch.get_num_threads(), work // _WORK_PER_THREAD)
    if threads < 2:
        loop(0, nodes, *arguments, *map(array, sums))
        return
    partial_sums = [
        sums,
        *([torch.zeros_like(total) for total in sums] for _ in range(threads - 1)),
    ]

    def run(share: int) -> None:
        first, last = nodes * share // threads, nodes * (share + 1) // threads
        loop(first, last, *arguments, *map(array, partial_sums[share]))

    # Numba's own threads would end a forked process, and do not follow torch's setting.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, range(1, threads))
        run(0)
        list(others)
    for total, *more in zip(*partial_sums, strict=True):
        for partial_sum in more:
            total += partial_sum


class Fused(abc.ABC):
    """One call of a function of float tensors, with loops for its value and first derivatives."""

    @abc.abstractmethod
    def plain(self, *inputs: Any) -> Tensor:
        """The same function in torch's own operations."""

    @abc.abstractmethod
    def forward(self, *inputs: Any) -> Tensor:
        pass

    @abc.abstractmethod
    def backward(self, grad: Tensor, *inputs: Any) -> Sequence[Tensor | None]:
        """The gradient of each input. It may be None for one that requires none."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not fits_loops(*inputs):
            return self.plain(*inputs)
        if not torch.is_grad_enabled():
            return self.forward(*inputs)
        return _Differentiable.apply(self, *inputs)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Fused, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        return operation.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        goes_higher = torch.is_grad_enabled()
        if fits_loops(grad) and not goes_higher:
            return None, *ctx.operation.backward(grad, *ctx.saved_tensors)
        with torch.enable_grad():
            # Through views, or the gradient of one input would count its part in another.
            inputs = [saved.view_as(saved) for saved in ctx.saved_tensors]
            out = ctx.operation.plain(*inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=goes_higher))
        return None, *(next(grads) if tensor.requires_grad else None for tensor in inputs)
