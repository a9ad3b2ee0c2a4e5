"""Encode each distinct graph once. Graphs and weights are compared by value, so none is stale."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphrl.batching.collate import shift_references
from graphrl.modules.gnn.embedding import States
from graphrl.modules.gnn.fused import is_transformed
from graphrl.modules.gnn.inputs import Inputs
from graphrl.modules.probing import batch_dependence
from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Store
from graphrl.specs.fields import Field, Key, Owner

Contents = dict[Key | str, Store]
"""An element for each graph: of each field, and of empty rows that count the nodes of each type."""


class _Settings(NamedTuple):
    """All that some modules hold: their numbers and flags, and a copy of their tensors."""

    plain: list[Any]
    weights: Tensor

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> _Settings:
        plain: list[Any] = []
        tensors = []
        for module in modules:
            plain += [id(module), *module._forward_hooks, *module._forward_pre_hooks]
            for holder in (vars(module), module._parameters, module._buffers):
                for value in holder.values():
                    if type(value) in (bool, int, float, str):
                        plain.append(value)
                    elif type(value) is not dict and isinstance(value, Tensor):
                        tensors.append(value)
        device = tensors[0].device
        plain += [device, tensors[0].dtype]
        return cls(plain, torch.cat([tensor.flatten().to(device) for tensor in tensors]))

    def equals(self, other: _Settings) -> bool:
        return self.plain == other.plain and torch.equal(self.weights, other.weights)


class _Encoded(NamedTuple):
    contents: Contents
    states: dict[str, Store]
    settings: _Settings | None


class EncodeOnce:
    """Shares embeddings among equal graphs. Without gradients, it keeps those of the last call."""

    def __init__(self, keys: Collection[Key]) -> None:
        self._keys = keys
        self._last: _Encoded | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodeOnce, (self._keys,)

    def __call__(
        self, graphs: Inputs, encode: Callable[[Inputs], States], modules: list[nn.Module]
    ) -> States:
        """``encode(graphs)``, which reads only the edges, our fields and these ``modules``."""
        fields = [f for f in graphs.schema.fields if f.key in self._keys or f.role == "edge_index"]
        if not _may_share(graphs, fields, modules) or (segments := graphs.find_segments()) is None:
            return encode(graphs)
        keeps = not (torch.is_grad_enabled() or torch.is_autocast_enabled(_device_type(segments)))
        settings, last = _Settings.of(modules) if keeps else None, self._last
        contents = _contents(graphs, fields, segments)
        if not (settings and last and settings.equals(last.settings) and _alike(last, contents)):
            last = None
        known = 0 if last is None else next(iter(last.contents.values())).count
        if last is not None:
            contents = {key: Store.join([last.contents[key], own]) for key, own in contents.items()}
        distinct, places = _first_copies(contents)[known:].unique(return_inverse=True)
        old, new = distinct[distinct < known], distinct[distinct >= known]
        pieces = [] if last is None else [{n: own.select(old) for n, own in last.states.items()}]
        if len(new):
            fresh = _as_inputs(graphs, fields, contents, new)
            assert fresh.segments is not None
            ptr = {name: fresh.segments[name].ptr for name in graphs.sizes}
            pieces.append({name: Store(own, ptr[name], 0) for name, own in encode(fresh).items()})
        states = {name: Store.join([piece[name] for piece in pieces]) for name in graphs.sizes}
        if keeps:
            kept = {key: own.select(distinct) for key, own in contents.items()}
            self._last = _Encoded(kept, states, settings)
        return {name: own.gather(places, segments[name]) for name, own in states.items()}


def _device_type(segments: Mapping[Owner, Segments]) -> str:
    return next(iter(segments.values())).ptr.device.type


def _may_share(graphs: Inputs, fields: list[Field], modules: list[nn.Module]) -> bool:
    """Not if equal graphs can have different outputs, or need derivatives of their own."""
    if is_transformed() or not graphs.count:
        return False
    if any(graphs.values[field.key].requires_grad for field in fields):
        return False
    return not any(
        vars(module).get("_explain") or (module.training and batch_dependence(module))
        for module in modules
    )


def _alike(last: _Encoded, contents: Contents) -> bool:
    pairs = ((last.contents[key].values, own.values) for key, own in contents.items())
    return all(old.dtype == new.dtype for old, new in pairs)


def _contents(graphs: Inputs, fields: list[Field], segments: Mapping[Owner, Segments]) -> Contents:
    contents: Contents = {}
    for name, size in graphs.sizes.items():
        contents[name] = Store(segments[name].ptr.new_empty(size, 0), segments[name].ptr, 0)
    for field in fields:
        rows = graphs.values[field.key]
        if field.role == "edge_index" or field.target is not None:
            rows = rows.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
            shift_references(field, rows, segments, back=True)
        if field.role == "context":
            contents[field.key] = Store(rows, torch.arange(len(rows) + 1, device=rows.device), 0)
        else:
            contents[field.key] = Store(rows, segments[field.owner].ptr, field.dim)
    return contents


def _first_copies(contents: Contents) -> Tensor:
    """For each graph, the first that equals it in everything."""
    by_field = torch.stack([store.first_copies() for store in contents.values()], 1)
    one_row_each = torch.arange(len(by_field) + 1, device=by_field.device)
    return Store(by_field, one_row_each, 0).first_copies()


def _as_inputs(graphs: Inputs, fields: list[Field], contents: Contents, index: Tensor) -> Inputs:
    schema = graphs.schema
    counted: dict[Owner, Key | str] = {name: name for name in schema.nodes}
    counted |= {edge_type: field.key for edge_type, field in schema.edge_index.items()}
    segments = {owner: Segments(contents[key].lengths(index)) for owner, key in counted.items()}
    values = {field.key: contents[field.key].select(index).values for field in fields}
    for field in fields:
        shift_references(field, values[field.key], segments)
    return Inputs.of_rows(schema, values, segments)
