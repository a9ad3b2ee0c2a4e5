"""The fields of a lone graph: plain tensors that become ``Ragged`` where their sizes may differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from torch import Tensor

from graphrl.ragged.marked import Marked
from graphrl.ragged.operations import NO_RUNNING_MEAN, POINTWISE
from graphrl.ragged.tensor import Ragged, as_ragged

_KEEP_MARK = {*POINTWISE, "stack", "cat", "where", *vars(Ragged)} - {"new_zeros", "new_empty"}


class Unpacked(Marked):
    """A plain tensor of shape ``[*batch, *element]`` that knows which axis varies between steps.

    It keeps that knowledge through whatever a ``Ragged`` could do. Stacking unequal ones gives a
    ``Ragged``, and so does the room that a replay storage makes for them.

    Attributes:
        element_ndim: the number of axes of an element.
        varying: the axis of an element whose size varies.
    """

    element_ndim: int
    varying: int

    def to_ragged(self) -> Ragged:
        plain = self.plain()
        ndim = plain.ndim - self.element_ndim
        return as_ragged(plain, ndim, self.varying).reshape(plain.shape[:ndim])

    def blank(self, **options: Any) -> Ragged:
        """A ``Ragged`` of the same batch size, whose elements have no rows."""
        batch_size = self.shape[: self.ndim - self.element_ndim]
        first = unpacked(self.plain()[(0,) * len(batch_size)], self.varying)
        return first.to_ragged().new_zeros(batch_size, **options)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if Ragged in types:
            return NotImplemented
        name, kwargs = getattr(func, "__name__", "").removeprefix("_foreach_"), kwargs or {}
        if name in ("stack", "cat") and _joins_unequal_steps(name, *args, **kwargs):
            return func([item.to_ragged() for item in args[0]], *args[1:], **kwargs)
        if name == "empty_like" and _is_expanded(args[0]):
            return args[0].blank(**kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:
                error.add_note(NO_RUNNING_MEAN if name == "lerp_" else _ADVICE)
                raise
            return _marked_like(args, result) if name in _KEEP_MARK else result


_ADVICE = (
    "A field of a lone graph is involved, whose number of rows varies. If steps do not fit "
    "together, pack them: use gr.vectorize, or append gr.PackGraphs to the env."
)


def unpacked(tensor: Tensor, varying: int, element_ndim: int | None = None) -> Unpacked:
    """A view of ``tensor``, which by default is one element."""
    marked = tensor.as_subclass(Unpacked)
    marked.varying, marked.element_ndim = varying, element_ndim or tensor.ndim
    return marked


def _joins_unequal_steps(name: str, items: Sequence[Tensor], dim: int = 0, **_: object) -> bool:
    if not all(isinstance(item, Unpacked) for item in items):
        return False
    first = cast(Unpacked, items[0])
    batch_axes = first.ndim - first.element_ndim + (name == "stack")
    lengths = {item.shape[first.varying - first.element_ndim] for item in items}
    return 0 <= dim < batch_axes and len(lengths) > 1


def _is_expanded(tensor: Tensor) -> bool:
    """Whether it is expanded along a batch axis, which is how a storage asks for room."""
    is_batch = isinstance(tensor, Unpacked) and tensor.ndim > tensor.element_ndim
    return is_batch and tensor.stride(0) == 0


def _marked_like(sources: Any, result: Any) -> Any:
    """Mark ``result``, if its elements have the shape of those of a marked source."""
    if isinstance(result, list | tuple):
        return type(result)([_marked_like(sources, item) for item in result])
    if type(result) is not Tensor:
        return result
    for source in sources:
        if isinstance(source, list | tuple):
            result = _marked_like(source, result)
        elif isinstance(source, Unpacked):
            if result.shape[-source.element_ndim :] == source.shape[-source.element_ndim :]:
                return unpacked(result, source.varying, source.element_ndim)
    return result


# Files get plain tensors, but a collector's worker must not lose the mark.
ForkingPickler.register(Unpacked, lambda t: (unpacked, (t.plain(), t.varying, t.element_ndim)))
