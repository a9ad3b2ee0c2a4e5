"""Check settings against a signature, with errors that name the key."""

from __future__ import annotations

import difflib
import math
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from graphrl.errors import InputError
from graphrl.factories import parameters_of


def require_known(name: Any, known: Collection[str], what: str) -> None:
    if name not in list(known):
        close = difflib.get_close_matches(str(name), list(known), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
        raise InputError(f"Unknown {what} {name!r}. {hint}")


def checked(target: Callable[..., Any], given: Any, section: str) -> dict[str, Any]:
    """``given`` as keyword arguments of ``target``, converted to its annotated types."""
    if not isinstance(given, Mapping):
        raise InputError(f"{section or 'The config'} must be a mapping of keys, got {given!r}.")
    parameters = parameters_of(target)
    try:
        hints = get_type_hints(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
    except NameError:  # annotations that exist only for a type checker
        hints = {}
    out = {}
    for name, value in given.items():
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            require_known(name, parameters, f"{section} key".strip())
        if name in parameters and isinstance(parameters[name].default, tuple):
            value = _as_tuples(value)  # YAML has only lists
        try:
            out[name] = _convert(value, hints.get(name))
        except TypeError:
            expected = getattr(hints[name], "__name__", "")
            expected = expected if expected in ("int", "float", "bool", "str") else hints[name]
            key = f"{section}.{name}".lstrip(".")
            wanted = str(expected).replace("typing.Literal", "one of ")
            raise InputError(f"{key} must be {wanted}, got {value!r}.") from None
    return out


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _convert(value: Any, hint: Any) -> Any:
    origin, options = get_origin(hint), get_args(hint)
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if origin in (Union, types.UnionType):
        for option in options:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in options:
            return value
    elif origin is tuple and Ellipsis not in options:
        if isinstance(value, list | tuple) and len(value) == len(options):
            return tuple(map(_convert, value, options))
    elif hint in (int, float):
        if number and math.isfinite(value) and hint(value) == value:
            return hint(value)
    elif hint not in (bool, str, type(None)) or isinstance(value, hint):
        return value
    raise TypeError


def require_range(owner: Any, low: float, high: float, *names: str) -> None:
    for name in names:
        if not low <= getattr(owner, name) <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{name} must be {bounds}, got {getattr(owner, name)}.")
