"""Read any mix of lazy, dense and packed stacks as one flat list of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, cast

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase
from torch import Tensor

from graphrl.errors import MissingFieldError
from graphrl.ragged.tensor import Ragged, as_ragged, one_batch_axis


@dataclass
class FlatStack:
    """The dense TensorDicts that make up a stack.

    Block ``i`` has ``ndims[i]`` batch axes. Flattened and laid end to end, the blocks give a
    list of steps. ``position`` has the stack's batch size and points into that list; it is None
    when the stack is a single block.
    """

    tds: list[TensorDictBase]
    ndims: list[int]
    position: Tensor | None
    batch_size: torch.Size

    @classmethod
    def of(cls, td: TensorDictBase, ndim: int | None = None) -> FlatStack:
        ndim = td.ndim if ndim is None else ndim
        if not isinstance(td, LazyStackedTensorDict) or td.stack_dim >= ndim:
            return cls([td], [ndim], None, td.batch_size[:ndim])
        members = list(td.tensordicts)
        shape = list(td.batch_size[:ndim])
        shape.insert(0, shape.pop(td.stack_dim))
        position = torch.arange(torch.Size(shape).numel()).view(shape).movedim(0, td.stack_dim)
        return cls(members, [ndim - 1] * len(members), position, position.shape)._opened()

    def _opened(self) -> FlatStack:
        """Replace members that are themselves lazy by their blocks."""
        if LazyStackedTensorDict not in set(map(type, self.tds)):
            return self
        tds, ndims, places, steps = [], [], [], 0
        for td, ndim in zip(self.tds, self.ndims, strict=True):
            inner = FlatStack.of(td, ndim)
            count = inner.batch_size.numel()
            order = torch.arange(count) if inner.position is None else inner.position.reshape(-1)
            tds += inner.tds
            ndims += inner.ndims
            places.append(order + steps)
            steps += count
        return FlatStack(tds, ndims, self.arrange(torch.cat(places)), self.batch_size)

    def arrange(self, steps: Tensor) -> Tensor:
        """Give a flat list of steps the batch size and the order of the stack."""
        if self.position is None:
            return steps.reshape((*self.batch_size, *steps.shape[1:]))
        return steps[self.position.to(steps.device)]

    def entries(self, name: str) -> list[Any]:
        """The entry ``name`` of each block."""
        # The public get() would take half the time of batching a long lazy stack.
        values = [td._get_str(name, None) for td in self.tds]
        if NoneType in set(map(type, values)):
            missing = "missing" if all(v is None for v in values) else "missing from some steps"
            raise MissingFieldError(f"The entry {name!r} is {missing}.")
        return values

    def child(self, key: Sequence[str]) -> FlatStack:
        stack = self
        for name in key:
            entries = stack.entries(name)
            if not isinstance(entries[0], TensorDictBase):
                raise ValueError(f"{name!r} must be a TensorDict, got {type(entries[0]).__name__}.")
            stack = FlatStack(entries, stack.ndims, stack.position, self.batch_size)._opened()
        return stack

    def first(self, key: Sequence[str]) -> Tensor | TensorDictBase | None:
        """The leaf of the first block. A dense TensorDict may hold lazy ones at any depth."""
        block, ndim = self.tds[0], self.ndims[0]
        head = FlatStack([block], [ndim], None, block.batch_size[:ndim])
        return head.child(key[:-1]).tds[0].get(key[-1], None)

    def is_packed(self, key: Sequence[str]) -> bool:
        return isinstance(self.first(key), Ragged)

    def dense(self, values: Sequence[Tensor]) -> Tensor:
        """Stack one entry per block into ``[*batch, ...]``."""
        if self.position is None:
            return values[0]
        if not any(self.ndims):
            return self.arrange(torch.stack(list(values)))
        flat = [one_batch_axis(*pair) for pair in zip(values, self.ndims, strict=True)]
        return self.arrange(torch.cat(flat))

    def ragged(self, values: Sequence[Tensor], dim: int = 0) -> Ragged:
        """Pack one entry per block, each plain or already packed, into ``[*batch]``."""
        if self.position is None and isinstance(values[0], Ragged):
            return values[0]
        if not any(self.ndims) and Ragged not in set(map(type, values)):
            flat: Tensor = Ragged.from_list(values, dim)
        else:
            flat = torch.cat(
                [as_ragged(v, n, dim) for v, n in zip(values, self.ndims, strict=True)]
            )
        return cast(Ragged, self.arrange(flat))

    def objects(self, values: Sequence[TensorDictBase]) -> TensorDictBase:
        """Stack copies of one entry of Python objects per block into ``[*batch]``."""
        if self.position is None:
            return values[0].clone()
        blocks = map(unbind_steps, values, self.ndims)
        steps = [step.clone() for block in blocks for step in block]
        return stack_objects([steps[i] for i in self.position.flatten().tolist()], self.batch_size)

    def read(self, key: Sequence[str], dim: int = 0) -> Ragged:
        """The leaf ``key`` of all the steps, ragged along ``dim``."""
        parent = self.child(key[:-1])
        return parent.ragged(parent.entries(key[-1]), dim)


def unbind_steps(entry: TensorDictBase, ndim: int) -> list[TensorDictBase]:
    """An entry with ``ndim`` batch axes, as one for each step in row-major order."""
    if not ndim:
        return [entry]
    return [step for row in entry.unbind(0) for step in unbind_steps(row, ndim - 1)]


def stack_objects(steps: Sequence[TensorDictBase], batch_size: Sequence[int]) -> TensorDictBase:
    """Undo :func:`unbind_steps` for an entry of Python objects."""
    if not steps:
        return NonTensorData(None, batch_size=batch_size)
    if not batch_size:
        return steps[0]
    size = len(steps) // batch_size[0]
    rows = (steps[start : start + size] for start in range(0, len(steps), size))
    return NonTensorStack(*(stack_objects(row, batch_size[1:]) for row in rows))


def graph_name(number: int, batch_size: Sequence[int]) -> str:
    """A flat graph number as an index into the batch."""
    if len(batch_size) <= 1:
        return str(number)
    return str([int(i) for i in torch.unravel_index(torch.tensor(number), tuple(batch_size))])
