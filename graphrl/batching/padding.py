"""Between ``Ragged`` leaves and tensors of a fixed size with masks."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.errors import InputError, MissingFieldError
from graphrl.ragged.stacks import graph_name
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.fields import GraphSchema, Key, Owner, as_key

MASKS = "masks"

Limit = int | Mapping[Any, int]
"""The most rows of every node or edge type, or of each by its name."""
Limits = dict[Owner, int]


def limits_by_type(schema: GraphSchema, max_nodes: Limit, max_edges: Limit) -> Limits:
    limits: Limits = {}
    for name, argument, types in (
        ("max_nodes", max_nodes, schema.nodes),
        ("max_edges", max_edges, schema.edges),
    ):
        by_type = argument if isinstance(argument, Mapping) else dict.fromkeys(types, argument)
        if by_type.keys() != types.keys():
            raise InputError(f"{name} needs the keys {list(types)}, got {list(by_type)}.")
        if not all(isinstance(limit, Integral) and limit > 0 for limit in by_type.values()):
            raise InputError(f"{name} must be a positive int, or a dict of them; got {argument!r}.")
        limits |= {row_type: int(by_type[row_type]) for row_type in types}
    return limits


def mask_name(schema: GraphSchema, row_type: Owner) -> str:
    """``"node"`` or ``"edge"``. In a heterogeneous graph, the name of the type's entry."""
    if isinstance(row_type, tuple):
        return "__".join(row_type) if schema.heterogeneous else "edge"
    return str(row_type)


def pad_graphs(
    schema: GraphSchema, columns: Mapping[Key, Tensor], limits: Limits
) -> tuple[dict[Key, Tensor], dict[str, Tensor]]:
    """The padded fields, and the mask of each type. The padding obeys the spec."""
    fields, masks = dict(columns), {}
    for field in schema.fields:
        if isinstance(column := columns[field.key], Ragged):
            name = mask_name(schema, field.owner)
            if name not in masks:
                noun = "nodes" if field.role == "node" else "edges"
                rows = f"{field.owner!r} {noun}" if schema.heterogeneous else noun
                masks[name] = _mask_of(column, limits[field.owner], rows, f"max_{noun}")
            fields[field.key] = _pad(column, masks[name], torch.from_numpy(field.blank()))
    return fields, masks


def unpad_graphs(
    schema: GraphSchema, fields: Mapping[Key, Tensor], masks: Mapping[str, Tensor]
) -> dict[Key, Tensor]:
    """Undo :func:`pad_graphs`."""
    columns = dict(fields)
    for field in schema.fields:
        if field.role != "context":
            mask = masks[mask_name(schema, field.owner)]
            columns[field.key] = _unpad(fields[field.key], mask, field.dim, field.label)
    return columns


def pad_steps(steps: TensorDictBase, schema: GraphSchema, key: Key, limits: Limits) -> None:
    """Pad packed steps in place, but for ``"next"``."""
    if MASKS in steps.keys():
        raise InputError(f"The steps have an entry {MASKS!r} already. Are they padded?")
    columns = {field.key: steps[*key, *field.key] for field in schema.fields}
    fields, masks = pad_graphs(schema, columns, limits)
    steps.update({key: fields, (MASKS, *key): masks})
    for name, leaf in list(steps.exclude("next").items(True, True)):
        if isinstance(leaf, Ragged):  # such as a PerNode action, or agents without slots
            label = repr(".".join(as_key(name)))
            if store_and_index(leaf)[0].dim:
                raise InputError(
                    f"{label} cannot be padded, as its first axis is not the ragged one."
                )
            limit = max(limits.values())  # nothing says which type its rows are of
            mask = _mask_of(leaf, limit, f"rows of {label}", "the largest limit")
            steps[MASKS, name] = mask
            steps[name] = _pad(leaf, mask, torch.zeros(()))


def unpad_steps(steps: TensorDictBase, schema: GraphSchema, key: Key) -> None:
    """Undo :func:`pad_steps`, in place."""
    names = {mask_name(schema, row_type) for row_type in schema.row_types}
    wanted = [(MASKS, *key, name) for name in sorted(names)]
    for entry in wanted + [(*key, *field.key) for field in schema.fields]:
        if steps.get(entry, None) is None:
            raise MissingFieldError(f"Padded steps need the entry {entry}, as to_padded writes it.")
    fields = {field.key: steps[*key, *field.key] for field in schema.fields}
    masks = {name: steps[MASKS, *key, name] for name in names}
    steps.update({key: unpad_graphs(schema, fields, masks)})
    for name, mask in steps.exclude(*wanted).pop(MASKS).items(True, True):
        if steps.get(name, None) is not None:
            steps[name] = _unpad(steps[name], mask, 0, repr(name))
    del steps[MASKS]


def _mask_of(ragged: Ragged, limit: int, rows: str, argument: str) -> Tensor:
    lengths = ragged.lengths()
    if (lengths > limit).any():
        graph = graph_name(int(lengths.argmax()), lengths.shape)
        who = f"Graph {graph}" if lengths.numel() > 1 else "The graph"
        raise InputError(f"{who} has {int(lengths.max())} {rows}, and {argument} is {limit}.")
    return torch.arange(limit, device=lengths.device) < lengths.unsqueeze(-1)


def _pad(ragged: Ragged, mask: Tensor, blank: Tensor) -> Tensor:
    dim = store_and_index(ragged)[0].dim
    rows = ragged.concat().movedim(dim, 0)
    padded = blank.to(rows).expand(*mask.shape, *rows.shape[1:]).clone()
    padded[mask] = rows
    return padded.movedim(ragged.ndim, ragged.ndim + dim).contiguous()


def _unpad(padded: Tensor, mask: Tensor, dim: int, label: str) -> Ragged:
    mask, axes = mask.bool(), mask.ndim - 1
    rows = padded.detach().movedim(axes + dim, axes) if padded.ndim > axes + dim else padded
    if rows.shape[: mask.ndim] != mask.shape:
        raise InputError(
            f"{label} has shape {list(padded.shape)}, and its mask {list(mask.shape)}."
        )
    if (mask[..., 1:] & ~mask[..., :-1]).any():  # dropping a row would renumber the later ones
        raise InputError(f"{label} has a mask with gaps. The real rows must come first.")
    values = rows[mask].movedim(0, dim).contiguous()
    return wrap(Store.from_lengths(values, mask.sum(-1).reshape(-1), dim)).reshape(mask.shape[:-1])
