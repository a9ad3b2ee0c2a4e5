"""From YAML and ``key=value`` overrides to the arguments of ``train``."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from torchrl.envs import EnvBase

from graphrl.algorithms.ppo import PPO
from graphrl.errors import InputError
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.runs.migrations import upgrade_config_file
from graphrl.runs.names import import_named, is_import_path, load_algorithm, refuse_custom
from graphrl.runs.train_config import INSTANCE_KEYS, SETTINGS, Settings
from graphrl.settings import checked, parameters_of, require_known
from graphrl.text import read_text

_SECTIONS = ("env_args", "validation_args", "algorithm", "encoder")
KEYS = ("env", *_SECTIONS, *SETTINGS, *INSTANCE_KEYS, "init", "fixed")

_TEXT = "tag:yaml.org,2002:str"
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML, which follows YAML 1.1, would silently read as something else."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key, _ in reversed(node.value):
            if names.count(key.value) > 1:
                raise _fault(key, f"the key {key.value!r} appears twice")
            if _is_switch(key):
                key.tag = _TEXT
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[object]:
        if any(item.tag == _TEXT for item in node.value):
            for item in node.value:
                if _is_switch(item):  # as in [se, no, dk]
                    raise _fault(item, f"quote {item.value} if it is text, or write true or false")
        return super().construct_sequence(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        if isinstance(node, yaml.ScalarNode) and node.tag in _NUMBERS:
            if ":" in node.value or re.fullmatch(r"[-+]?0[0_]*[1-7][0-7_]+", node.value):
                base = 60 if ":" in node.value else 8
                advice = "Write a plain number, or quote it if it is text"
                raise _fault(node, f"YAML would read {node.value} in base {base}. {advice}")
        return super().construct_object(node, deep)


def _is_switch(node: yaml.Node) -> bool:
    """Whether this is an unquoted yes, no, on or off."""
    return node.tag == "tag:yaml.org,2002:bool" and node.value.lower() not in ("true", "false")


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


# YAML 1.1 takes 1e-3 for a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)


def _parse(text: str, source: str) -> object:
    try:
        return yaml.load(text.expandtabs(2), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_config(name: str) -> dict[str, Any]:
    """A shipped config by name, or a file."""
    path = Path(name).expanduser()
    if is_import_path(name) and not path.is_file():
        raise InputError(
            f"Expected a config. For your own env, write a YAML file with 'env: {name}'."
        )
    if not path.suffix and len(path.parts) == 1 and (name in shipped() or not path.is_file()):
        require_known(name, shipped(), "config")
        path = shipped()[name]
    text = read_text(path)
    config = _parse(text, str(path))
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold keys and values, such as 'env: my_module:MyEnv'.")
    return upgrade_config_file(config, text)


def override(config: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    out = dict(config)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"Expected key=value, got {assignment!r}.")
        *parents, last = key.split(".")
        branch = out
        for name in parents:
            if not isinstance(branch.get(name) or {}, dict):
                raise InputError(f"Cannot set {key}: {name} is {branch[name]!r}, not a section.")
            branch[name] = dict(branch.get(name) or {})  # a copy: the caller keeps its config
            branch = branch[name]
        if re.match(r"""([^'"]*\s)?#""", text):
            raise InputError(f"In {assignment!r}, # would start a comment. Quote the value.")
        branch[last] = _parse(text, f"The value of {key}")
    defaults = {"algorithm": parameters_of(PPO), "encoder": parameters_of(GraphEncoder)}
    for key in out:
        for section in _SECTIONS:
            listed = out[section] if isinstance(out.get(section), dict) else ()
            if key not in KEYS and key in {*listed, *defaults.get(section, ())}:
                raise InputError(f"Unknown config key {key!r}. Did you mean '{section}.{key}'?")
        require_known(key, KEYS, "config key")
    return out


def env_maker(config: Mapping[str, Any], *sections: str) -> Callable[..., EnvBase]:
    """The config's env, with the arguments from these sections."""
    kind = import_named(config.get("env"), "env")
    arguments: dict[str, object] = {}
    for section in sections:
        arguments |= checked(kind, config.get(section) or {}, section)
        _refuse_flags_for_text(kind, arguments, section)
        if "num_envs" in arguments:
            raise InputError(f"num_envs belongs at the top of the config, not in {section}.")
    return functools.partial(kind, **arguments)


def _refuse_flags_for_text(
    kind: Callable[..., EnvBase], arguments: Mapping[str, object], section: str
) -> None:
    """``mode: off`` is False in YAML. Without an annotation, only the default shows the fault."""
    for name, parameter in parameters_of(kind).items():
        takes_text = parameter.annotation is parameter.empty and isinstance(parameter.default, str)
        if takes_text and isinstance(arguments.get(name), bool):
            raise InputError(
                f"{section}.{name} must be str, got {arguments[name]}. YAML reads yes, no, on and "
                "off as true and false unless they are quoted."
            )


def instances_argument(config: Mapping[str, Any], key: str) -> object:
    value = config.get(key)
    if not isinstance(value, str | list | None):
        raise InputError(
            f"{key} must be a path, a list or module:function, got {value!r}. Quote a path that "
            "YAML reads as something else."
        )
    return _imported_if_named(value, key)


def fixed_argument(config: Mapping[str, Any]) -> dict[str, object] | None:
    fixed = config.get("fixed")
    if fixed is None:
        return None
    if not isinstance(fixed, dict) or not all(isinstance(player, str) for player in fixed.values()):
        raise InputError(
            "fixed must give each fixed group random, a run folder or module:function, as in "
            f"fixed.prey=random; got {fixed!r}. Quote a path that YAML reads as something else."
        )
    return {group: _imported_if_named(player, f"fixed.{group}") for group, player in fixed.items()}


def _imported_if_named(value: object, key: str) -> object:
    refuse_custom(value, key)
    return import_named(value, key) if is_import_path(value) else value


def train_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("init"), str | None):
        raise InputError(f"init must be a run folder, got {config['init']!r}. Quote the path.")
    validation = env_maker(config, "env_args", "validation_args")
    return {
        "env": env_maker(config, "env_args"),
        "validation": validation if config.get("validation_args") else None,
        "algorithm": load_algorithm(config.get("algorithm") or {}),
        "encoder": config.get("encoder"),
        "init": config.get("init"),
        "fixed": fixed_argument(config),
        **{key: instances_argument(config, key) for key in INSTANCE_KEYS},
        **checked(Settings, {key: config[key] for key in SETTINGS if key in config}, ""),
    }
