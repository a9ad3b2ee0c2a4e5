"""Whether a stored run and a call to ``train`` describe the same training."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from graphrl.errors import InputError
from graphrl.factories import parameters_of
from graphrl.runs.algorithm_section import is_same_algorithm
from graphrl.runs.train_config import INSTANCE_KEYS
from graphrl.specs.fields import as_array
from graphrl.specs.trees import leaves

Fingerprints = dict[str, str | None]

_MUST_AGREE = (
    "env",
    "env_args",
    "validation_args",
    "algorithm",
    "encoder",
    "heads",
    "readout",
    "seed",
    "validation_episodes",
    "normalize",
)


def require_same_settings(
    stored: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """A setting that the stored config lacks is newer than the run, which so had its default."""
    before, now, assumed = (
        dict(leaves({key: config[key] for key in _MUST_AGREE if key in config}))
        for config in (stored, current, defaults)
    )
    for name in INSTANCE_KEYS:  # their fingerprints say whether they are the same
        if (stored.get(name) is None) != (current[name] is None):
            had = "without" if stored.get(name) is None else "with"
            raise InputError(
                f"The run was trained {had} {name}, so it must go on {had} them. To change that, "
                "start a new run with this one as init."
            )
    were_fixed, are_fixed = sorted(stored.get("fixed") or ()), sorted(current.get("fixed") or ())
    if were_fixed != are_fixed:  # here too the fingerprints compare the policies
        raise InputError(
            f"The run had the fixed groups {were_fixed}, so it cannot go on with {are_fixed}. To "
            "change that, start a new run with this one as init."
        )
    if is_same_algorithm(stored["algorithm"], current["algorithm"]):
        before["algorithm", "name"] = now["algorithm", "name"]
    # The name comes first, as another algorithm also has other settings.
    for key in [("algorithm", "name"), *sorted(before.keys() | now.keys())]:
        old = before.get(key, assumed.get(key))
        if old != now.get(key):
            raise InputError(
                f"The run has {'.'.join(key)}={old}, so it cannot go on with {now.get(key)}."
            )


def fingerprints_of(name: str, source: object) -> Fingerprints:
    """A digest of a class, a function or data, and of each argument that a ``partial`` gives it.

    It is None for a part that cannot be told from another, such as a lambda.
    """
    if not isinstance(source, functools.partial):
        return {name: _digest(source)}
    parameters = parameters_of(source)
    labels = [*parameters, *map(str, range(len(source.args)))]
    given = dict(zip(labels, source.args, strict=False)) | source.keywords
    prints = fingerprints_of(name, source.func)
    for key, value in given.items():
        digest = _digest(value)
        if digest is None or key not in parameters or digest != _digest(parameters[key].default):
            prints[f"{name}.{key}"] = digest
    return prints


def warn_of_other_networks(stored: Fingerprints | None, given: Fingerprints) -> None:
    """The weights may fit another layer, such as one with another aggregation."""
    for name, new in given.items():
        old = (stored or {}).get(name)
        if old and new and old != new:
            warnings.warn(f"The run was trained with another {name} than this one.", stacklevel=3)


def require_same_fingerprints(stored: Fingerprints | None, current: Fingerprints) -> None:
    """``stored`` is None for a run that recorded none."""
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
