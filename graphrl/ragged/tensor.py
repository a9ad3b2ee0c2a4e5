"""A tensor whose elements are tensors of varying length."""

# Ragged narrows the signatures of the Tensor methods that it overrides.
# mypy: disable-error-code="override"
from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nested import nested_tensor_from_jagged
from torch.types import Device

from graphrl.ragged.operations import POINTWISE, Elements, equal, merge, pointwise, refuse
from graphrl.ragged.segments import Segments
from graphrl.ragged.store import ONE_PROCESS, Allocator, Cell, Store

Axes = int | Sequence[int] | None
DType = torch.dtype | None


def _on_index(name: str) -> Callable[..., Any]:
    """A batch operation: it runs on the index and leaves the store alone."""

    def method(self: Ragged, *args: Any, **kwargs: Any) -> Any:
        if name == "view" and args and isinstance(args[0], torch.dtype):
            refuse("view(dtype)")
        out = getattr(self._index, name)(*args, **kwargs)
        return self._derive(out) if isinstance(out, Tensor) else tuple(map(self._derive, out))

    return method


def _cast(dtype: torch.dtype) -> Callable[[Ragged], Ragged]:
    return lambda self: self.to(dtype)


class Ragged(Tensor):
    """A batch of tensors that differ in length along one axis, as a leaf of shape ``[*batch]``.

    Indexing, reshaping, stacking and writing treat each element as a whole, so a TensorDict
    with ``Ragged`` leaves is dense. Arithmetic applies to each value, and there are no gradients.
    Accessors return copies. Indexing keeps all of the batch's values alive, and ``clone`` lets go
    of those that are not in use.

    Examples:
        >>> ragged = Ragged.from_list([torch.zeros(3, 4), torch.ones(1, 4)])
        >>> ragged[[1, 1, 0]].lengths()
        tensor([1, 1, 3])
        >>> ragged.concat().shape
        torch.Size([4, 4])
    """

    _index: Tensor
    _cell: Cell
    is_nested = False

    @staticmethod
    def from_list(tensors: Sequence[Tensor], dim: int = 0) -> Ragged:
        """Pack copies of tensors that differ only along ``dim`` into shape ``[len(tensors)]``."""
        if not len(tensors):
            raise ValueError("Ragged.from_list needs at least one tensor, for its dtype and shape.")
        if len({tensor.dtype for tensor in tensors}) > 1:
            dtypes = sorted({str(tensor.dtype) for tensor in tensors})
            raise ValueError(f"The elements of a Ragged must have one dtype, got {dtypes}.")
        try:
            with torch._C.DisableTorchFunctionSubclass():
                values = torch.cat(list(tensors), dim).detach()
                shapes: list[tuple[int, ...]] = [tensor.shape for tensor in tensors]
            lengths = torch.from_numpy(np.array([shape[dim] for shape in shapes], np.int64))
            if len(set(map(len, shapes))) > 1:
                raise IndexError  # torch.cat lets an empty 1-d tensor pass for any shape
        except (RuntimeError, IndexError):
            shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
            raise ValueError(
                f"The elements of a Ragged may differ only along axis {dim}, and must be on one "
                f"device; got shapes {shapes[:8]}."
            ) from None
        return wrap(Store.from_lengths(values, lengths, dim % values.ndim))

    def to_list(self) -> list[Tensor]:
        """The elements, in row-major order."""
        return list(self.concat().split(self.lengths().reshape(-1).tolist(), self._cell.store.dim))

    @staticmethod
    def from_nested(nested: Tensor) -> Ragged:
        """A copy of a nested tensor with ``layout=torch.jagged``, of shape ``[len(nested)]``."""
        if getattr(nested, "layout", None) is not torch.jagged:
            raise TypeError(
                "Expected a nested tensor with layout=torch.jagged. For any other list of tensors, "
                "use Ragged.from_list."
            )
        dim = [isinstance(size, torch.SymInt) for size in nested.shape].index(True) - 1
        offsets, lengths = nested.offsets().long(), nested.lengths()  # type: ignore[attr-defined]
        # With lengths, as after narrow, the values have gaps.
        elements = Segments(offsets.diff() if lengths is None else lengths.long())
        values = nested.values().detach().index_select(dim, elements.rows(offsets[:-1]))
        return wrap(Store(values, elements.ptr, dim))

    def to_nested(self) -> Tensor:
        """A jagged nested tensor with copies of the elements, in row-major order."""
        store = self._elements().copied()
        return nested_tensor_from_jagged(store.values, store.offsets, jagged_dim=store.dim + 1)

    def lengths(self) -> Tensor:
        """The length of each element, ``[*batch]``."""
        return self._cell.store.lengths(self._index)

    def concat(self) -> Tensor:
        """The elements in row-major order, concatenated along their ragged axis."""
        return self._elements().copied().values

    # These skip the round trip through __torch_function__; TensorDict reads them constantly.
    shape = property(lambda self: self._index.shape)
    ndim = property(lambda self: self._index.ndim)
    device = property(lambda self: self._index.device)
    data = property(lambda self: self)

    # What TensorDict.bytes() adds up: the index, and each element in use once.
    _used_values = property(lambda self: self._cell.store.trim(self._index)[0].values)
    nbytes = property(lambda self: self._index.nbytes + self._used_values.nbytes)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_index", "_used_values"], None

    def _elements(self) -> Elements:
        return Elements(self._cell.store, self._index)

    def _derive(self, index: Tensor) -> Ragged:
        """The elements at a new ``index``: a view if that is a view of ours, and else a copy."""
        cell = self._cell
        cell.require_own_process()
        if index.untyped_storage().data_ptr() == cell.root.untyped_storage().data_ptr():
            return _make(cell, index)
        return wrap(cell.store, index)

    __getitem__ = _on_index("__getitem__")
    broadcast_to = _on_index("broadcast_to")
    chunk = _on_index("chunk")
    contiguous = _on_index("contiguous")
    expand = _on_index("expand")
    flatten = _on_index("flatten")
    flip = _on_index("flip")
    gather = _on_index("gather")
    index_select = _on_index("index_select")
    masked_select = _on_index("masked_select")
    movedim = _on_index("movedim")
    narrow = _on_index("narrow")
    permute = _on_index("permute")
    repeat = _on_index("repeat")
    repeat_interleave = _on_index("repeat_interleave")
    reshape = _on_index("reshape")
    roll = _on_index("roll")
    rot90 = _on_index("rot90")
    select = _on_index("select")
    split = _on_index("split")
    squeeze = _on_index("squeeze")
    tile = _on_index("tile")
    transpose = _on_index("transpose")
    unbind = _on_index("unbind")
    unflatten = _on_index("unflatten")
    unsqueeze = _on_index("unsqueeze")
    view = _on_index("view")

    bfloat16 = _cast(torch.bfloat16)
    double = _cast(torch.float64)
    float = _cast(torch.float32)
    half = _cast(torch.float16)

    def clone(self, **kwargs: Any) -> Ragged:
        # A store never changes, so a clone shares it, unless it has more rows than the clone.
        store, index = self._cell.store, self._index.clone(**kwargs)
        if index.numel() == store.count or store.lengths(index).sum() >= store.rows:
            return wrap(store, index)
        return wrap(*store.trim(index))

    def expand_as(self, other: Tensor) -> Ragged:
        return self.expand(other.shape)

    def scatter(self, dim: int, index: Tensor, src: Tensor) -> Ragged:
        store, (ours, theirs) = _merge([self, src])
        return wrap(store, ours.scatter(dim, index, theirs))

    def mean(self, dim: Axes = None, keepdim: bool = False, dtype: DType = None) -> Tensor:
        """Of all values or, over all batch axes, of each column. Without rows it is 0."""
        return self.to(dtype)._reduce(torch.mean, dim, keepdim)

    def std(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        """As :meth:`mean`."""
        return self._reduce(torch.std, dim, keepdim)

    def _reduce(self, function: Callable[..., Tensor], dim: Axes, keepdim: bool) -> Tensor:
        rows = self.concat().movedim(self._cell.store.dim, 0)
        rows = rows if len(rows) else rows.new_zeros(2, *rows.shape[1:])
        if dim is None:
            return function(rows)
        axes = {axis + self.ndim if axis < 0 else axis for axis in np.atleast_1d(dim).tolist()}
        if axes != set(range(self.ndim)):
            refuse(f"{function.__name__} over other axes than all of its batch")
        return function(rows, 0)[(None,) * self.ndim * keepdim]

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self._index.is_contiguous(*args, **kwargs)

    def detach(self) -> Ragged:
        return self

    detach_ = detach

    def __iter__(self) -> Iterator[Ragged]:
        return iter(self.unbind(0))

    def __setitem__(self, where: Any, value: object) -> None:
        value = self._as_ragged(value).to(self.device)
        self._cell.write(self._index, where, *store_and_index(value))

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Ragged:
        self[...] = other
        return self

    def zero_(self) -> Ragged:
        return self.copy_(self.new_zeros(()))

    def masked_fill(self, mask: Tensor, value: object) -> Ragged:
        return _where(mask, value, self)

    def masked_fill_(self, mask: Tensor, value: object) -> Ragged:
        return self.copy_(self.masked_fill(mask, value))

    def new_zeros(
        self, *size: Any, device: Device = None, dtype: torch.dtype | None = None, **_: object
    ) -> Ragged:
        """Elements of length zero: the ragged counterpart of zeros."""
        store = self._cell.store
        no_rows = store.values.new_zeros([max(length, 0) for length in store.element_shape])
        blank = Store(no_rows, store.offsets.new_zeros(2), store.dim)
        return wrap(blank, self._index.new_zeros(*size)).to(device, dtype)

    new_empty = new_zeros

    def _as_ragged(self, value: object) -> Ragged:
        if isinstance(value, Ragged):
            return value
        if hasattr(value, "to_ragged"):
            return value.to_ragged()
        if isinstance(value, int | float | Tensor) and not torch.as_tensor(value).ndim:
            if not value:  # TensorDict pads with a scalar zero
                return self.new_zeros(())
        raise TypeError(
            f"A Ragged tensor combines only with another Ragged, not with {type(value).__name__}. "
            "Pack both sides, with GraphBatcher.pack or Ragged.from_list."
        )

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        probe = self._cell.store.values.new_empty(0).to(*args, **kwargs)
        if probe.device == self.device and probe.dtype == self.dtype:
            return self.clone() if kwargs.get("copy") else self
        store, index = self._cell.store.trim(self._index)
        moved = Store(store.values.to(probe), store.offsets.to(probe.device), store.dim)
        return wrap(moved, index.to(probe.device, copy=True))

    def cpu(self) -> Ragged:
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Ragged:
        return self.to("cuda" if device is None else device)

    def pin_memory(self) -> Ragged:
        store, index = self._cell.store.trim(self._index)
        pinned = Store(store.values.pin_memory(), store.offsets.pin_memory(), store.dim)
        return wrap(pinned, index.clone().pin_memory())

    def is_pinned(self) -> bool:
        return self._cell.store.values.is_pinned()

    def share_memory_(self) -> Ragged:
        self._cell.shared = True
        return self

    def is_shared(self) -> bool:
        return self._cell.shared

    def isnan(self) -> Tensor:
        """Whether each element holds a NaN."""
        store, index = self._cell.store.trim(self._index)
        return store.any_per_element(store.values.isnan())[index]

    def eq(self, other: object) -> Tensor:
        """Whether each pair of elements has the same length and values."""
        return equal(self._elements(), self._as_ragged(other)._elements())

    def ne(self, other: object) -> Tensor:
        return ~self.eq(other)

    __eq__ = eq  # type: ignore[assignment]
    __ne__ = ne  # type: ignore[assignment]

    def __hash__(self) -> int:
        return id(self)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # Clones, since pickle would write all of the memory that a view rests on.
        store, index = self._cell.store.trim(self._index)
        state = store.values.clone(), store.offsets.clone(), store.dim, index.clone()
        return _unpickle, (*state, self._cell.shared)

    def __deepcopy__(self, memo: object) -> Ragged:
        return self.clone()

    def __repr__(self) -> str:
        element = list(self._cell.store.element_shape)
        return f"Ragged(lengths={self.lengths()}, element={element}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if "out" in kwargs:
            out = kwargs.pop("out")
            result = func(*args, **kwargs)
            return result if out is None else out.copy_(result)
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **kwargs)
        if name in POINTWISE:
            keywords = {key: _operand(item) for key, item in kwargs.items()}
            return wrap(*pointwise(func, [*map(_operand, args)], keywords))
        if name.startswith("_foreach_"):
            return _for_each(name.removeprefix("_foreach_"), *args, **kwargs)
        is_method = callable(vars(Ragged).get(name)) and func is getattr(torch, name, None)
        if is_method and args and isinstance(args[0], Ragged):
            return getattr(args[0], name)(*args[1:], **kwargs)
        refuse(name)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Ragged:
        """``vmap`` moves and adds batch axes at this level."""
        if not func.is_view:
            refuse(str(func))
        return args[0]._derive(func(args[0]._index, *args[1:], **kwargs or {}))


def wrap(store: Store, index: Tensor | None = None) -> Ragged:
    """A ``Ragged`` over ``store`` that keeps ``index`` itself (by default, all in order)."""
    if index is None:
        index = torch.arange(store.count, device=store.offsets.device)
    return _make(Cell(store, index), index)


def store_and_index(ragged: Ragged) -> tuple[Store, Tensor]:
    """The store and the index of a ``Ragged``. Neither may be changed."""
    return ragged._cell.store, ragged._index


def one_batch_axis(value: Tensor, ndim: int) -> Tensor:
    return value.reshape(value.shape[:ndim].numel(), *value.shape[ndim:])


def as_ragged(value: Tensor, ndim: int, dim: int) -> Ragged:
    """A plain or packed entry with ``ndim`` batch axes, as a flat ``Ragged``."""
    if isinstance(value, Ragged):
        return value.reshape(value.shape.numel())
    with torch._C.DisableTorchFunctionSubclass():
        steps = one_batch_axis(value.detach(), ndim)
    values = steps.movedim(0, dim).clone(memory_format=torch.contiguous_format)
    lengths = torch.full((steps.shape[0],), steps.shape[dim + 1])
    return wrap(Store.from_lengths(values.flatten(dim, dim + 1), lengths, dim))


def mapped_like(ragged: Ragged, allocate: Allocator) -> Ragged:
    """Empty elements. The rows that are written to them go where ``allocate`` says."""
    room = ragged.new_zeros(ragged.shape)
    room._cell.mapping = allocate, os.getpid()
    return room


def deduplicate(ragged: Ragged) -> Ragged:
    """The same elements, with equal ones stored once."""
    store, index = ragged._cell.store.trim(ragged._index)
    return wrap(*store.trim(store.first_copies()[index]))


def _make(cell: Cell, index: Tensor) -> Ragged:
    dtype = cell.store.values.dtype
    out = Tensor._make_wrapper_subclass(Ragged, index.shape, dtype=dtype, device=index.device)
    out._index, out._cell = index, cell
    return out


def _unpickle(values: Tensor, offsets: Tensor, dim: int, index: Tensor, shared: bool) -> Ragged:
    """Users' pickles name this function, so its path and its arguments cannot change."""
    store = Store(values, offsets, dim)
    store.require_valid(index)
    out = wrap(store, index.clone())
    out._cell.shared = shared
    return out


def _send(ragged: Ragged) -> Any:
    if ragged._cell.mapping is not None:
        raise RuntimeError(ONE_PROCESS)
    return ragged.__reduce_ex__(None)


torch.serialization.add_safe_globals([_unpickle])
ForkingPickler.register(Ragged, _send)


def _merge(items: Sequence[object]) -> tuple[Store, list[Tensor]]:
    like = next(item for item in items if isinstance(item, Ragged))
    return merge([like._as_ragged(item)._elements() for item in items])


def _joining(func: Callable[..., Tensor]) -> Callable[..., Ragged]:
    def join(tensors: Sequence[Ragged], dim: int = 0) -> Ragged:
        store, indices = _merge(tensors)
        return wrap(store, func(indices, dim))

    return join


def _where(condition: Tensor, input: object, other: object) -> Ragged:
    store, (left, right) = _merge([input, other])
    return wrap(*store.trim(torch.where(condition, left, right)))


def _zeros_like(input: Ragged, **kwargs: Any) -> Ragged:
    return input.new_zeros(input.shape, **kwargs)


def _pad(input: Ragged, pad: Sequence[int], mode: str = "constant", value: object = 0) -> Ragged:
    store, (index, blank) = _merge([input, value or 0])
    return wrap(store, torch.nn.functional.pad(index, pad, mode, int(blank)))


def _operand(item: object) -> object:
    return item._elements() if isinstance(item, Ragged) else item


def _for_each(
    name: str, tensors: Sequence[Tensor], *operands: object, **options: object
) -> list[Tensor]:
    """A TensorDict does its arithmetic on a list of all its leaves."""
    columns = [o if isinstance(o, list | tuple) else [o] * len(tensors) for o in operands]
    rows = zip(tensors, *columns, strict=True)
    return [getattr(tensor, name)(*rest, **options) for tensor, *rest in rows]


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    torch.stack: _joining(torch.stack),
    torch.cat: _joining(torch.cat),
    torch.where: _where,
    torch.nn.functional.pad: _pad,
    Tensor.expand_as: lambda tensor, other: tensor.expand(other.shape),
    torch.zeros_like: _zeros_like,
    torch.empty_like: _zeros_like,
    torch.equal: lambda left, right: left.shape == right.shape and bool((left == right).all()),
}
_METADATA = frozenset(
    ["__get__", "__len__", "dim", "ndimension", "numel", "size", "is_floating_point", "is_complex"]
)
