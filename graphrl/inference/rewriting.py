"""Equal forms for the calls of a user's layers that the exporter fails on, or gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_COPIES = {"to", "long", "clone", "contiguous", "detach"}


class Rewriting(TorchFunctionMode):
    """Replaces calls of torch in the thread that traces one graph.

    Attributes:
        batch_vectors: the tensors that hold the graph of each row, which is 0. PyG's norms and
            pools count the graphs by ``int(batch.max())``, a value that a tracer cannot know.
    """

    def __init__(self) -> None:
        super().__init__()
        self.batch_vectors: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (replacement := _REPLACEMENTS.get(name.removesuffix("_"))) is not None:
            out = replacement(*args, **kwargs)
            return args[0].copy_(out) if name.endswith("_") else out
        is_batch = bool(args) and any(args[0] is batch for batch in self.batch_vectors)
        if is_batch and name == "max" and len(args) == 1 and not kwargs:
            return np.int64(0)
        out = func(*args, **kwargs)
        if is_batch and name in _COPIES:
            self.batch_vectors.append(out)
        return out


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """ONNX Runtime's threads lose terms of what ``index_add`` is exported as."""
    along = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    terms = source if alpha == 1 else source * alpha
    return input.scatter_add(dim, index.long().view(along).expand_as(source), terms)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """The exporter would keep one term of a mean."""
    if reduce != "mean":
        return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    zeros = torch.zeros_like(input)
    total = zeros.scatter_add(dim, index, src)
    count = zeros.scatter_add(dim, index, torch.ones_like(src))
    if include_self:
        return (total + input) / (count + 1)
    return torch.where(count > 0, total / count.clamp(min=1), input)


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "index_add": _index_add,
    "scatter_reduce": _scatter_reduce,
}
