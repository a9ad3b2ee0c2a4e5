"""Digests of the code and data that a config cannot name."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import warnings

import networkx as nx
import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from graphrl.errors import InputError
from graphrl.runs.train_config import INSTANCE_KEYS
from graphrl.settings import parameters_of
from graphrl.specs.fields import as_array

Fingerprints = dict[str, str | None]


def fingerprints_of(name: str, source: object) -> Fingerprints:
    """A digest of a class, a function or data, and of each argument that a ``partial`` gives it.

    It is None for a part that cannot be told from another, such as a lambda.
    """
    if not isinstance(source, functools.partial):
        return {name: _digest(source)}
    parameters = parameters_of(source)
    labels = [*parameters, *map(str, range(len(source.args)))]
    arguments = dict(zip(labels, source.args, strict=False)) | source.keywords
    prints = fingerprints_of(name, source.func)
    for key, value in arguments.items():
        digest = _digest(value)
        if digest is None or key not in parameters or digest != _digest(parameters[key].default):
            prints[f"{name}.{key}"] = digest
    return prints


def warn_of_other_networks(stored: Fingerprints | None, current: Fingerprints) -> None:
    """The weights may fit another layer, such as one with another aggregation."""
    for name, new in current.items():
        old = (stored or {}).get(name)
        if old and new and old != new:
            warnings.warn(f"The run was trained with another {name} than this one.", stacklevel=3)


def require_same_fingerprints(stored: Fingerprints | None, current: Fingerprints) -> None:
    """With None for ``stored``, nothing can be compared."""
    stored = dict.fromkeys(current) if stored is None else stored
    unknown = []
    for name in sorted(stored.keys() | current.keys()):
        old, new = stored.get(name, ""), current.get(name, "")
        if old is None or new is None:
            unknown.append(name)
        elif old != new and not _is_part_of(name, unknown):
            other = "other" if name in INSTANCE_KEYS else "another"
            raise InputError(f"The run was trained with {other} {name}, so it cannot go on.")
    if unknown:
        warnings.warn(
            f"{', '.join(unknown)} cannot be compared with what the run was trained with. It goes "
            "on, so make sure that they are the same.",
            stacklevel=2,
        )


def _is_part_of(name: str, parents: list[str]) -> bool:
    return any(name.startswith(f"{parent}.") for parent in parents)


def _digest(value: object) -> str | None:
    try:
        text = json.dumps(value, default=_as_json, sort_keys=True)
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
