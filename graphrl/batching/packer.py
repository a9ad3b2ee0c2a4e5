"""Between lazy stacks and dense TensorDicts. Node and edge fields become ``Ragged``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor

from graphrl.batching.graphs import Graphs
from graphrl.ragged.graph_fields import tensordict_class
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.store import BYTES_AT_ONCE
from graphrl.ragged.tensor import Ragged, as_ragged, deduplicate, store_and_index
from graphrl.specs.convert import graphs_under, read_column, read_columns, read_steps
from graphrl.specs.fields import GraphSchema, Key
from graphrl.specs.validation import check_each


class Packer:
    """Packs recorded steps whose graphs are under ``key``. Users' pickles name this class."""

    def __init__(self, schema: GraphSchema, key: Key = ("graph",)) -> None:
        self.schema, self.key = schema, key

    def pack_steps(self, steps: TensorDictBase) -> TensorDictBase:
        """A checked, dense copy, in which equal elements are stored once."""
        stack = read_steps(steps, self.schema, self.key)
        packed = {}
        for path, graphs in self._graphs(stack).items():
            for key, column in self._distinct_columns(graphs).items():
                packed[*path, *key] = column
        return named_like(stack_densely(stack, packed), steps)

    def as_packed(self, steps: TensorDictBase) -> TensorDictBase:
        """``steps`` themselves if they are packed as the spec says, or else a packed copy."""
        stack = read_steps(steps, self.schema, self.key)
        for graphs in self._graphs(stack).values():
            if graphs.position is not None or not graphs.is_packed(self.schema.fields[0].key):
                return self.pack_steps(steps)
            for key, column in read_columns(self.schema, graphs).items():
                if column is not graphs.tds[0].get(key):
                    return self.pack_steps(steps)
        return steps

    def _graphs(self, stack: FlatStack) -> dict[Key, FlatStack]:
        paths = [self.key]
        if stack.tds[0].get(("next", *self.key), None) is not None:
            paths.append(("next", *self.key))
        return {path: graphs_under(stack, self.schema, path) for path in paths}

    def _distinct_columns(self, graphs: FlatStack) -> dict[Key, Tensor]:
        schema, columns = self.schema, {}
        try:
            for field in schema.fields:
                if field.role == "context":
                    columns[field.key] = read_column(graphs, field).clone()
                else:
                    columns[field.key] = pack_distinct(graphs, field.key, field.dim)
            flat = TensorDict(columns, graphs.batch_size).reshape(graphs.batch_size.numel())
            ragged = [leaf for leaf in flat.values(True, True) if isinstance(leaf, Ragged)]
            sizes = [leaf.lengths() * store_and_index(leaf)[0].bytes_per_row for leaf in ragged]
            unchecked = not graphs.is_packed(schema.fields[0].key)
            # Collating checks the graphs, and all at once could be huge.
            for chunk in Segments(torch.stack(sizes).sum(0)).chunks(BYTES_AT_ONCE):
                Graphs.from_stack(FlatStack.of(flat[chunk]), schema, values=unchecked)
        except Exception:
            # This names the field, and the graph by its place among all.
            check_each(schema, read_columns(schema, graphs), graphs.batch_size)
            raise
        return columns


def stack_densely(stack: FlatStack, packed: Mapping[Key, Tensor], path: Key = ()) -> TensorDict:
    """One dense TensorDict. ``packed`` holds leaves that the caller has already packed.

    Other leaves become ragged if their sizes differ, or if they belong to an agent group
    without slots.
    """
    names = list(dict.fromkeys(name for td in stack.tds for name in td.keys()))
    slotless_agents = bool(path) and {"id", "node"} <= set(names) and "mask" not in names
    out: dict[str, object] = {}
    for name in names:
        key = (*path, name)
        if key in packed:
            out[name] = packed[key]
            continue
        values = stack.entries(name)
        if is_non_tensor(values[0]):
            out[name] = stack.objects(values)
        elif isinstance(values[0], TensorDictBase):
            out[name] = stack_densely(stack.child((name,)), packed, key)
        else:
            out[name] = _stack_tensors(stack, values, slotless_agents, key)
    tails = {td.batch_size[ndim:] for td, ndim in zip(stack.tds, stack.ndims, strict=True)}
    keep_tail = len(tails) == 1 and not any(isinstance(leaf, Ragged) for leaf in out.values())
    batch_size = (*stack.batch_size, *(tails.pop() if keep_tail else ()))
    return tensordict_class(path, out)(out, batch_size=batch_size, device=stack.tds[0].device)


def pack_distinct(steps: FlatStack, key: Key, dim: int) -> Ragged:
    """Pack the leaf ``key`` with equal elements once. It goes in pieces, to bound its memory."""
    stack = steps.child(key[:-1])
    values = stack.entries(key[-1])
    if sum(value.nbytes for value in values if not isinstance(value, Ragged)) <= BYTES_AT_ONCE:
        return deduplicate(stack.ragged(values, dim))
    held: list[Tensor] = []
    size, limit = 0, BYTES_AT_ONCE
    for piece in _all_pieces(values, stack.ndims, dim):
        if size > limit:  # the limit doubles, so the work stays linear if nothing repeats
            joined = _join_distinct(held)
            held, size = [joined], store_and_index(joined)[0].values.nbytes
            limit = 2 * size + BYTES_AT_ONCE
        held.append(piece)
        size += store_and_index(piece)[0].values.nbytes
    return cast(Ragged, stack.arrange(_join_distinct(held)))


def _all_pieces(values: list[Tensor], ndims: list[int], dim: int) -> Iterator[Ragged]:
    if any(ndims) or any(isinstance(value, Ragged) for value in values):
        for value, ndim in zip(values, ndims, strict=True):
            yield from _pieces(value, ndim, dim)
    else:  # single steps, of which many go into one piece
        for chunk in Segments(torch.tensor([v.nbytes for v in values])).chunks(BYTES_AT_ONCE):
            yield Ragged.from_list(values[chunk], dim)


def _pieces(value: Tensor, ndim: int, dim: int) -> Iterator[Ragged]:
    """The elements of an entry with ``ndim`` batch axes, in row-major order, a few at a time."""
    if isinstance(value, Ragged):
        yield value.reshape(-1).clone()
    elif not ndim or value.nbytes <= BYTES_AT_ONCE:
        yield as_ragged(value, ndim, dim)
    elif len(value) == 1:
        yield from _pieces(value[0], ndim - 1, dim)
    else:
        for half in value.chunk(2):
            yield from _pieces(half, ndim, dim)


def _join_distinct(pieces: list[Tensor]) -> Ragged:
    return deduplicate(cast(Ragged, torch.cat(pieces)))


def _stack_tensors(stack: FlatStack, values: list[Tensor], may_vary: bool, key: Key) -> Tensor:
    """Plain if the shapes agree. An entry that ``may_vary`` is ragged unless it is a scalar."""
    plain = [(v, n) for v, n in zip(values, stack.ndims, strict=True) if not isinstance(v, Ragged)]
    shapes = {value.shape[ndim:] for value, ndim in plain}
    uniform = len(plain) == len(values) and len(shapes) == 1
    if uniform and (not may_vary or shapes == {()}):
        stacked = stack.dense(values)
        return stacked.clone() if stack.position is None else stacked
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    try:
        return pack_distinct(stack, key[-1:], axes[0] if axes else 0)
    except (ValueError, IndexError) as error:
        raise ValueError(f"Cannot pack {'.'.join(key)!r}: {error}") from None


def unpack(packed: TensorDictBase) -> TensorDictBase:
    """A lazy stack, one level per batch axis, of steps with plain tensors."""
    if packed.ndim:
        return lazy_stack([unpack(item) for item in packed.unbind(0)])
    step = packed.clone()
    for key, leaf in list(step.items(True, True)):
        if isinstance(leaf, Ragged):
            if leaf.ndim:
                raise ValueError(f"Cannot unpack {key!r}: it holds several elements per step.")
            step.set(key, leaf.concat())
    return step


def named_like(td: TensorDictBase, source: TensorDictBase) -> TensorDictBase:
    return td.refine_names(*source.names) if any(source.names) else td
