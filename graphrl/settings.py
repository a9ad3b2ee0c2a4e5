"""Check settings against a signature, with errors that name the key."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import types
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, Field, InstanceOf, StrictInt, TypeAdapter, ValidationError

from graphrl.errors import InputError


def _int_if_whole(value: object) -> object:
    """People write ``frames: 1e5``."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _require_number(value: object) -> object:
    """Without this, pydantic turns a tensor into a float, even if the annotation allows both."""
    if not isinstance(value, int | float):
        raise InputError("no number")
    return value


_SCALARS: dict[object, object] = {
    int: Annotated[StrictInt, BeforeValidator(_int_if_whole)],
    float: Annotated[
        float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_require_number)
    ],
    bool: InstanceOf[bool],
    str: InstanceOf[str],
    type(None): None,
}


def parameters_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    while isinstance(factory, functools.partial):
        factory = factory.func
    if isinstance(factory, type):  # the metaclass of TorchRL's envs hides the signature
        return dict(list(inspect.signature(factory.__init__).parameters.items())[1:])  # type: ignore[misc]
    return dict(inspect.signature(factory).parameters)


def require_function(name: str, function: Callable[..., object] | None, *parameters: str) -> None:
    """The argument ``name`` is None, or can be called with these."""
    try:
        if function is not None:
            inspect.signature(function).bind(*parameters)
    except ValueError:  # a built-in function may have no signature to check
        pass
    except TypeError as error:
        raise TypeError(
            f"{name}= must be a function of ({', '.join(parameters)}): {error}."
        ) from None


def require_known(name: object, known: Collection[str], what: str) -> None:
    if name not in list(known):
        close = difflib.get_close_matches(str(name), list(known), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
        raise InputError(f"Unknown {what} {name!r}. {hint}")


def checked(target: Callable[..., object], settings: object, section: str) -> dict[str, Any]:
    """``settings`` as keyword arguments of ``target``, converted to its annotated types."""
    if not isinstance(settings, Mapping):
        raise InputError(f"{section or 'The config'} must be a mapping of keys, got {settings!r}.")
    parameters = parameters_of(target)
    try:
        hints = get_type_hints(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
    except NameError:  # annotations that exist only for a type checker
        hints = {}
    out = {}
    for name, value in settings.items():
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            require_known(name, parameters, f"{section} key".strip())
        if name in parameters and isinstance(parameters[name].default, tuple):
            value = _as_tuples(value)  # YAML has only lists
        try:
            out[name] = TypeAdapter(_checked_type(hints.get(name))).validate_python(value)
        except ValidationError:
            wanted = hints[name].__name__ if hints[name] in _SCALARS else str(hints[name])
            wanted = wanted.replace("typing.Literal", "one of ").replace("typing.", "")
            key = f"{section}.{name}".lstrip(".")
            raise InputError(f"{key} must be {wanted}, got {value!r}.") from None
    return out


def _as_tuples(value: object) -> object:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _checked_type(hint: object) -> Any:
    """The type that pydantic checks for ``hint``: ``Any``, but for scalars, tuples and literals."""
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return Union[*map(_checked_type, members)]
    if origin is tuple and Ellipsis not in members:
        return types.GenericAlias(tuple, tuple(map(_checked_type, members)))
    if origin is Literal:
        return hint
    return _SCALARS.get(hint, Any) if isinstance(hint, type) else Any


def as_names(names: object, what: str) -> tuple[str, ...]:
    """The names, sorted, so that two runs which list them in different orders compare equal."""
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise InputError(f"{what} must be a list of names, got {names!r}.")
    return tuple(sorted(set(names)))


def require_flag_or_none(value: object, what: str) -> None:
    """Any text would count as true."""
    if not isinstance(value, bool | None):
        raise TypeError(f"{what} must be True, False or None, got {value!r}.")


def require_seconds(seconds: object) -> None:
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise InputError(f"seconds must be a positive number, got {seconds!r}.")


def require_range(settings: object, low: float, high: float, *names: str) -> None:
    for name in names:
        if not low <= getattr(settings, name) <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{name} must be {bounds}, got {getattr(settings, name)}.")
