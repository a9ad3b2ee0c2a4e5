"""Between an algorithm and its section of a config."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.dqn import DQN, QMIX, VDN
from graphrl.algorithms.imitation import Imitation
from graphrl.algorithms.ppo import PPO
from graphrl.algorithms.reinforce import REINFORCE
from graphrl.algorithms.sac import SAC
from graphrl.errors import InputError
from graphrl.runs.names import CUSTOM, as_setting, import_named, import_path
from graphrl.settings import checked, require_known

BUILT_IN: dict[str, type[Algorithm]] = {
    kind.name: kind for kind in (PPO, DQN, VDN, QMIX, SAC, REINFORCE, Imitation)
}
OWN_LOOP = "own_loop"  # the name in a run that save_run wrote


def settings_of(algorithm: Algorithm) -> dict[str, object]:
    return {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}


def dump_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    section: dict[str, Any] = _naming(type(algorithm))
    for name, value in settings_of(algorithm).items():
        section.setdefault(name, as_setting(value))
    if isinstance(algorithm, Imitation):
        section["expert"] = import_path(algorithm.expert) or section["expert"]
    return section


def _naming(kind: type[Algorithm]) -> dict[str, str]:
    """``extends`` is the built-in algorithm whose actors and settings a subclass has."""
    names = {built_in: name for name, built_in in BUILT_IN.items()}
    if kind in names:
        return {"name": names[kind]}
    base = next((base for base in kind.__mro__ if base in names), None)
    if base is None or kind.make_actor is not base.make_actor:
        return {"name": import_path(kind) or kind.__name__}
    name = getattr(kind, "name", names[base])
    if name == names[base]:  # a subclass that gave itself a name keeps it
        name = import_path(kind) or name
    return {"name": name, "extends": names[base]}


def makes_built_in_actors(algorithm: Algorithm) -> bool:
    return identity(_naming(type(algorithm))) in BUILT_IN and (
        type(algorithm).make_actor in [kind.make_actor for kind in BUILT_IN.values()]
    )


def names_code(section: object) -> bool:
    """Whether :func:`load_algorithm` would import something for it."""
    return isinstance(section, Mapping) and ":" in str(section.get("name"))


def identity(section: Mapping[str, Any]) -> str:
    """What stays the same when the code of an algorithm moves to another module."""
    return str(section.get("extends", section["name"])).rpartition(":")[2]


def is_same_algorithm(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """A subclass that could not be imported has the name of its base, which then tells nothing."""
    names = {str(section["name"]).rpartition(":")[2] for section in (first, second)}
    return identity(first) == identity(second) and len(names - BUILT_IN.keys()) <= 1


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


def load_algorithm(section: Any, kind: type[Algorithm] | None = None) -> Algorithm:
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
    if issubclass(kind, Imitation) and isinstance(settings.get("expert"), str):
        settings["expert"] = import_named(settings["expert"], "expert")
    return kind(**checked(kind, settings, "algorithm"))


def require_same_class(section: Mapping[str, Any], kind: type) -> None:
    if not issubclass(kind, Algorithm):
        raise TypeError(f"algorithm must be a subclass of gr.Algorithm, or an instance: {kind!r}.")
    if identity(_naming(kind)) != identity(section):
        raise InputError(f"This run was trained with {section['name']}, not {kind.__name__}.")
