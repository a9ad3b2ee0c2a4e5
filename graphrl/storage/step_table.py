"""Packed steps as a flat set of columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from graphrl.ragged.stacks import as_ragged
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.fields import Key


@dataclass
class StepTable:
    """The leaves of some steps, each with one row per step.

    Attributes:
        leaves: a tensor, a ``Ragged``, or a list of Python objects.
        tails: for each nested TensorDict, the axes of its batch size beyond the steps'.
    """

    count: int
    leaves: dict[Key, Any]
    tails: dict[Key, tuple[int, ...]]

    @classmethod
    def of(cls, packed: TensorDictBase) -> StepTable:
        out = cls(packed.batch_size.numel(), {}, {})
        out._add(packed, (), packed.ndim)
        return out

    def _add(self, td: TensorDictBase, path: Key, ndim: int) -> None:
        self.tails[path] = tuple(td.batch_size[ndim:])
        for name, value in td.items():
            key = (*path, name)
            if is_non_tensor(value):
                self.leaves[key] = _objects(value, ndim)
            elif isinstance(value, TensorDictBase):
                self._add(value, key, ndim)
            else:
                self.leaves[key] = value.detach().reshape(self.count, *value.shape[ndim:])

    def steps(self, batch_size: tuple[int, ...], device: torch.device | None = None) -> TensorDict:
        """Undo :meth:`of`."""
        entries: dict[Key, dict[str, Any]] = {path: {} for path in self.tails}
        for key, leaf in self.leaves.items():
            if isinstance(leaf, list):
                leaf = _stacked(leaf, batch_size)
            elif len(batch_size) != 1:
                leaf = leaf.reshape((*batch_size, *leaf.shape[1:]))
            entries[key[:-1]][key[-1]] = leaf
        for path in sorted(self.tails, key=len, reverse=True):
            td = TensorDict(entries[path], (*batch_size, *self.tails[path]), device)
            if path:
                entries[path[:-1]][path[-1]] = td
        return td

    def rows(self, index: Tensor) -> StepTable:
        leaves = {
            key: [leaf[i] for i in index.tolist()] if isinstance(leaf, list) else leaf[index]
            for key, leaf in self.leaves.items()
        }
        return StepTable(len(index), leaves, self.tails)

    def twins(self) -> list[list[Key]]:
        """The ragged leaves, each with its counterpart under ``"next"``: they can share a store."""
        sets: dict[tuple[Key, str], list[Key]] = {}
        for key, leaf in sorted(self.leaves.items(), key=lambda item: item[0]):
            if isinstance(leaf, Ragged):
                current = key[1:] if key[0] == "next" else key
                sets.setdefault((current, form_of(leaf)), []).append(key)
        return list(sets.values())

    def forms(self) -> dict[Key, str]:
        return {key: form_of(leaf) for key, leaf in self.leaves.items()}

    def conform(self, expected: Mapping[Key, str]) -> None:
        """Make the leaves dense or ragged as ``expected``, and refuse any other difference."""
        found = self.forms()
        if found == expected:
            return
        for key in sorted(found.keys() | expected.keys()):
            other = _other_form(self.leaves.get(key))
            if other is not None and form_of(other) == expected.get(key):
                self.leaves[key] = other
            elif found.get(key) != expected.get(key):
                raise ValueError(
                    f"The entry {'.'.join(key)!r} is {found.get(key, 'missing')} in these steps, "
                    f"but {expected.get(key, 'missing')} in the stored ones. All steps must have "
                    "the same entries, so exclude() what only some have. Only graph fields and "
                    "Ragged ones may vary in size."
                )


def time_axis(steps: TensorDictBase) -> int:
    """The axis named ``"time"``, or else the last."""
    return steps.names.index("time") if "time" in steps.names else steps.ndim - 1


def concatenate(pieces: Sequence[TensorDictBase], dim: int) -> TensorDict:
    """``torch.cat`` for packed steps. TensorDict's own fails on some stacks of Python objects."""
    tables, places, count = [StepTable.of(piece) for piece in pieces], [], 0
    for table, piece in zip(tables, pieces, strict=True):
        table.conform(tables[0].forms())
        places.append(torch.arange(count, count + table.count).view(piece.batch_size))
        count += table.count
    leaves = {
        key: [item for table in tables for item in table.leaves[key]]
        if isinstance(leaf, list)
        else torch.cat([table.leaves[key] for table in tables])
        for key, leaf in tables[0].leaves.items()
    }
    joined, order = StepTable(count, leaves, tables[0].tails), torch.cat(places, dim)
    return joined.rows(order.reshape(-1)).steps(tuple(order.shape))


def _other_form(leaf: Any) -> Tensor | None:
    """Context is dense if it was packed with its spec, and else ragged."""
    if isinstance(leaf, Ragged):
        if leaf.ndim != 1 or store_and_index(leaf)[0].dim != 0:
            return None
        return torch.stack(leaf.to_list()) if len(leaf.lengths().unique()) == 1 else None
    if isinstance(leaf, Tensor) and leaf.ndim > 1:
        return as_ragged(leaf, 1, 0)
    return None


def form_of(leaf: Any) -> str:
    if isinstance(leaf, list):
        return "a Python object"
    if isinstance(leaf, Ragged):
        return f"ragged {leaf.dtype} {[*leaf.shape[1:], *store_and_index(leaf)[0].element_shape]}"
    return f"{leaf.dtype} {list(leaf.shape[1:])}"


def _objects(value: Any, ndim: int) -> list[Any]:
    if ndim:
        return [item for entry in value.unbind(0) for item in _objects(entry, ndim - 1)]
    return [value.data if isinstance(value, NonTensorData) else value.tolist()]


def _stacked(items: list[Any], batch_size: tuple[int, ...]) -> Any:
    if not batch_size or not items:
        return NonTensorData(items[0] if items else None, batch_size=batch_size)
    size = len(items) // batch_size[0]
    rows = (items[start : start + size] for start in range(0, len(items), size))
    return NonTensorStack(*(_stacked(row, batch_size[1:]) for row in rows))
