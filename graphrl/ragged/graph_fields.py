"""The TensorDict that holds a graph's fields, through which tensordict saves and sends them.

Tensordict takes each leaf for one block of memory, and has no hook for a tensor subclass. It does
ask each nested TensorDict to save and rebuild itself. Users' files name this class, so it cannot
move.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.base import _register_tensor_class
from torch import Tensor

from graphrl.ragged.store import Allocator, Store
from graphrl.ragged.tensor import Ragged, mapped_like, store_and_index, wrap
from graphrl.ragged.unpacked import Unpacked, unpacked

_BATCH_SIZE = "_batch_size"  # no field's name starts with "_"


class GraphFields(TensorDict):
    stack_dim = 0  # step_mdp reads this if a SerialEnv's graphs were of one size, and no longer are

    def _leaves(self, *kinds: type) -> dict[NestedKey, Any]:
        return {key: leaf for key, leaf in self.items(True, True) if isinstance(leaf, kinds)}

    def _leaves_except(self, *kinds: type) -> dict[NestedKey, Any]:
        return {key: leaf for key, leaf in self.items(True, True) if not isinstance(leaf, kinds)}

    # save, memmap and load: a field whose size varies is a folder with the tensors that make it up.

    def _memmap_(self, *, prefix: Path | None, like: bool, **options: Any) -> TensorDictBase:
        options |= {"prefix": prefix, "like": like, "inplace": False, "executor": None}
        varying, dense = self._leaves(Ragged, Unpacked), self._leaves_except(Ragged, Unpacked)
        if like:  # room for a storage, whose rows go to nameless files as they come
            allocate = Allocator(torch.device("cpu"), Path(prefix or tempfile.gettempdir()))
            fields = dict(TensorDict._memmap_(GraphFields(dense), **options).items(True, True))
            for key, leaf in varying.items():
                ragged = leaf.blank() if isinstance(leaf, Unpacked) else leaf
                fields[key] = mapped_like(ragged, allocate)
            return GraphFields(fields, self.batch_size, "cpu")
        parts = dense | {key: _parts(leaf) for key, leaf in varying.items()}
        parts[_BATCH_SIZE] = torch.tensor(self.batch_size, dtype=torch.int64)
        return _assembled(TensorDict._memmap_(GraphFields(parts), **options))

    @classmethod
    def _load_memmap(
        cls, prefix: Path, metadata: dict[str, Any], *, out: object = None, **options: Any
    ) -> TensorDictBase:
        if _BATCH_SIZE not in metadata:
            raise ValueError(
                f"{prefix} is in the scratch_dir of a LazyMemmapStorage, which keeps its graphs "
                "only while it lives. Save the buffer with dumps, to another folder."
            )
        return _assembled(TensorDict._load_memmap(prefix, metadata, **options))

    def _apply_nest(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        """Three functions of tensordict and TorchRL would lose the fields."""
        name = getattr(fn, "__name__", None)
        if name == "filter_and_repeat":  # CQLLoss looks for nested keys among bare names
            options["nested_keys"] = True
        if name == "_memmap_like_stand_in":  # which would put a dense tensor in their place
            return self
        if name == "local_assign":  # which lists what consolidate copies
            dense = TensorDict(self._leaves_except(Ragged), self.batch_size, self.device)
            return dense._apply_nest(fn, *others, **options)
        return super()._apply_nest(fn, *others, **options)

    # consolidate, as ParallelEnv calls it: a Ragged stays outside the block, like a Python object.

    def _reduce_get_metadata(self) -> dict[str, Any]:
        marks = {k: (leaf.varying, leaf.element_ndim) for k, leaf in self._leaves(Unpacked).items()}
        return super()._reduce_get_metadata() | {"ragged": self._leaves(Ragged), "marks": marks}

    @classmethod
    def _from_dict_validated(cls, entries: dict[str, Any], **metadata: Any) -> TensorDictBase:
        ragged, marks = metadata.pop("ragged"), metadata.pop("marks")
        dense = TensorDict._from_dict_validated(entries, **metadata)
        marked = {key: unpacked(dense[key], *mark) for key, mark in marks.items()}
        fields = dict(dense.items(True, True)) | marked | ragged
        return cls(fields, dense.batch_size, dense.device, dense.names)


_register_tensor_class(GraphFields)
torch.serialization.add_safe_globals([GraphFields])


def tensordict_class(path: Sequence[str], entries: Mapping[str, object]) -> type[TensorDict]:
    """The class for the TensorDict at ``path`` in a step. The root and "next" stay plain."""
    is_packed = any(isinstance(entry, Ragged) for entry in entries.values())
    return GraphFields if is_packed and tuple(path) not in ((), ("next",)) else TensorDict


def _parts(field: Ragged | Unpacked) -> dict[str, Tensor]:
    if isinstance(field, Unpacked):
        axes = torch.tensor([field.varying, field.element_ndim])
        return {"_values": field.plain(), "_axes": axes}
    store, index = store_and_index(field)
    store, index = store.trim(index)
    axes = torch.tensor([store.dim])
    return {"_values": store.values, "_axes": axes, "_offsets": store.offsets, "_index": index}


def _field(parts: TensorDictBase) -> Ragged | Unpacked:
    """Undo :func:`_parts`. A ``Ragged`` is read-only, as a write could not reach the files."""
    saved = {name: part.as_subclass(Tensor) for name, part in parts.items()}
    if "_index" not in saved:
        return unpacked(saved["_values"], *saved["_axes"].tolist())
    store = Store(saved["_values"], saved["_offsets"], int(saved["_axes"]))
    store.require_valid(saved["_index"])
    return wrap(store, saved["_index"].clone()).share_memory_()


def _assembled(parts: TensorDictBase) -> GraphFields:
    fields = {}
    for key, leaf in parts.items(True, True):
        if isinstance(key, str) or not key[-1].startswith("_"):
            fields[key] = leaf
        elif key[-1] == "_values":
            fields[key[:-1]] = _field(parts[key[:-1]])
    batch_size = fields.pop(_BATCH_SIZE).tolist()
    return GraphFields(fields, batch_size, parts.device)
