"""``graphrl train`` and ``graphrl federate``."""

from __future__ import annotations

import math
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from graphrl.cli.output import print_table
from graphrl.cli.runs import SEED_FOLDER, require_trust, require_trusted_algorithm
from graphrl.envs.instances import open_instances
from graphrl.errors import InputError
from graphrl.runs.config import (
    env_maker,
    instances_argument,
    override,
    read_config,
    train_arguments,
)
from graphrl.runs.folder import CONFIG, MARK, has_checkpoint, lock_run, require_run
from graphrl.runs.loading import Run, load_run
from graphrl.runs.names import CUSTOM
from graphrl.runs.record import has_code
from graphrl.runs.resuming import without_replaced_limits
from graphrl.text import read_text
from graphrl.training.train import train

_MOST_COLUMNS = 5


def run(arguments: Namespace) -> None:
    inputs, out = arguments.inputs, arguments.resume
    if out is not None:
        if arguments.out is not None:
            raise InputError("--resume names the run folder, so it does not go with --out.")
        if arguments.seeds is not None:
            raise InputError(
                "--resume goes on with one run, such as DIR/seed_0. Leave --seeds out."
            )
        require_run(out)
        stored = read_config(str(out / CONFIG))
        if has_code(stored) or stored.get("validation_args") == CUSTOM:
            raise InputError(
                "This run has a custom encoder, head, readout or validation env. Resume it in "
                "Python, with train(resume=True)."
            )
        stored = without_replaced_limits(stored, override({}, inputs))
        config = _config_of_run(stored, inputs, arguments.trust)
    elif inputs and ("=" not in inputs[0] or Path(inputs[0]).exists()):
        config, out = _config_and_folder(arguments)
    else:
        raise InputError(
            "Name a config (see `graphrl list`) or a YAML file first, or a run with --resume DIR."
        )
    require_trusted_algorithm(config.get("algorithm"), arguments.trust)
    settings = train_arguments(config)
    settings["resume"] = arguments.resume is not None
    settings |= {"overwrite": arguments.overwrite, "callback": _log_validation}
    if arguments.seeds is None:
        _summarize(train(**settings, out=out))
        return
    if any(assignment.startswith("seed=") for assignment in inputs):
        raise InputError("Give seed= or --seeds, and not both.")
    folders = {seed: out / f"{SEED_FOLDER}{seed}" for seed in arguments.seeds}
    for folder in filter(Path.exists, folders.values()):
        with lock_run(folder, overwrite=arguments.overwrite, resume=False):
            pass  # refuse a taken folder before any seed has trained
    for seed, folder in folders.items():
        _summarize(train(**settings | {"seed": seed}, out=folder))


def _log_validation(frames: int, metrics: dict[str, float], policy: object) -> None:
    """For a log file, which gets no progress bar."""
    if "validation/return" in metrics and not sys.stderr.isatty():
        print(f"{frames} frames: validation {metrics['validation/return']:.4g}", file=sys.stderr)


def _config_and_folder(arguments: Namespace) -> tuple[dict[str, Any], Path]:
    name, *overrides = arguments.inputs
    out = arguments.out or Path("runs", Path(name).stem)
    if _is_from_run(Path(name).expanduser()):
        return _config_of_run(read_config(name), overrides, arguments.trust), out
    return override(read_config(name), overrides), out


def _is_from_run(file: Path) -> bool:
    """Whether this config is in a run's folder, or is a copy of one that was."""
    if not file.is_file():
        return False
    is_in_run = file.name == CONFIG and has_checkpoint(file.parent)
    return is_in_run or read_text(file).startswith(MARK)


def _config_of_run(saved: dict[str, Any], overrides: list[str], trust: bool) -> dict[str, Any]:
    saved.pop("address", None)  # a cluster can run code here, so only the user names one
    config = override(saved, overrides)
    require_trust(config, trust)
    return config


def _summarize(result: Run) -> None:
    names = sorted(name for name in result.metrics if name.startswith("validation/"))
    names.sort(key=lambda name: name != "validation/return")
    names, others = (names, []) if len(names) <= _MOST_COLUMNS else (names[:1], names[1:])
    values = [dict(result.metrics[name]) for name in (*names, "seconds")]
    rows = [[frames, *(column.get(frames, "") for column in values)] for frames in values[0]]
    titles = ["frames", *(name.removeprefix("validation/") for name in names), "seconds"]
    if names:
        print("Validation:")
    print_table(titles, rows if names else rows[-1:])
    if others:
        best = [[name, dict(result.metrics[name]).get(result.frames)] for name in others]
        print_table(["with the best weights", "mean"], best)
    print(f"Saved in {result.path}. The best weights are from frame {result.frames}.")


def federated(arguments: Namespace) -> None:
    from graphrl.integrations.flower.local import federate  # Flower is optional
    from graphrl.integrations.flower.server import require_federable

    config, out = _config_and_folder(arguments)
    require_trusted_algorithm(config.get("algorithm"), arguments.trust)
    clients = []
    for changes in map(shlex.split, arguments.client or ["", ""]):
        allowed = ("env=", "env_args.", "instances=", "num_envs=")
        if not all(change.startswith(allowed) for change in changes):
            raise InputError(
                f"A client can change only env, env_args, instances and num_envs: {changes}."
            )
        clients.append(override(config, changes))
        env = env_maker(clients[-1], "env_args")
        if (instances := instances_argument(clients[-1], "instances")) is not None:
            open_instances(instances, env, "instances")
    settings = train_arguments(config)
    require_federable(settings)
    if not 1 <= arguments.rounds <= settings["frames"]:
        raise InputError(f"--rounds must be from 1 to frames, got {arguments.rounds}.")
    if not 0 < arguments.timeout < math.inf:
        raise InputError(f"--timeout must be a positive number, got {arguments.timeout:g}.")
    with lock_run(out, overwrite=arguments.overwrite, resume=False):
        pass  # refuse a taken folder before any server starts
    federate(config, clients, arguments.rounds, out, arguments.overwrite, arguments.timeout)
    _summarize(load_run(out, algorithm=settings["algorithm"]))
