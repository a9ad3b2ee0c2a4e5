"""What torch's operations mean for elements of varying length, or what to use in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from graphrl.ragged.store import Store

POINTWISE = {
    *("add", "sub", "mul", "div", "pow", "__rsub__", "__rdiv__", "__rtruediv__", "__pow__"),
    *("neg", "abs", "sign", "sqrt", "square", "reciprocal", "exp", "log", "log1p", "tanh"),
    *("clamp", "clamp_min", "clamp_max", "clip"),
}
"""The operations that treat each value alone, by the names that torch reports."""
NO_RUNNING_MEAN = (
    "VecNormV2 keeps a mean for each row, and the rows vary. Use ObservationNorm with init_stats "
    "or, on a vectorized env, pass reduce_batch_dims=True."
)

# What to use in place of an operation that a Ragged cannot do, by the names that torch reports.
_ADVICE = {
    ("copy_", "__setitem__"): (
        "Its elements do not fit into a dense tensor. Tensordict can save a Ragged only inside a "
        "graph. For a PerNode or PerEdge action or an action_value, use GraphStorage or "
        "save_rollout, or exclude() it. To write packed steps into other steps, pack those too."
    ),
    ("element_size", "data_ptr", "untyped_storage", "stride", "view(dtype)"): (
        "It is not one block of memory, as the result of concat() is. For a Ragged outside the "
        "graph, such as a PerNode action, pass consolidate=False to ParallelEnv."
    ),
    ("lerp_",): NO_RUNNING_MEAN,
    ("_nested_view_from_buffer",): "Call split_trajectories without as_nested.",
    ("numpy", "tolist", "item", "__array__", "__bool__", "__float__", "__int__"): (
        "Its elements differ in length. Convert the result of concat() or to_list()."
    ),
    ("requires_grad_", "backward", "register_hook", "retain_grad"): (
        "It has no gradients. Take them on the result of concat(), or of a GraphBatcher."
    ),
}
_GENERAL_ADVICE = "Compute on the result of concat(), or of a GraphBatcher."


def refuse(operation: str) -> NoReturn:
    advice = next((text for names, text in _ADVICE.items() if operation in names), _GENERAL_ADVICE)
    raise NotImplementedError(f"A Ragged tensor does not support {operation}. {advice}")


class Elements(NamedTuple):
    """The content of a ``Ragged``. Neither part may be changed."""

    store: Store
    numbers: Tensor

    def copied(self) -> Store:
        """A copy of each element, in row-major order."""
        return self.store.select(self.numbers.reshape(-1))


def merge(items: Sequence[Elements]) -> tuple[Store, list[Tensor]]:
    """One store for all ``items``, and the index of each into it."""
    indices = [item.numbers for item in items]
    users: dict[Store, list[int]] = {}
    for place, item in enumerate(items):
        users.setdefault(item.store, []).append(place)
    if len(users) == 1:
        return items[0].store, indices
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


def equal(left: Elements, right: Elements) -> Tensor:
    """Whether each pair of elements has the same length and values."""
    # Each distinct pair is compared once, as many steps may share one graph.
    count = max(right.store.count, 1)
    pairs, places = torch.unique(left.numbers * count + right.numbers, return_inverse=True)
    if left.store.element_shape != right.store.element_shape:
        return torch.zeros_like(places, dtype=torch.bool)
    lefts, rights = pairs // count, pairs % count
    same = left.store.lengths(lefts) == right.store.lengths(rights)
    candidates = same.nonzero()[:, 0]
    for chunk in left.store.chunks(lefts[candidates]):
        some = candidates[chunk]
        ours, theirs = left.store.select(lefts[some]), right.store.select(rights[some])
        same[some] = ~ours.any_per_element(ours.values != theirs.values)
    return same[places]


def pointwise(
    func: Callable[..., Tensor], args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Store, Tensor]:
    """One of ``POINTWISE``. A plain operand has a value for each column, or one for all."""
    first, *others = (item for item in (*args, *kwargs.values()) if isinstance(item, Elements))
    if others:
        store = first.copied()
        index = torch.arange(store.count, device=store.offsets.device).view(first.numbers.shape)
    else:  # an element that many steps share stays shared
        store, index = first.store.trim(first.numbers)

    def per_row(operand: object) -> object:
        if operand is first:
            return store.values
        if isinstance(operand, Elements):
            other = operand.copied()
            if operand.numbers.shape != index.shape or not other.offsets.equal(store.offsets):
                raise ValueError("The elements of two Ragged tensors differ in length.")
            return other.values
        if isinstance(operand, Tensor):
            columns = store.values.ndim - store.dim - 1
            if operand.shape[: max(operand.ndim - columns, 0)].numel() != 1:
                raise ValueError(
                    f"A tensor of shape {list(operand.shape)} does not fit elements of shape "
                    f"{list(store.element_shape)}. Give a value for each column, or one for all."
                )
        return operand

    values = func(*map(per_row, args), **{name: per_row(item) for name, item in kwargs.items()})
    if values.requires_grad:
        refuse("backward")
    values = values.reshape(values.shape[values.ndim - store.values.ndim :])
    return Store(values, store.offsets, store.dim), index.clone()
