"""Encode each distinct graph once. Graphs and weights are compared by value, so none is stale."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphrl.batching.collate import shift_references
from graphrl.policy.gnn.embedding import States
from graphrl.policy.gnn.fused import is_transformed
from graphrl.policy.gnn.inputs import Inputs
from graphrl.policy.probing import is_watched
from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Store
from graphrl.specs.fields import Field, Key, Owner, as_array

Content = tuple[Any, ...]
"""One graph's node counts, and the bytes of its fields."""


_SCALARS = (int, float, str, np.generic)


def _is_from_library(code: object) -> bool:
    package = str(getattr(code, "__module__", None)).partition(".")[0]
    return package in ("torch", "torch_geometric", "graphrl")


def _random_state(device: torch.device) -> Tensor:
    module = torch.get_device_module(device)
    return (
        module.get_rng_state(device) if hasattr(module, "get_rng_state") else torch.get_rng_state()
    )


class _Settings(NamedTuple):
    """All that some modules hold: numbers, flags, functions, and a copy of their tensors."""

    plain: list[Any]
    weights: Tensor

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> _Settings | None:
        """None if they run a user's code, whose result may depend on anything."""
        plain: list[Any] = []
        tensors = []
        for module in modules:
            if is_watched(module) or not _is_from_library(type(module)):
                return None
            plain.append(id(module))
            for holder in (vars(module), module._parameters, module._buffers):
                for value in holder.values():
                    if isinstance(value, dict):  # the most common, and quickest to rule out
                        continue
                    if isinstance(value, _SCALARS):
                        plain.append(value)
                    elif isinstance(value, Tensor):
                        tensors.append(value)
                    elif callable(value):
                        if not _is_from_library(value):
                            return None
                        plain.append(value)
        device = tensors[0].device
        plain += [device, tensors[0].dtype]
        return cls(plain, torch.cat([tensor.flatten().to(device) for tensor in tensors]))

    def equals(self, other: _Settings) -> bool:
        return self.plain == other.plain and torch.equal(self.weights, other.weights)


class EncodeOnce:
    """Shares embeddings among equal graphs. Without gradients, it keeps those of the last call."""

    def __init__(self, keys: Collection[Key]) -> None:
        self._keys = keys
        self._last: tuple[_Settings, dict[Content, States]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodeOnce, (self._keys,)

    def __call__(
        self, graphs: Inputs, encode: Callable[[Inputs], States], modules: list[nn.Module]
    ) -> States:
        """``encode(graphs)``, which reads only the edges, our fields and these ``modules``."""
        fields = [f for f in graphs.schema.fields if f.key in self._keys or f.role == "edge_index"]
        needs_own_gradients = any(graphs.values[field.key].requires_grad for field in fields)
        if is_transformed() or needs_own_gradients or not graphs.count:
            return encode(graphs)
        if (segments := graphs.find_segments()) is None:
            return encode(graphs)
        stores = {field.key: _by_graph(graphs, field, segments) for field in fields}
        contents = _contents([segments[name] for name in graphs.sizes], stores.values())
        device = next(iter(segments.values())).ptr.device
        keeps = not (torch.is_grad_enabled() or torch.is_autocast_enabled(device.type))
        settings = _Settings.of(modules) if keeps else None
        known = self._recall(settings, contents)
        new = {content: number for number, content in enumerate(contents) if content not in known}
        if new:
            fresh, sizes = _select(graphs, fields, stores, segments, list(new.values()))
            before, encoded = _random_state(device), encode(fresh)
            if not torch.equal(before, _random_state(device)):  # each graph needs its own noise
                return encode(graphs)
            split = {name: own.split(sizes[name]) for name, own in encoded.items()}
            for number, content in enumerate(new):
                known[content] = {name: own[number] for name, own in split.items()}
        if settings is not None:
            self._last = settings, known
        in_order = [known[content] for content in contents]
        return {name: torch.cat([own[name] for own in in_order]) for name in graphs.sizes}

    def _recall(self, settings: _Settings | None, contents: list[Content]) -> dict[Content, States]:
        """The embeddings that the last call kept of these graphs, if it had the same settings."""
        if settings is None or self._last is None:
            return {}
        last_settings, kept = self._last
        if not settings.equals(last_settings):
            return {}
        return {content: kept[content] for content in contents if content in kept}


def _by_graph(graphs: Inputs, field: Field, segments: Mapping[Owner, Segments]) -> Store:
    """A field with an element for each graph, whose nodes are counted from its own first."""
    rows = graphs.values[field.key]
    if field.role == "edge_index" or field.target is not None:
        rows = rows.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        shift_references(field, rows, segments, back=True)
    if field.role == "context":
        return Store(rows, torch.arange(graphs.count + 1, device=rows.device), 0)
    return Store(rows, segments[field.owner].ptr, field.dim)


def _contents(nodes: list[Segments], stores: Iterable[Store]) -> list[Content]:
    columns: list[list[Any]] = [own.lengths.tolist() for own in nodes]
    for store in stores:
        array, bounds = as_array(store.values), list(pairwise(store.offsets.tolist()))
        columns.append([array.dtype] * len(bounds))
        for line in array if store.dim else [array]:
            columns.append([line[start:end].tobytes() for start, end in bounds])
    return list(zip(*columns, strict=True))


def _select(
    graphs: Inputs,
    fields: list[Field],
    stores: Mapping[Key, Store],
    segments: Mapping[Owner, Segments],
    numbers: list[int],
) -> tuple[Inputs, dict[str, list[int]]]:
    """Some of the graphs, and how many nodes of each type they have."""
    index = next(iter(segments.values())).ptr.new_tensor(numbers)
    chosen = {owner: Segments(own.lengths[index]) for owner, own in segments.items()}
    values = {field.key: stores[field.key].select(index).values for field in fields}
    for field in fields:
        shift_references(field, values[field.key], chosen)
    sizes = {name: chosen[name].lengths.tolist() for name in graphs.sizes}
    return Inputs.of_rows(graphs.schema, values, chosen), sizes
