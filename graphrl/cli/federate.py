"""``graphrl federate``."""

from __future__ import annotations

import math
import shlex
from argparse import Namespace

from graphrl.cli.runs import require_trusted_algorithm
from graphrl.cli.train import default_folder, summarize
from graphrl.envs.instances import open_instances
from graphrl.errors import InputError
from graphrl.integrations.flower.local import federate
from graphrl.integrations.flower.server import require_federable
from graphrl.runs.config import (
    env_maker,
    instances_argument,
    override,
    read_config,
    train_arguments,
)
from graphrl.runs.folder import lock_run
from graphrl.runs.loading import load_run


def run(arguments: Namespace) -> None:
    name, *overrides = arguments.inputs
    config, out = override(read_config(name), overrides), arguments.out or default_folder(name)
    require_trusted_algorithm(config.get("algorithm"), arguments.trust)
    clients = []
    for changes in map(shlex.split, arguments.client or ["", ""]):
        if not all(
            change.startswith(("env=", "env_args.", "instances=", "num_envs="))
            for change in changes
        ):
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
    summarize(load_run(out, algorithm=settings["algorithm"]))
