"""Packed steps as a flat set of columns, and those columns as the content of a file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from graphrl.ragged.graph_fields import tensordict_class
from graphrl.ragged.stacks import stack_objects, unbind_steps
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, as_ragged, deduplicate, store_and_index, wrap
from graphrl.specs.fields import Key


@dataclass
class StepTable:
    """The leaves of ``count`` steps, each with one row per step.

    Attributes:
        tensors: the leaves that are plain tensors or ``Ragged``.
        objects: the leaves that hold a Python object for each step, such as text.
        tails: for each nested TensorDict, the axes of its batch size beyond the steps'.
    """

    count: int
    tensors: dict[Key, Tensor]
    objects: dict[Key, list[object]]
    tails: dict[Key, tuple[int, ...]]

    @classmethod
    def of(cls, packed: TensorDictBase) -> StepTable:
        table = cls(packed.batch_size.numel(), {}, {}, {})
        table._add(packed, (), packed.ndim)
        return table

    def _add(self, td: TensorDictBase, path: Key, ndim: int) -> None:
        self.tails[path] = tuple(td.batch_size[ndim:])
        for name, value in td.items():
            key = (*path, name)
            if is_non_tensor(value):
                self.objects[key] = [
                    step.data if isinstance(step, NonTensorData) else step.tolist()
                    for step in unbind_steps(value, ndim)
                ]
            elif isinstance(value, TensorDictBase):
                self._add(value, key, ndim)
            else:
                self.tensors[key] = value.detach().reshape(self.count, *value.shape[ndim:])

    def steps(self, batch_size: tuple[int, ...], device: torch.device | None = None) -> TensorDict:
        """Undo :meth:`of`."""
        entries: dict[Key, dict[str, object]] = {path: {} for path in self.tails}
        for key, tensor in self.tensors.items():
            if len(batch_size) != 1:
                tensor = tensor.reshape((*batch_size, *tensor.shape[1:]))
            entries[key[:-1]][key[-1]] = tensor
        for key, items in self.objects.items():
            entries[key[:-1]][key[-1]] = stack_objects([*map(NonTensorData, items)], batch_size)
        for path in sorted(self.tails, key=len, reverse=True):
            kind = tensordict_class(path, entries[path])
            td = kind(entries[path], (*batch_size, *self.tails[path]), device)
            if path:
                entries[path[:-1]][path[-1]] = td
        return td

    def rows(self, index: Tensor) -> StepTable:
        tensors = {key: tensor[index] for key, tensor in self.tensors.items()}
        objects = {key: [items[i] for i in index.tolist()] for key, items in self.objects.items()}
        return StepTable(len(index), tensors, objects, self.tails)

    def store_groups(self) -> list[tuple[Key, ...]]:
        """The ragged leaves, each with its counterpart under ``"next"``: they can share a store."""
        groups: dict[tuple[Key, str], list[Key]] = {}
        for key in sorted(self.tensors):
            if isinstance(tensor := self.tensors[key], Ragged):
                current = key[1:] if key[0] == "next" else key
                groups.setdefault((current, _form_of(tensor)), []).append(key)
        return [tuple(keys) for keys in groups.values()]

    def stack(self, keys: Sequence[Key], dim: int) -> Ragged:
        """The leaves of one of the :meth:`store_groups`, stacked along ``dim`` into one store."""
        return cast(Ragged, torch.stack([self.tensors[key] for key in keys], dim))

    def forms(self) -> dict[Key, str]:
        """What each leaf is, in words. Tables can be joined if these agree."""
        tensors = {key: _form_of(tensor) for key, tensor in self.tensors.items()}
        return tensors | dict.fromkeys(self.objects, "a Python object")

    def conform(self, expected: Mapping[Key, str]) -> None:
        """Make leaves ragged where that is ``expected``, and refuse any other difference.

        An entry of varying length is packed as a plain tensor if its lengths happen to agree.
        """
        found = self.forms()
        for key in sorted(found.keys() | expected.keys()):
            if found.get(key) == expected.get(key):
                continue
            tensor = self.tensors.get(key)
            if tensor is not None and not isinstance(tensor, Ragged) and tensor.ndim > 1:
                if _form_of(ragged := as_ragged(tensor, 1, 0)) == expected.get(key):
                    self.tensors[key] = ragged
                    continue
            raise ValueError(
                f"The entry {'.'.join(key)!r} is {found.get(key, 'missing')} in these steps, but "
                f"{expected.get(key, 'missing')} in the stored ones. All steps must have the same "
                "entries, so exclude() what only some have. Only graph fields and Ragged ones may "
                "vary in size."
            )


def time_axis(steps: TensorDictBase) -> int:
    """The axis named ``"time"``, or else the last."""
    return steps.names.index("time") if "time" in steps.names else steps.ndim - 1


def moved(steps: TensorDictBase, device: torch.device | str) -> TensorDictBase:
    """By default ``to`` waits for the current GPU only, which may not be that of the steps."""
    return steps.to(device, non_blocking=False)


def concatenate(pieces: Sequence[TensorDictBase], dim: int) -> TensorDict:
    """``torch.cat`` for packed steps. TensorDict's own fails on some stacks of Python objects."""
    tables, places, count = [StepTable.of(piece) for piece in pieces], [], 0
    first, forms = tables[0], tables[0].forms()
    for table, piece in zip(tables, pieces, strict=True):
        table.conform(forms)
        places.append(torch.arange(count, count + table.count).view(piece.batch_size))
        count += table.count
    tensors = {key: torch.cat([table.tensors[key] for table in tables]) for key in first.tensors}
    objects = {
        key: [item for table in tables for item in table.objects[key]] for key in first.objects
    }
    joined, order = StepTable(count, tensors, objects, first.tails), torch.cat(places, dim)
    return joined.rows(order.reshape(-1)).steps(tuple(order.shape))


def dump_table(table: StepTable, *, merge: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A JSON header and named tensors. With ``merge``, equal elements are looked for first."""
    tensors: dict[str, Tensor] = {}
    leaves, dims = dict(table.tensors), []
    entries: dict[Key, dict[str, object]] = {key: {"key": list(key)} for key in leaves}
    for number, keys in enumerate(table.store_groups()):
        elements = table.stack(keys, 0)
        store, index = store_and_index(deduplicate(elements) if merge else elements)
        store, index = store.trim(index)
        tensors[f"store.{number}.values"] = store.values
        tensors[f"store.{number}.offsets"] = store.offsets
        dims.append(store.dim)
        for key, element_numbers in zip(keys, index, strict=True):
            leaves[key], entries[key]["store"] = element_numbers, number
    tensors |= {f"leaf.{number}": leaf for number, leaf in enumerate(leaves.values())}
    for key, items in table.objects.items():
        _require_json(key, items)
        entries[key] = {"key": list(key), "objects": items}
    tails = [[list(path), list(tail)] for path, tail in table.tails.items()]
    header = {"count": table.count, "leaves": [*entries.values()], "tails": tails, "dims": dims}
    return header, tensors


def load_table(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> StepTable:
    """Undo :func:`dump_table`. The indices are checked, as compiled loops will follow them."""
    stores = [
        Store(tensors[f"store.{number}.values"], tensors[f"store.{number}.offsets"], dim)
        for number, dim in enumerate(header["dims"])
    ]
    tails = {tuple(path): tuple(tail) for path, tail in header["tails"]}
    table = StepTable(header["count"], {}, {}, tails)
    for number, entry in enumerate(header["leaves"]):
        key = tuple(entry["key"])
        leaf = entry["objects"] if "objects" in entry else tensors[f"leaf.{number}"]
        if len(leaf) != table.count:
            raise ValueError(f"the entry {entry['key']} does not have a row for each step")
        if "objects" in entry:
            table.objects[key] = entry["objects"]
        elif "store" in entry:
            store = stores[entry["store"]]
            store.require_valid(leaf)
            table.tensors[key] = wrap(store, leaf.clone())
        else:
            table.tensors[key] = leaf
    return table


def _require_json(key: Key, items: list[object]) -> None:
    try:
        survives = json.loads(json.dumps(items)) == items
    except (TypeError, ValueError):
        survives = False
    if not survives:
        raise ValueError(
            f"The entry {'.'.join(key)!r} cannot be saved: files hold no pickles, so a Python "
            "object must be text, a number, or lists and dicts of these. If it is a PyG graph, "
            "pack the steps first, with GraphBatcher.pack or PackGraphs."
        )


def _form_of(tensor: Tensor) -> str:
    if isinstance(tensor, Ragged):
        element_shape = store_and_index(tensor)[0].element_shape
        return f"ragged {tensor.dtype} {[*tensor.shape[1:], *element_shape]}"
    return f"{tensor.dtype} {list(tensor.shape[1:])}"
