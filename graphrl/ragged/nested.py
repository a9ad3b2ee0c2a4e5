"""Between a ``Store`` and torch's jagged nested tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Store


def as_nested(store: Store) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        store.values, store.offsets, jagged_dim=store.dim + 1
    )


def copy_of_nested(nested: Any) -> Store:
    if getattr(nested, "layout", None) is not torch.jagged:
        raise TypeError(
            "Expected a nested tensor with layout=torch.jagged. For any other list of tensors, "
            "use Ragged.from_list."
        )
    dim = [isinstance(size, torch.SymInt) for size in nested.shape].index(True) - 1
    offsets, lengths = nested.offsets().long(), nested.lengths()
    # With lengths, as after narrow, the values have gaps.
    elements = Segments(offsets.diff() if lengths is None else lengths.long())
    values = nested.values().detach().index_select(dim, elements.rows(offsets[:-1]))
    return Store(values, elements.ptr, dim)
