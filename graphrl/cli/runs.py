"""Open a run, and the env that it names."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from graphrl.errors import InputError
from graphrl.inference.play import MakeEnv
from graphrl.runs.catalog import shipped
from graphrl.runs.loading import Run, load_run
from graphrl.training.config import env_maker, override, read_config


def require_trust(config: dict[str, Any], trust: bool) -> None:
    name = config.get("env")
    if name is None:
        raise InputError(
            "This run does not name its env: it was a lambda, a class in a script, or had "
            "arguments that YAML cannot hold. Add env=module:Class, or use the Python API."
        )
    if not trust and name not in [read_config(own)["env"] for own in shipped()]:
        raise InputError(
            f"This run names the env {name!r}, and importing it runs its code. Pass --trust if "
            "you trust the run."
        )
    for section in ("env_args", "validation_args") if not trust else ():
        arguments = config.get(section)
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            # A simulator's input files can tell it to write others.
            if key in ("net", "routes") and value is not None:
                raise InputError(f"This run loads {value!r}. Pass --trust if you trust that file.")


def open_run(arguments: Namespace, overrides: Sequence[str]) -> tuple[Run, MakeEnv]:
    for assignment in overrides:
        if not assignment.startswith(("env=", "env_args.")):
            key = assignment.partition("=")[0]
            raise InputError(f"Only env and env_args can change. Did you mean env_args.{key}?")
    run = load_run(arguments.run, checkpoint=arguments.checkpoint)
    config = override({key: run.config[key] for key in ("env", "env_args")}, overrides)
    require_trust(config, arguments.trust)
    return run, env_maker(config, "env_args")
