"""``graphrl eval`` on the files of a problem that has solutions."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from rich.console import Console

from graphrl.cli.output import instance_name, table, with_error
from graphrl.envs.hooks import Problem
from graphrl.envs.instance_sources import noting_instance
from graphrl.errors import InputError
from graphrl.inference.episode_stats import standard_error
from graphrl.inference.play import MakeEnv, Policy
from graphrl.tasks.solution import extends_a_task, solve_beside_baseline


def solve_files(
    policy: Policy,
    env: MakeEnv,
    problem: Problem,
    files: list[Path],
    options: dict[str, Any],
    arguments: Namespace,
) -> None:
    """``options`` are further arguments of ``read_instance``."""
    task = type(problem)
    if arguments.max_steps is not None:
        raise InputError("--max-steps is for episodes. A file is always solved to the end.")
    if arguments.render is not None:
        from graphrl.plots.charts import picture_path, solution_figure

        picture = picture_path(arguments.render)
    rows, seconds = [], arguments.seconds
    timed = {} if seconds is None else {"seconds": seconds}
    for file in files:
        name, samples, seed = instance_name(file), arguments.samples, arguments.seed
        with noting_instance(file):
            instance = problem.read_instance(file, **options)
            if extends_a_task(task) and hasattr(task, "solve"):  # which it may have overridden
                found = task.solve(policy, file, samples=samples, seed=seed, **timed, **options)
            else:
                found = solve_beside_baseline(
                    policy, env, problem, instance, samples, seed, seconds
                )
        ahead = None if found.baseline is None else found.objective - found.baseline
        rows.append([name, found.objective, found.baseline, ahead, round(found.seconds, 2)])
        if arguments.render is not None:
            solution_figure(problem, instance, found.solution, name).savefig(picture)
            print(f"Wrote {picture}.", file=sys.stderr)
        if arguments.json:
            print(json_line({"instance": name, **vars(found)}), flush=True)
    if not arguments.json:
        if len(rows) > 1:
            _, *columns = zip(*rows, strict=True)
            rows.append(["mean", *(None if None in own else _mean(own) for own in columns)])
        titles = ["instance", "policy", "baseline", "policy - baseline", "seconds"]
        Console().print(table(titles, rows))


def _mean(values: tuple[float, ...]) -> str:
    return with_error(fmean(values), standard_error(np.array(values, float)))


def json_line(record: dict[str, object]) -> str:
    return json.dumps(_with_plain_keys(record), default=_as_json)


def _with_plain_keys(value: object) -> object:
    """``json`` asks its ``default`` about values only, and refuses NumPy's integers as keys."""
    if isinstance(value, dict):
        return {
            key.item() if isinstance(key, np.generic) else key: _with_plain_keys(own)
            for key, own in value.items()
        }
    return [_with_plain_keys(own) for own in value] if isinstance(value, list | tuple) else value


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    raise TypeError(f"--json cannot write the {type(value).__name__} in this solution.")
