"""Open a run, and the env that it names."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphrl.errors import InputError
from graphrl.inference.play import MakeEnv
from graphrl.runs.algorithm_section import algorithm_class, names_code
from graphrl.runs.catalog import shipped
from graphrl.runs.config import env_maker, fixed_argument, override, read_config
from graphrl.runs.folder import CONFIG, require_run
from graphrl.runs.loading import Run, load_run
from graphrl.runs.names import is_import_path
from graphrl.runs.train_config import INSTANCE_KEYS


def require_trust(config: dict[str, Any], trust: bool) -> None:
    name = config.get("env")
    if name is None:
        raise InputError(
            "This run does not name its env: it was a lambda, a class in a script, or had "
            "arguments that YAML cannot hold. Add env=module:Class, or use the Python API."
        )
    if trust:
        return
    ours = [read_config(own) for own in shipped()]
    if name not in [own["env"] for own in ours]:
        raise InputError(
            f"This run names the env {name!r}, and importing it runs its code. Pass --trust if "
            "you trust the run."
        )
    for key in INSTANCE_KEYS:
        if is_import_path(config.get(key)) and config[key] not in [own.get(key) for own in ours]:
            raise InputError(
                f"This run takes its {key} from {config[key]!r}, and importing that runs its code. "
                "Pass --trust if you trust the run."
            )
    expert = _expert_of(config)
    if is_import_path(expert) and expert not in map(_expert_of, ours):
        raise InputError(
            f"This run has the expert {expert!r}, and importing that runs its code. Pass --trust "
            "if you trust the run."
        )
    _refuse_fixed_code(config.get("fixed"))
    for section in ("env_args", "validation_args"):
        _refuse_simulator_files(config.get(section))


def _refuse_fixed_code(fixed: object) -> None:
    if not isinstance(fixed, dict):
        return
    for own in fixed.values():
        if is_import_path(own):
            raise InputError(
                f"This run has the fixed policy {own!r}, and importing that runs its code. Pass "
                "--trust if you trust the run."
            )


def _refuse_simulator_files(arguments: object) -> None:
    """A simulator's input files can tell it to write others."""
    if not isinstance(arguments, dict):
        return
    for file in (arguments.get("net"), arguments.get("routes")):
        if file is not None:
            raise InputError(f"This run loads {file!r}. Pass --trust if you trust that file.")


def _expert_of(config: dict[str, Any]) -> object:
    section = config.get("algorithm")
    return section.get("expert") if isinstance(section, dict) else None


def require_trusted_algorithm(section: Any, trust: bool) -> None:
    if names_code(section) and not trust:
        raise InputError(
            f"The algorithm is {section['name']!r}, and importing it runs its code. Pass --trust "
            "if you trust it."
        )


def run_loader(arguments: Namespace) -> Callable[..., Run]:
    """``load_run`` for the run that the arguments name. It does not import the env."""
    require_run(arguments.run)
    section, algorithm = read_config(str(arguments.run / CONFIG)).get("algorithm", {}), None
    if names_code(section) and "extends" not in section:
        require_trusted_algorithm(section, arguments.trust)
        algorithm = algorithm_class(section)
    return partial(load_run, arguments.run, checkpoint=arguments.checkpoint, algorithm=algorithm)


def open_run(arguments: Namespace, overrides: Sequence[str]) -> tuple[Run, MakeEnv]:
    for assignment in overrides:
        if assignment.startswith("instances="):
            raise InputError("Name the files or folders by themselves: graphrl eval DIR FILE...")
        if not assignment.startswith(("env=", "env_args.", "fixed.")):
            key = assignment.partition("=")[0]
            meant = f"--{key}" if key in ("samples", "seconds") else f"env_args.{key}"
            raise InputError(f"Only env, env_args and fixed can change. Did you mean {meant}?")
    load = run_loader(arguments)
    run = load()
    config = {key: run.config[key] for key in ("env", "env_args")}
    # The run holds the other fixed policies itself.
    fixed = run.config.get("fixed") or {}
    config["fixed"] = {group: own for group, own in fixed.items() if is_import_path(own)}
    config = override(config, overrides)
    require_trust(config, arguments.trust)
    if config["fixed"]:
        run = load(fixed=fixed_argument(config))
    return run, env_maker(config, "env_args")
