"""A ``StepTable`` as the header and the tensors of a file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphrl.ragged.store import Store
from graphrl.ragged.tensor import deduplicate, store_and_index, wrap
from graphrl.specs.fields import Key
from graphrl.storage.step_table import StepTable


def dump_table(table: StepTable, *, merge: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A JSON header and named tensors. With ``merge``, equal elements are looked for first."""
    tensors: dict[str, Tensor] = {}
    leaves, dims = dict(table.leaves), []
    entries: dict[Key, dict[str, Any]] = {key: {"key": list(key)} for key in leaves}
    for number, keys in enumerate(table.twins()):
        joined: Any = torch.stack([leaves[key] for key in keys])
        store, index = store_and_index(deduplicate(joined) if merge else joined)
        store, index = store.trim(index)
        tensors[f"store.{number}.values"] = store.values
        tensors[f"store.{number}.offsets"] = store.offsets
        dims.append(store.dim)
        for key, own in zip(keys, index, strict=True):
            leaves[key], entries[key]["store"] = own, number
    for number, (key, leaf) in enumerate(leaves.items()):
        if isinstance(leaf, list):
            entries[key]["objects"] = _as_json(key, leaf)
        else:
            tensors[f"leaf.{number}"] = leaf
    tails = [[list(path), list(tail)] for path, tail in table.tails.items()]
    header = {"count": table.count, "leaves": [*entries.values()], "tails": tails, "dims": dims}
    return header, tensors


def _as_json(key: Key, items: list[Any]) -> list[Any]:
    try:
        if json.loads(json.dumps(items)) == items:
            return items
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"The entry {'.'.join(key)!r} cannot be saved: files hold no pickles, so a Python object "
        "must be text, a number, or lists and dicts of these. If it is a PyG graph, pack the steps "
        "first, with GraphBatcher.pack or PackGraphs."
    )


def load_table(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> StepTable:
    stores = [
        Store(tensors[f"store.{number}.values"], tensors[f"store.{number}.offsets"], dim)
        for number, dim in enumerate(header["dims"])
    ]
    for store in stores:
        if store.offsets[0] or store.offsets[-1] != store.rows or (store.offsets.diff() < 0).any():
            raise ValueError("its offsets do not fit its values")
    leaves = {}
    for number, entry in enumerate(header["leaves"]):
        leaf = entry["objects"] if "objects" in entry else tensors[f"leaf.{number}"]
        if len(leaf) != header["count"]:
            raise ValueError(f"the entry {entry['key']} does not have a row for each step")
        if "store" in entry:
            store = stores[entry["store"]]
            if ((leaf < 0) | (leaf >= store.count)).any():
                raise ValueError(f"the entry {entry['key']} points outside its store")
            leaf = wrap(store, leaf.clone())
        leaves[tuple(entry["key"])] = leaf
    tails = {tuple(path): tuple(tail) for path, tail in header["tails"]}
    return StepTable(header["count"], leaves, tails)
