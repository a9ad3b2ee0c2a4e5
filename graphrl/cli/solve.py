"""``graphrl eval`` on the files of a problem that has solutions."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from rich.console import Console

from graphrl.cli.output import instance_name, table, with_error
from graphrl.envs.hooks import Problem
from graphrl.envs.instances import noting_instance
from graphrl.errors import InputError
from graphrl.inference.episode_stats import standard_error
from graphrl.inference.play import MakeEnv
from graphrl.inference.solving import solve
from graphrl.policy.steps import PolicyLike

_JSON_FIELDS = ("objective", "solution", "seconds", "baseline")


def solve_files(
    policy: PolicyLike,
    env: MakeEnv,
    problem: Problem,
    files: list[Path],
    options: dict[str, object],
    arguments: Namespace,
) -> None:
    """``options`` are further arguments of ``read_instance``."""
    if arguments.max_steps is not None:
        raise InputError("--max-steps is for episodes. A file is always solved to the end.")
    if arguments.render is not None:
        from graphrl.plots.charts import picture_path, solution_figure

        picture = picture_path(arguments.render)
    budget = {name: getattr(arguments, name) for name in ("samples", "seconds", "seed")}
    rows = []
    for file in files:
        name = instance_name(file)
        with noting_instance(file):
            instance = problem.read_instance(file, **options)
            found = solve(policy, env, instance, **budget)
            baseline = found.baseline
        ahead = None if baseline is None or found.objective is None else found.objective - baseline
        rows.append([name, found.objective, baseline, ahead, round(found.seconds, 2)])
        if arguments.render is not None:
            solution_figure(problem, instance, found.solution, name).savefig(picture)
            print(f"Wrote {picture}.", file=sys.stderr)
        if arguments.json:
            fields = {key: getattr(found, key) for key in _JSON_FIELDS}
            print(json_line({"instance": name, **fields}), flush=True)
    if not arguments.json:
        if len(rows) > 1:
            _, *columns = zip(*rows, strict=True)
            rows.append(["mean", *map(_mean, columns)])
        titles = ["instance", "policy", "baseline", "policy - baseline", "seconds"]
        Console().print(table(titles, rows))


def _mean(values: tuple[float, ...]) -> str | None:
    """None for the columns of a baseline that the env lacks."""
    if None in values:
        return None
    return with_error(fmean(values), standard_error(np.array(values, float)))


def json_line(record: dict[str, object]) -> str:
    return json.dumps(_with_plain_keys(record), default=_as_json)


def _with_plain_keys(value: object) -> object:
    """``json`` asks its ``default`` about values only, and refuses NumPy's integers as keys."""
    if isinstance(value, dict):
        return {
            key.item() if isinstance(key, np.generic) else key: _with_plain_keys(item)
            for key, item in value.items()
        }
    return list(map(_with_plain_keys, value)) if isinstance(value, list | tuple) else value


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    raise TypeError(f"--json cannot write the {type(value).__name__} in this solution.")
