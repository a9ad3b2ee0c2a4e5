"""Read any mix of lazy, dense and packed stacks as one flat list of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NoReturn

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.fields import Field, GraphSchema, Key, as_array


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
            own = torch.arange(count) if inner.position is None else inner.position.reshape(-1)
            tds += inner.tds
            ndims += inner.ndims
            places.append(own + steps)
            steps += count
        return FlatStack(tds, ndims, self._arrange(torch.cat(places)), self.batch_size)

    def _arrange(self, steps: Tensor) -> Tensor:
        if self.position is None:
            return steps.reshape((*self.batch_size, *steps.shape[1:]))
        return steps[self.position.to(steps.device)]

    def entries(self, name: str) -> list[Any]:
        """The entry ``name`` of each block."""
        # The public get() would take half the time of batching a long lazy stack.
        values = [td._get_str(name, None) for td in self.tds]
        if NoneType in set(map(type, values)):
            missing = "missing" if all(v is None for v in values) else "missing from some steps"
            raise ValueError(f"The entry {name!r} is {missing}.")
        return values

    def child(self, key: Key) -> FlatStack:
        stack = self
        for name in key:
            entries = stack.entries(name)
            if not isinstance(entries[0], TensorDictBase):
                raise ValueError(f"{name!r} must be a TensorDict, got {type(entries[0]).__name__}.")
            stack = FlatStack(entries, stack.ndims, stack.position, self.batch_size)._opened()
        return stack

    def graphs(self, schema: GraphSchema, key: Key) -> FlatStack:
        """The graphs under ``key``. Each step must hold one, and not a PyG batch of several."""
        graphs = self.child(key)
        for fields in schema.nodes.values():
            path = (*fields[0].key[:-1], "batch")
            if graphs.tds[0].get(path, None) is not None:
                nodes = graphs.child(path[:-1])
                owners = nodes.ragged(nodes.entries("batch")).concat()
                if owners.any():
                    refuse_batch(int(owners.max()) + 1)
        return graphs

    def first(self, key: Key) -> Any:
        """The leaf of the first block. A dense TensorDict may hold lazy ones at any depth."""
        head = FlatStack(
            self.tds[:1], self.ndims[:1], None, self.tds[0].batch_size[: self.ndims[0]]
        )
        return head.child(key[:-1]).tds[0].get(key[-1], None)

    def dense(self, values: Sequence[Tensor]) -> Tensor:
        """Stack one entry per block into ``[*batch, ...]``."""
        if self.position is None:
            return values[0]
        if not any(self.ndims):
            return self._arrange(torch.stack(list(values)))
        flat = [_one_batch_axis(*pair) for pair in zip(values, self.ndims, strict=True)]
        return self._arrange(torch.cat(flat))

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
        return self._arrange(flat)  # type: ignore[return-value]

    def column(self, field: Field) -> Tensor:
        """A field of these graphs: ``Ragged``, or dense for context."""
        stack = self.child(field.key[:-1])
        try:
            values = stack.entries(field.key[-1])
        except ValueError:
            raise ValueError(f"{field.label} is missing.") from None
        try:
            if field.role == "context":
                column = stack.dense([_as_dense(value, field) for value in values])
                field.check_form(tuple(column.shape[len(self.batch_size) :]), column.dtype)
            else:
                column = stack.ragged(values, field.dim)
                store = store_and_index(column)[0]
                field.check_form(tuple(store.values.shape), store.values.dtype)
                if store.dim != field.dim:
                    raise ValueError(f"{field.label} must be ragged along axis {field.dim}.")
        except (ValueError, RuntimeError, IndexError):
            _blame(field, values, stack.ndims)
            raise
        return column


def refuse_batch(count: int) -> NoReturn:
    raise ValueError(
        f"A step holds one graph, but this is a PyG batch of {count}. Split it with "
        "to_data_list(), and stack a step for each graph with tensordict.lazy_stack."
    )


def _as_dense(value: Tensor, field: Field) -> Tensor:
    """Context is ragged in steps that were packed without their spec."""
    if not isinstance(value, Ragged):
        return value
    if not field.shape or (value.lengths() != field.shape[0]).any():
        raise ValueError(f"{field.label}: expected shape {list(field.shape)} in every graph.")
    flat = value.concat()
    return flat.reshape(*value.shape, field.shape[0], *flat.shape[1:])


def _one_batch_axis(value: Tensor, ndim: int) -> Tensor:
    return value.reshape(value.shape[:ndim].numel(), *value.shape[ndim:])


def as_ragged(value: Tensor, ndim: int, dim: int) -> Tensor:
    """A plain or packed entry with ``ndim`` batch axes, as a flat ``Ragged``."""
    if isinstance(value, Ragged):
        return value.reshape(value.shape.numel())
    steps = _one_batch_axis(value.detach(), ndim)
    values = steps.movedim(0, dim).clone(memory_format=torch.contiguous_format)
    lengths = torch.full((steps.shape[0],), steps.shape[dim + 1])
    return wrap(Store.from_lengths(values.flatten(dim, dim + 1), lengths, dim))


def _blame(field: Field, values: Sequence[Any], ndims: Sequence[int]) -> None:
    """Raise for the first entry of the wrong form."""
    for value, ndim in zip(values, ndims, strict=True):
        if not isinstance(value, Tensor):
            raise ValueError(f"{field.label}: expected a tensor, got {type(value).__name__}.")
        if torch._C._functorch.is_batchedtensor(value):
            raise ValueError(
                "Graphs cannot be read under vmap. Pass deactivate_vmap=True to the value "
                "estimator or the SAC loss. Call the estimator before a PPO or A2C loss."
            )
        if not isinstance(value, Ragged):
            field.check_form(tuple(value.shape[ndim:]), value.dtype)


def check_columns(schema: GraphSchema, columns: dict[Key, Tensor], batch_size: torch.Size) -> None:
    """Check graph by graph, and say which one is at fault."""
    count = batch_size.numel()
    elements = {
        key: column.cpu().to_list()
        if isinstance(column, Ragged)
        else _one_batch_axis(column.detach().cpu(), len(batch_size))
        for key, column in columns.items()
    }
    for number in range(count):
        try:
            schema.check({key: as_array(values[number]) for key, values in elements.items()})
        except ValueError as error:
            if not batch_size:
                raise
            raise ValueError(f"{error} (In graph {graph_name(number, batch_size)}.)") from None


def check_graphs(schema: GraphSchema, graphs: FlatStack) -> None:
    columns = {field.key: graphs.column(field) for field in schema.fields}
    check_columns(schema, columns, graphs.batch_size)


def graph_name(number: int, batch_size: Sequence[int]) -> str:
    """A flat graph number as an index into the batch."""
    if len(batch_size) <= 1:
        return str(number)
    return str([int(i) for i in torch.unravel_index(torch.tensor(number), tuple(batch_size))])
