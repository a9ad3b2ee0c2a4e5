"""Digests of data and code, by which they are known again without being stored."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable

import networkx as nx
import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from graphrl.specs.fields import as_array


def digest(value: object) -> str | None:
    """None for a value that cannot be told from another, such as a lambda or a user's object.

    Runs store these, so the digest of a value must never change.
    """
    return _digest(value, _as_json)


def digest_of_state(value: object) -> str | None:
    """As :func:`digest`, where an object goes by its attributes as they are now."""

    def as_json(part: object) -> object:
        try:
            return _as_json(part)
        except TypeError:
            return sorted(part) if isinstance(part, set | frozenset) else vars(part)

    return _digest(value, as_json)


def _digest(value: object, as_json: Callable[[object], object]) -> str | None:
    try:
        text = json.dumps(value, default=as_json, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
