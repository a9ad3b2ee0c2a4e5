"""``graphrl eval``."""

from __future__ import annotations

import csv
import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from rich.console import Console
from torchrl.envs import EnvBase

from graphrl.cli.output import table
from graphrl.cli.runs import open_run
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.random_policy import RandomPolicy
from graphrl.envs.vectorize import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.factories import parameters_of
from graphrl.inference.evaluation import evaluate
from graphrl.inference.play import MakeEnv, Policy
from graphrl.tasks.solution import extends_a_task, solve_beside_baseline


def run(arguments: Namespace) -> None:
    overrides = [i for i in arguments.inputs if re.match(r"[\w.]+=", i) and not Path(i).exists()]
    files = [Path(name) for name in arguments.inputs if name not in overrides]
    for file in files:
        if not file.exists() or file.is_dir():
            raise FileNotFoundError(f"There is no file {file}.")
    if files and any(assignment.startswith("env_args") for assignment in overrides):
        raise InputError("env_args shape generated instances, so they do not go with files.")
    if arguments.samples is not None and not files:
        raise InputError("--samples is for files. Use --episodes to play more episodes.")
    if arguments.columns is not None and not files:
        raise InputError("--columns is for files.")
    if arguments.max_steps is not None and files:
        raise InputError("--max-steps is for episodes. A file is always solved to the end.")
    if arguments.render is not None and len(files) > 1:
        raise InputError("--render takes one file, or no file to film an episode.")
    if arguments.render is not None and not arguments.render.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {arguments.render.parent} for --render.")
    result, env = open_run(arguments, overrides)
    if files:
        with vectorized(env, 1) as single:
            _solve(result.policy, env, _as_problem(bare_envs(single)[0]), files, arguments)
    else:
        _play(result.policy, env, arguments)


def _as_problem(env: EnvBase) -> Problem:
    if not isinstance(env, Problem):
        raise InputError(
            f"{type(env).__name__} reads no files, as it is no gr.Problem. Leave them out to play "
            "episodes."
        )
    return env


def _solve(
    policy: Policy, env: MakeEnv, problem: Problem, files: list[Path], arguments: Namespace
) -> None:
    task, options = type(problem), {}
    if arguments.columns is not None:
        if "columns" not in parameters_of(problem.read_instance):
            raise InputError(f"{task.__name__} reads no tables, so it takes no --columns.")
        options["columns"] = _columns(arguments.columns)
    if arguments.render is not None:
        if task.draw_solution is Problem.draw_solution:
            raise InputError(f"{task.__name__} draws no solutions. Without a file, --render films.")
        from graphrl.plots.charts import picture_path, solution_figure

        picture = picture_path(arguments.render)
    rows = []
    for file in files:
        instance = problem.read_instance(file, **options)
        samples, seed = arguments.samples, arguments.seed
        if extends_a_task(task):  # which may have a solve of its own
            found = cast(Any, task).solve(policy, file, samples=samples, seed=seed, **options)
        else:
            found = solve_beside_baseline(policy, env, problem, instance, samples, seed)
        name = Path(file.name.removesuffix(".gz")).stem
        rows.append([name, found.objective, found.baseline, round(found.seconds, 2)])
        if arguments.render is not None:
            solution_figure(problem, instance, found.solution, name).savefig(picture)
            print(f"Wrote {picture}.", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"instance": name, **vars(found)}, default=_as_json), flush=True)
    if not arguments.json:
        if len(rows) > 1:
            _, *columns = zip(*rows, strict=True)
            rows.append(["mean", *(None if None in own else fmean(own) for own in columns)])
        Console().print(table(["instance", "policy", "baseline", "seconds"], rows))


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    raise TypeError(f"--json cannot write the {type(value).__name__} in this solution.")


def _columns(flag: str) -> tuple[str | int, ...]:
    names = next(csv.reader([flag], skipinitialspace=True))
    return tuple(int(name) if name.isdecimal() else name for name in names)


def _play(policy: Policy, env: MakeEnv, arguments: Namespace) -> None:
    if arguments.render is not None:
        from graphrl.plots.episodes import film

        film(policy, env, arguments.render, arguments.seed)
    with vectorized(env, 1) as single:
        policies: dict[str, Policy] = {"policy": policy, "random": RandomPolicy(single)}
        bare = bare_envs(single)[0]
        if isinstance(bare, HasBaseline):
            policies["baseline"] = bare.baseline
    options = {name: getattr(arguments, name) for name in ("episodes", "seed", "max_steps")}
    means = {name: evaluate(actor, env, **options).means() for name, actor in policies.items()}
    if arguments.json:
        print(json.dumps(means))
    else:
        rows = [[key, *(own.get(key) for own in means.values())] for key in means["policy"]]
        Console().print(table([f"mean of {arguments.episodes} episodes", *means], rows))
