"""``graphrl eval``."""

from __future__ import annotations

import csv
import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console

from graphrl.cli.output import table
from graphrl.cli.runs import open_run
from graphrl.envs.base import close
from graphrl.envs.random_policy import RandomPolicy
from graphrl.envs.vector import vectorize
from graphrl.factories import parameters_of
from graphrl.inference.evaluation import evaluate


def run(arguments: Namespace) -> None:
    overrides = [i for i in arguments.inputs if re.match(r"[\w.]+=", i) and not Path(i).exists()]
    files = [Path(name) for name in arguments.inputs if name not in overrides]
    for file in files:
        if not file.exists() or file.is_dir():
            raise FileNotFoundError(f"There is no file {file}.")
    if files and any(assignment.startswith("env_args") for assignment in overrides):
        raise ValueError("env_args shape generated instances, so they do not go with files.")
    if arguments.samples is not None and not files:
        raise ValueError("--samples is for files. Use --episodes to play more episodes.")
    if arguments.columns is not None and not files:
        raise ValueError("--columns is for files.")
    if arguments.max_steps is not None and files:
        raise ValueError("--max-steps is for episodes. A file is always solved to the end.")
    if arguments.render is not None and not arguments.render.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {arguments.render.parent} for --render.")
    result, env = open_run(arguments, overrides)
    if arguments.render is not None:
        if files and (len(files) > 1 or not hasattr(env.func, "_bars")):
            raise ValueError("--render takes one job shop file, or no file to film an episode.")
        if not files:
            from graphrl.plots.episodes import film

            film(result.policy, env, arguments.render, arguments.seed)
    if files:
        _solve(result.policy, env, files, arguments)
    else:
        _play(result.policy, env, arguments)


def _solve(policy: Any, env: Any, files: list[Path], arguments: Namespace) -> None:
    if not hasattr(env.func, "solve"):
        raise ValueError(f"{env.func.__name__} reads no files. Leave them out to play episodes.")
    options = {"samples": arguments.samples, "seed": arguments.seed}
    if arguments.columns is not None:
        if "columns" not in parameters_of(env.func.solve):
            raise ValueError(f"{env.func.__name__} reads no tables, so it takes no --columns.")
        options["columns"] = _columns(arguments.columns)
    if arguments.render is not None:
        from graphrl.plots.charts import gantt, picture_path

        picture = picture_path(arguments.render)
    rows = []
    for file in files:
        found = env.func.solve(policy, file, **options)
        name = Path(file.name.removesuffix(".gz")).stem
        rows.append([name, found.objective, found.baseline, round(found.seconds, 2)])
        if arguments.render is not None:
            gantt(env.func._bars(file, found.solution), name).savefig(picture)
            print(f"Wrote {picture}.", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"instance": name, **vars(found)}), flush=True)
    if not arguments.json:
        if len(rows) > 1:
            rows.append(["mean", *map(fmean, list(zip(*rows, strict=True))[1:])])
        Console().print(table(["instance", "policy", "baseline", "seconds"], rows))


def _columns(flag: str) -> tuple[str | int, ...]:
    names = next(csv.reader([flag], skipinitialspace=True))
    return tuple(int(name) if name.isdecimal() else name for name in names)


def _play(policy: Any, env: Any, arguments: Namespace) -> None:
    sample = vectorize(env, 1)
    policies = {"policy": policy, "random": RandomPolicy(sample)}
    close(sample)
    if hasattr(env.func, "baseline"):
        policies["baseline"] = env.func.baseline
    options = {name: getattr(arguments, name) for name in ("episodes", "seed", "max_steps")}
    means = {name: evaluate(actor, env, **options).means() for name, actor in policies.items()}
    if arguments.json:
        print(json.dumps(means))
    else:
        rows = [[key, *(own.get(key, "") for own in means.values())] for key in means["policy"]]
        Console().print(table([f"mean of {arguments.episodes} episodes", *means], rows))
