"""How a config names envs, algorithms and other code, and what it writes where it cannot."""

from __future__ import annotations

import dataclasses
import functools
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from torchrl.envs import EnvBase

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.dqn import DQN, QMIX, VDN
from graphrl.algorithms.imitation import CODE_SETTINGS, Imitation
from graphrl.algorithms.ppo import PPO
from graphrl.algorithms.reinforce import REINFORCE
from graphrl.algorithms.sac import SAC
from graphrl.errors import InputError
from graphrl.settings import checked, parameters_of, require_known

CUSTOM = "custom"  # stands for an object that a config cannot hold
BUILT_IN: dict[str, type[Algorithm]] = {
    kind.name: kind for kind in (PPO, DQN, VDN, QMIX, SAC, REINFORCE, Imitation)
}
OWN_LOOP = "own_loop"  # the name in a run that save_run wrote


def as_setting(value: object) -> object:
    """A value as it comes back from a file. Code and other objects come back as "custom"."""
    return json.loads(json.dumps(value, default=lambda _: CUSTOM))


def import_path(code: object) -> str | None:
    """``"module:Class"`` for a class or function that another process can import."""
    name = getattr(code, "__qualname__", "")
    packages = getattr(code, "__module__", "").split(".")
    for depth in range(1, len(packages) + 1):  # the shortest path is the public one
        module = ".".join(packages[:depth])
        if name and module != "__main__" and getattr(sys.modules.get(module), name, None) is code:
            return f"{module}:{name}"
    return None


def is_import_path(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.]*:\w+", name))


def import_named(name: object, what: str) -> Any:
    """Undo :func:`import_path`. This runs the module's code."""
    if not is_import_path(name):
        raise InputError(f"{what} must be 'module:Class' or 'module:function', got {name!r}.")
    if "" not in sys.path:
        sys.path.append("")  # a console script does not look in the current folder
    try:
        return pkgutil.resolve_name(name)
    except ImportError as error:
        raise ImportError(
            f"Cannot import the {what} {name!r}: {error}. A module is named without .py, and is "
            "looked for in the current folder and on PYTHONPATH."
        ) from None
    except AttributeError:
        module, _, attribute = name.partition(":")
        if module in sys.modules:  # else the module's own code failed
            require_known(attribute, dir(sys.modules[module]), f"name in {module}:")
        raise


def refuse_custom(value: object, key: str) -> None:
    """For a setting that may be a path, so that a file called "custom" still counts."""
    if isinstance(value, str) and value == CUSTOM and not Path(CUSTOM).exists():
        raise InputError(
            f"{key} was an object that a config cannot hold. Pass it again, in Python."
        )


def describe_env(make_env: Callable[..., EnvBase]) -> tuple[str | None, dict[str, Any]]:
    """``"module:Class"`` and its arguments, if these are enough to make the env again."""
    kind, passed = split_partial(make_env)
    name = import_path(kind)
    arguments = None if name is None else with_defaults(kind, passed)
    return (None, {}) if arguments is None else (name, arguments)


def split_partial(
    make_env: Callable[..., EnvBase],
) -> tuple[Callable[..., EnvBase], dict[str, Any]]:
    """The class or function in a ``partial``, and the arguments that it gets, by name."""
    if isinstance(make_env, functools.partial):
        first = list(parameters_of(make_env).values())[: len(make_env.args)]
        if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in first):
            by_position = dict(zip([p.name for p in first], make_env.args, strict=False))
            return make_env.func, by_position | make_env.keywords
    return make_env, {}


def with_defaults(
    target: Callable[..., object], passed: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Arguments as plain values, or None if one is not. Defaults too, as they may change."""
    defaults = {
        name: parameter.default
        for name, parameter in parameters_of(target).items()
        if isinstance(parameter.default, int | float | str | tuple) and name != "num_envs"
    }
    arguments = defaults | dict(passed)
    try:
        plain: dict[str, Any] = json.loads(json.dumps(arguments))
        # A tuple or an int key may not come back as it was, and the env would silently differ.
        changed = {name: value for name, value in plain.items() if value != arguments[name]}
        restored = checked(target, changed, "")
        return plain if all(restored[name] == arguments[name] for name in changed) else None
    except (TypeError, ValueError):
        return None


def settings_of(algorithm: Algorithm) -> dict[str, object]:
    return {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}


def dump_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    section: dict[str, object] = {**_naming(type(algorithm))}
    for name, value in settings_of(algorithm).items():
        section.setdefault(name, as_setting(value))
    for name in CODE_SETTINGS if isinstance(algorithm, Imitation) else ():
        section[name] = import_path(getattr(algorithm, name)) or section[name]
    return section


def built_in_base(kind: type[Algorithm]) -> str | None:
    """The name of the built-in algorithm whose actors and settings a class has."""
    names = {built_in: name for name, built_in in BUILT_IN.items()}
    base = next((base for base in kind.__mro__ if base in names), None)
    return names[base] if base and kind.make_actor is base.make_actor else None


def _naming(kind: type[Algorithm]) -> dict[str, str]:
    if (base := built_in_base(kind)) is None:
        return {"name": import_path(kind) or kind.__name__}
    if kind is BUILT_IN[base]:
        return {"name": base}
    name = getattr(kind, "name", base)
    if name == base:  # a subclass that gave itself a name keeps it
        name = import_path(kind) or name
    return {"name": name, "extends": base}


def names_code(section: object) -> bool:
    """Whether :func:`load_algorithm` would import something for it."""
    return isinstance(section, Mapping) and ":" in str(section.get("name"))


def algorithm_identity(section: Mapping[str, Any]) -> str:
    """What stays the same when the code of an algorithm moves to another module."""
    return str(section.get("extends", section["name"])).rpartition(":")[2]


def is_same_algorithm(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """A subclass that could not be imported has the name of its base, which then tells nothing."""
    names = {str(section["name"]).rpartition(":")[2] for section in (first, second)}
    same_identity = algorithm_identity(first) == algorithm_identity(second)
    return same_identity and len(names - BUILT_IN.keys()) <= 1


def algorithm_class(section: object) -> type[Algorithm]:
    """The class that a section names, which is imported if it is not built in."""
    if not isinstance(section, Mapping):
        raise InputError(f"algorithm must be a mapping such as {{name: ppo}}, got {section!r}.")
    name = section.get("name", PPO.name)
    if names_code(section):
        kind = import_named(name, "algorithm")
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise TypeError(f"The algorithm {name!r} must be a subclass of gr.Algorithm.")
        return kind
    if "extends" in section:
        raise InputError(
            f"This config is of a subclass of {section['extends']}, whose code it does not hold. "
            "Train or resume it in Python, or add algorithm.name=module:Class."
        )
    refuse_own_loop(section)
    require_known(name, [*BUILT_IN, "module:Class"], "algorithm")
    return BUILT_IN[name]


def refuse_own_loop(section: Mapping[str, Any]) -> None:
    if section.get("name") == OWN_LOOP:
        raise InputError("This run holds only a policy, from save_run, so it cannot be trained on.")


def load_algorithm(section: Mapping[str, object], kind: type[Algorithm] | None = None) -> Algorithm:
    """An instance of ``kind``, or of the class that the section names, with its settings."""
    kind = kind or algorithm_class(section)
    settings = {key: value for key, value in section.items() if key not in ("name", "extends")}
    for field in dataclasses.fields(kind):
        if not field.init:
            settings.pop(field.name, None)
        elif settings.get(field.name) == CUSTOM and not isinstance(field.default, str):
            raise InputError(
                f"algorithm.{field.name} was an object that a config cannot hold. In Python, pass "
                f"an instance of {kind.__name__} that has it."
            )
    for name in CODE_SETTINGS if issubclass(kind, Imitation) else ():
        if isinstance(settings.get(name), str):
            settings[name] = import_named(settings[name], name)
    return kind(**checked(kind, settings, "algorithm"))


def require_same_class(section: Mapping[str, Any], kind: type) -> None:
    if not issubclass(kind, Algorithm):
        raise TypeError(f"algorithm must be a subclass of gr.Algorithm, or an instance: {kind!r}.")
    if algorithm_identity(_naming(kind)) != algorithm_identity(section):
        raise InputError(f"This run was trained with {section['name']}, not {kind.__name__}.")
