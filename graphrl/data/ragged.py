"""A tensor whose elements are tensors of varying length."""

# Ragged narrows the signatures of the Tensor methods that it overrides.
# mypy: disable-error-code="override"
from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from graphrl.data.segments import Segments
from graphrl.data.store import Cell, Store


def _on_index(name: str) -> Callable[..., Any]:
    """A batch operation: it runs on the index and leaves the store alone."""

    def method(self: Ragged, *args: Any, **kwargs: Any) -> Any:
        if name == "view" and args and isinstance(args[0], torch.dtype):
            _refuse("view(dtype)")
        out = getattr(self._index, name)(*args, **kwargs)
        return self._derive(out) if isinstance(out, Tensor) else tuple(map(self._derive, out))

    return method


class Ragged(Tensor):
    """A batch of tensors that differ in length along one axis, as a leaf of shape ``[*batch]``.

    Indexing, reshaping, stacking and writing treat each element as a whole, so a TensorDict
    with ``Ragged`` leaves is dense. There is no arithmetic and there are no gradients.
    Accessors return copies.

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
            values = torch.cat(list(tensors), dim).detach()
            shapes: list[Any] = [tensor.shape for tensor in tensors]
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

    def lengths(self) -> Tensor:
        """The length of each element, ``[*batch]``."""
        return self._cell.store.lengths(self._index)

    def concat(self) -> Tensor:
        """The elements in row-major order, concatenated along their ragged axis."""
        return self._cell.store.select(self._index.reshape(-1)).values

    # These skip the round trip through __torch_function__; TensorDict reads them constantly.
    shape = property(lambda self: self._index.shape)
    ndim = property(lambda self: self._index.ndim)
    device = property(lambda self: self._index.device)
    data = property(lambda self: self)

    def _derive(self, index: Tensor) -> Ragged:
        cell = self._cell
        if index.untyped_storage().data_ptr() == cell.root.untyped_storage().data_ptr():
            return _make(cell, index)
        return wrap(cell.store, index)

    __getitem__ = _on_index("__getitem__")
    chunk = _on_index("chunk")
    clone = _on_index("clone")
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
    select = _on_index("select")
    split = _on_index("split")
    squeeze = _on_index("squeeze")
    transpose = _on_index("transpose")
    unbind = _on_index("unbind")
    unflatten = _on_index("unflatten")
    unsqueeze = _on_index("unsqueeze")
    view = _on_index("view")

    def expand_as(self, other: Tensor) -> Ragged:
        return self.expand(other.shape)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self._index.is_contiguous(*args, **kwargs)

    def detach(self) -> Ragged:
        return self

    def __iter__(self) -> Iterator[Ragged]:
        return iter(self.unbind(0))

    def __setitem__(self, where: Any, value: Any) -> None:
        value = self._as_ragged(value).to(self.device)
        self._cell.write(self._index, where, *parts(value))

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Ragged:
        self[...] = other
        return self

    def zero_(self) -> Ragged:
        return self.copy_(self.new_zeros(()))

    def new_zeros(self, *size: Any, device: Any = None, dtype: Any = None, **_: Any) -> Ragged:
        """Elements of length zero: the ragged counterpart of zeros."""
        return wrap(self._cell.store.blank(), self._index.new_zeros(*size)).to(device, dtype)

    new_empty = new_zeros

    def _as_ragged(self, value: Any) -> Ragged:
        if isinstance(value, Ragged):
            return value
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

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Ragged:
        return self.to("cuda" if device is None else device)

    def share_memory_(self) -> Ragged:
        self._cell.shared = True
        return self

    def is_shared(self) -> bool:
        return self._cell.shared

    def isnan(self) -> Tensor:
        """Whether each element holds a NaN."""
        store, index = self._cell.store.trim(self._index)
        return _any_per_element(store, store.values.isnan())[index]

    def eq(self, other: Any) -> Tensor:
        """Whether each pair of elements has the same length and values."""
        other = self._as_ragged(other)
        shape = torch.broadcast_shapes(self.shape, other.shape)
        left, right = self.expand(shape).reshape(-1), other.expand(shape).reshape(-1)
        same = left.lengths() == right.lengths()
        if left._cell.store.element_shape != right._cell.store.element_shape:
            return torch.zeros_like(same).reshape(shape)
        store = left._cell.store.select(left._index[same])
        same[same.clone()] = ~_any_per_element(store, store.values != right[same].concat())
        return same.reshape(shape)

    def ne(self, other: Any) -> Tensor:
        return ~self.eq(other)

    __eq__ = eq  # type: ignore[assignment]
    __ne__ = ne  # type: ignore[assignment]

    def __hash__(self) -> int:
        return id(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Clones, since pickle would write all of the memory that a view rests on.
        store, index = self._cell.store.trim(self._index)
        state = store.values.clone(), store.offsets.clone(), store.dim, index.clone()
        return _unpickle, (*state, self._cell.shared)

    def __deepcopy__(self, memo: Any) -> Ragged:
        return self.clone()

    def __repr__(self) -> str:
        element = list(self._cell.store.element_shape)
        return f"Ragged(lengths={self.lengths()}, element={element}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **kwargs)
        is_method = callable(vars(Ragged).get(name)) and func is getattr(torch, name, None)
        if is_method and args and isinstance(args[0], Ragged):
            return getattr(args[0], name)(*args[1:], **kwargs)
        _refuse(name)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse(str(func))


def wrap(store: Store, index: Tensor | None = None) -> Ragged:
    """A ``Ragged`` over ``store`` that takes ownership of ``index`` (by default, all in order)."""
    if index is None:
        index = torch.arange(store.count, device=store.offsets.device)
    return _make(Cell(store, index), index)


def parts(ragged: Ragged) -> tuple[Store, Tensor]:
    """The store and the index of a ``Ragged``. Neither may be changed."""
    return ragged._cell.store, ragged._index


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
    out = wrap(Store(values, offsets, dim), index.clone())
    out._cell.shared = shared
    return out


def _any_per_element(store: Store, flags: Tensor) -> Tensor:
    per_row = flags.movedim(store.dim, 0).unsqueeze(-1).flatten(1).any(1)
    return Segments(store.offsets.diff()).any(per_row)


def _merge(items: Sequence[Any]) -> tuple[Store, list[Tensor]]:
    """One store for all ``items``, and the index of each into it."""
    like = next(item for item in items if isinstance(item, Ragged))
    stores, indices = map(list, zip(*(parts(like._as_ragged(i)) for i in items), strict=True))
    users: dict[Store, list[int]] = {}
    for place, store in enumerate(stores):
        users.setdefault(store, []).append(place)
    if len(users) == 1:
        return stores[0], indices
    kept, offset = [], 0
    for store, places in users.items():
        sizes = [indices[place].numel() for place in places]
        if sum(sizes) < store.count:  # do not copy a whole replay buffer for a few samples
            store, flat = store.trim(torch.cat([indices[place].reshape(-1) for place in places]))
            for place, piece in zip(places, flat.split(sizes), strict=True):
                indices[place] = piece.view(indices[place].shape)
        for place in places:
            indices[place] = indices[place] + offset
        kept.append(store)
        offset += store.count
    return Store.join(kept), indices


def _joining(func: Callable[..., Tensor]) -> Callable[..., Ragged]:
    def join(tensors: Sequence[Ragged], dim: int = 0, *, out: Ragged | None = None) -> Ragged:
        store, indices = _merge(tensors)
        joined = wrap(store, func(indices, dim))
        return joined if out is None else out.copy_(joined)

    return join


def _where(condition: Tensor, input: Any, other: Any) -> Ragged:
    store, (left, right) = _merge([input, other])
    return wrap(*store.trim(torch.where(condition, left, right)))


def _zeros_like(input: Ragged, **kwargs: Any) -> Ragged:
    return input.new_zeros(input.shape, **kwargs)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor], **_: Any) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _refuse(operation: str) -> NoReturn:
    raise NotImplementedError(
        f"Ragged tensors do not support {operation}. Read values with concat(), to_list() or a "
        "GraphBatcher, and put transforms that change features before PackGraphs. Packed graphs "
        "have no flat memory: use GraphStorage for memmap, dumps and LazyMemmapStorage, "
        "ParallelEnv(consolidate=False), GAE(deactivate_vmap=True, shifted=False), and "
        "SliceSampler for split_trajs."
    )


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.stack: _joining(torch.stack),
    torch.cat: _joining(torch.cat),
    torch.where: _where,
    torch._foreach_copy_: _copy_each,
    torch.zeros_like: _zeros_like,
    torch.empty_like: _zeros_like,
    torch.equal: lambda left, right: left.shape == right.shape and bool((left == right).all()),
}
_METADATA = frozenset(
    ["__get__", "__len__", "dim", "ndimension", "numel", "size", "is_floating_point", "is_complex"]
)
