"""Open a run and the env that it names, if they are trusted; ``collect`` and ``export``."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.export import export
from graphrl.inference.play import MakeEnv, play, with_init
from graphrl.runs.algorithm_section import algorithm_class, names_code
from graphrl.runs.config import env_maker, fixed_argument, override, read_config, shipped
from graphrl.runs.folder import require_run
from graphrl.runs.loading import Run, load_run
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import is_import_path
from graphrl.runs.train_config import INSTANCE_KEYS
from graphrl.storage.rollouts import load_rollout, save_rollout

_COLLECTING_ENVS = 8


def require_trust(config: dict[str, Any], trust: bool) -> None:
    """Without ``trust``, refuse a config that names code which no shipped config names."""
    name = config.get("env")
    if name is None:
        raise InputError(
            "This run does not name its env: it was a lambda, a class in a script, or had "
            "arguments that YAML cannot hold. Add env=module:Class, or use the Python API."
        )
    if trust:
        return
    trusted = list(map(read_config, shipped()))
    if name not in [known["env"] for known in trusted]:
        raise InputError(
            f"This run names the env {name!r}, and importing it runs its code. Pass --trust if "
            "you trust the run."
        )
    for key in INSTANCE_KEYS:
        sources = [known.get(key) for known in trusted]
        if is_import_path(config.get(key)) and config[key] not in sources:
            raise InputError(
                f"This run takes its {key} from {config[key]!r}, and importing that runs its code. "
                "Pass --trust if you trust the run."
            )
    expert = _expert_of(config)
    if is_import_path(expert) and expert not in map(_expert_of, trusted):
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
    for policy in fixed.values():
        if is_import_path(policy):
            raise InputError(
                f"This run has the fixed policy {policy!r}, and importing that runs its code. "
                "Pass --trust if you trust the run."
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
    header = read_checkpoint(
        arguments.run / f"{arguments.checkpoint}.safetensors", mapped=True
    ).header
    section, algorithm = header["config"]["algorithm"], None
    if names_code(section) and not all(entry["config"] for entry in header["actors"]):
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
    # Only fixed policies that are code need importing. The checkpoint holds the others.
    fixed = run.config.get("fixed") or {}
    config["fixed"] = {group: policy for group, policy in fixed.items() if is_import_path(policy)}
    config = override(config, overrides)
    require_trust(config, arguments.trust)
    if config["fixed"]:
        run = load(fixed=fixed_argument(config))
    return run, env_maker(config, "env_args")


def collect(arguments: Namespace) -> None:
    """``graphrl collect``."""
    out, seed = arguments.out, arguments.seed
    if arguments.frames < 1:
        raise InputError(f"--frames must be positive, got {arguments.frames}.")
    if out.exists() and not (arguments.append or arguments.overwrite):
        raise FileExistsError(f"{out} exists. Pass --append or --overwrite.")
    if out.exists() and arguments.append:
        seed += load_rollout(out).steps.numel()  # else the same episodes would come again
    run, make_env = open_run(arguments, arguments.overrides)
    with vectorized(make_env, _COLLECTING_ENVS) as vector:
        env = with_init(vector, run.policy.in_keys)
        torch.manual_seed(seed)
        env.set_seed(seed)
        length = math.ceil(arguments.frames / _COLLECTING_ENVS)
        episodes = torch.full((_COLLECTING_ENVS,), length)  # at most one for each step
        played = play(env, run.policy, episodes, greedy=arguments.greedy)
        steps = torch.stack([next(played)[0].clone() for _ in range(length)], 1)
        save_rollout(out, steps, env, append=arguments.append)
    print(f"Wrote {steps.numel()} steps to {out}.")


def export_policy(arguments: Namespace) -> None:
    """``graphrl export``."""
    out = arguments.out or arguments.run / "policy.onnx"
    if out.exists() and not arguments.overwrite:
        raise FileExistsError(f"{out} exists. Pass --overwrite.")
    export(run_loader(arguments)().policy, out)
    print(f"Wrote {out}.")
