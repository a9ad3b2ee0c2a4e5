"""Run a module under ``vmap``, as TorchRL's value estimators and twin critics do.

The sizes of graphs decide the shapes inside a GNN, which ``vmap`` cannot batch. So we step out of
it, and call the module once for each entry of the mapped axis. That axis mostly has two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch._C._functorch import is_batchedtensor


class _OneAtATime(torch.autograd.Function):
    """Only its ``vmap`` rule ever runs, which calls ordinary differentiable code."""

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        raise NotImplementedError("Of torch.func's transforms, only vmap may be around vmap here.")

    @staticmethod
    def vmap(
        info: Any,
        in_dims: Sequence[int | None],
        function: Callable[..., list[Tensor]],
        *tensors: Tensor,
    ) -> tuple[tuple[Tensor, ...], int]:
        columns = [
            [tensor] * info.batch_size if dim is None else tensor.unbind(dim)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        results = [function(*entries) for entries in zip(*columns, strict=True)]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def call_unmapped(module: TensorDictModuleBase, steps: TensorDictBase) -> TensorDictBase | None:
    """``module.forward(steps)``. None if neither the steps nor the weights are mapped."""
    if not torch._C._are_functorch_transforms_active():
        return None
    inputs = steps.select(*module.in_keys, "done", strict=False)
    leaves: list[Tensor] = []
    inputs.apply(leaves.append, filter_empty=True)
    # A loss has swapped its weights in, as parameters, buffers or plain attributes.
    weights = [
        (holder, name, value)
        for member in module.modules()
        for holder in (member._parameters, member._buffers, vars(member))
        for name, value in holder.items()
        if isinstance(value, Tensor) and is_batchedtensor(value)
    ]
    mapped = [leaf for leaf in leaves if is_batchedtensor(leaf)] + [value for *_, value in weights]
    if not mapped:
        return None

    def outputs_for(*entries: Tensor) -> list[Tensor]:
        entry_of = dict(zip(map(id, mapped), entries, strict=True))
        try:
            for holder, name, value in weights:
                holder[name] = entry_of[id(value)]
            written = module.forward(inputs.apply(lambda leaf: entry_of.get(id(leaf), leaf)))
        finally:
            for holder, name, value in weights:
                holder[name] = value
        return [written.get(key) for key in module.out_keys]

    for key, value in zip(module.out_keys, _OneAtATime.apply(outputs_for, *mapped), strict=True):
        steps.set(key, value)
    return steps
