"""Digests of data and code, by which they are known again without being stored."""

from __future__ import annotations

import functools
import hashlib
import inspect
import io
import json
import os
import pickle
from typing import Any

import networkx as nx
import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from graphrl.specs.fields import as_array


def digest(value: object) -> str | None:
    """None for a value that cannot be told from another, such as a lambda or a user's object.

    Runs store these, so the digest of a value must never change.
    """
    try:
        text = json.dumps(value, default=_as_json, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_of_state(value: object) -> str | None:
    """That of an instance, whose objects go by their attributes. None if they cannot be read."""
    written = io.BytesIO()
    try:
        _StatePickler(written).dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError):
        return None
    return hashlib.sha256(written.getvalue()).hexdigest()[:16]


class _StatePickler(pickle.Pickler):
    """Writes equal values as equal bytes, wherever they lie and whatever they have cached."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # else the bytes would show which values are one object
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> object:
        if value is None or isinstance(
            value, int | float | str | bytes | list | tuple | dict | type
        ):
            return None
        if isinstance(value, Tensor | np.ndarray | nx.Graph | Data | HeteroData):
            return value.tolist() if _holds_objects(value) else _as_json(value)
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if id(value) in self._places:  # objects may refer to each other
            return self._places[id(value)]
        if isinstance(value, functools.partial) or not hasattr(value, "__dict__"):
            return None
        self._places[id(value)] = len(self._places)
        if inspect.isfunction(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, value.__defaults__, cells
        return type(value).__qualname__, [
            (name, part)
            for name, part in vars(value).items()
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
        ]


def _holds_objects(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _as_json(value: object) -> object:
    if isinstance(value, Tensor):
        value = as_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, nx.Graph):
        return [value.graph, list(value.nodes(data=True)), list(value.edges(data=True))]
    if isinstance(value, Data | HeteroData):
        return list(value.to_dict().items())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isclass(value):
        return value.__qualname__
    if inspect.isfunction(value) and value.__name__ != "<lambda>" and not value.__closure__:
        return value.__qualname__
    raise TypeError(f"{type(value).__name__} has no digest.")
