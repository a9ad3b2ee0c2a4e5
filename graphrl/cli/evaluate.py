"""``graphrl eval``."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console

from graphrl.cli.output import table
from graphrl.cli.runs import open_run
from graphrl.envs.random_policy import RandomPolicy
from graphrl.envs.vector import vectorize
from graphrl.training.evaluation import evaluate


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
    rows = []
    for file in files:
        found = env.func.solve(policy, file, samples=arguments.samples, seed=arguments.seed)
        name = Path(file.name.removesuffix(".gz")).stem
        rows.append([name, found.objective, found.baseline, round(found.seconds, 2)])
        if arguments.render is not None:
            from graphrl.plots.charts import gantt

            gantt(env.func._bars(file, found.solution), name).savefig(arguments.render)
        if arguments.json:
            print(json.dumps({"instance": name, **vars(found)}), flush=True)
    if not arguments.json:
        if len(rows) > 1:
            rows.append(["mean", *map(fmean, list(zip(*rows, strict=True))[1:])])
        Console().print(table(["instance", "policy", "baseline", "seconds"], rows))


def _play(policy: Any, env: Any, arguments: Namespace) -> None:
    sample = vectorize(env, 1)
    policies = {"policy": policy, "random": RandomPolicy(sample)}
    sample.close(raise_if_closed=False)
    if hasattr(env.func, "baseline"):
        policies["baseline"] = env.func.baseline
    means = {
        name: evaluate(actor, env, episodes=arguments.episodes, seed=arguments.seed).means()
        for name, actor in policies.items()
    }
    if arguments.json:
        print(json.dumps(means))
    else:
        rows = [[key, *(own.get(key, "") for own in means.values())] for key in means["policy"]]
        Console().print(table([f"mean of {arguments.episodes} episodes", *means], rows))
