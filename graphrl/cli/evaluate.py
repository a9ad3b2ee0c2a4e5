"""``graphrl eval``, on new episodes or on files."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from graphrl.cli.gaps import SolutionTable, read_best
from graphrl.cli.output import print_table, with_error
from graphrl.cli.runs import open_run
from graphrl.envs.base import RandomPolicy
from graphrl.envs.instance_files import (
    list_files,
    noting_instance,
    read_file_instances,
    short_names,
)
from graphrl.envs.instances import InstanceList, try_out
from graphrl.envs.protocol import HasBaseline, Instance, Problem, has_solutions
from graphrl.envs.vectors import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import Evaluation
from graphrl.inference.evaluation import MakeEnv, evaluate
from graphrl.inference.fixed import FixedActor, with_fixed
from graphrl.inference.search.solving import solve
from graphrl.policy.actor import members_of
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import PolicyLike
from graphrl.settings import parameters_of, require_known

_BUDGETS = ("samples", "seconds", "beam")
_SOLVING = (*_BUDGETS, "no_baseline", "best")
_READING = ("columns", "format")  # these flags go to read_instance


def run(arguments: Namespace) -> None:
    inputs = arguments.inputs
    overrides = [i for i in inputs if re.match(r"[\w.]+=", i) and not Path(i).exists()]
    files = list_files(name for name in inputs if name not in overrides)
    if not files and (flag := _first_flag(arguments, *_SOLVING, *_READING, "name")):
        advice = " Use --episodes to play more episodes." if flag in _BUDGETS else ""
        raise InputError(f"--{flag} is for files.{advice}")
    if arguments.render is not None and len(files) > 1:
        raise InputError("--render takes one file, or no file to film an episode.")
    if arguments.render is not None and not arguments.render.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {arguments.render.parent} for --render.")
    result, env = open_run(arguments, overrides)
    if result.config.get("self_play") and not any(o.startswith("fixed.") for o in overrides):
        print("The policy plays itself. For a rival, add fixed.AGENT=random.", file=sys.stderr)
    if not files:
        _play_new_episodes(result.policy, env, arguments)
        return
    with vectorized(env, 1) as single:
        problem = _as_problem(bare_envs(single)[0], arguments)
        if has_solutions(problem):
            if any(assignment.startswith("env_args") for assignment in overrides):
                raise InputError("env_args shape random instances, so they do not go with files.")
            _solve_files(result.policy, env, problem, files, arguments)
            return
        names, sources, read = zip(*_read(problem, files, arguments), strict=True)
        instances = InstanceList(files, read, dict(enumerate(sources)))
        try_out(instances, single, "files")
    _play_files(result.policy, env, instances, names, arguments)


def _read(
    problem: Problem, files: list[Path], arguments: Namespace
) -> Iterator[tuple[str, Path, Instance]]:
    """Each instance with its name and its file. Only one file is in memory at a time."""
    for file, short_name in zip(files, short_names(files), strict=True):
        instances = read_file_instances(problem, file, **_flags_set(arguments, *_READING))
        if arguments.name is not None:
            require_known(arguments.name, instances, f"instance of {file}")
        elif arguments.render is not None and len(instances) > 1:
            raise InputError(f"{file} holds several instances. Pick one to --render with --name.")
        for name in instances if arguments.name is None else [arguments.name]:
            shown = short_name if len(instances) == 1 else f"{short_name}:{name}"
            yield shown, file, instances[name]


def _flags_set(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _first_flag(arguments: Namespace, *names: str) -> str:
    """The first of them that is set, as the user spells it."""
    return next(iter(_flags_set(arguments, *names)), "").replace("_", "-")


def _as_problem(env: EnvBase, arguments: Namespace) -> Problem:
    name = type(env).__name__
    if not isinstance(env, Problem):
        raise InputError(
            f"{name} reads no files, as it is no gr.Problem. Leave them out to play episodes."
        )
    for option in _flags_set(arguments, *_READING):
        if option not in parameters_of(env.read_instance):
            raise InputError(f"{name}.read_instance has no {option}, so it takes no --{option}.")
    draws = has_solutions(env) and type(env).draw_solution is not Problem.draw_solution
    if arguments.render is not None and not draws:
        raise InputError(
            f"{name} draws no solutions, as it has no draw_solution. To film an episode, leave out "
            "the file."
        )
    if not has_solutions(env) and (flag := _first_flag(arguments, *_SOLVING)):
        raise InputError(f"{name} has no solutions to keep the best of, so it takes no --{flag}.")
    return env


def _play_new_episodes(policy: PolicyLike, env: MakeEnv, arguments: Namespace) -> None:
    if arguments.render is not None:
        from graphrl.plots.films import film

        film(policy, env, arguments.render, seed=arguments.seed, greedy=arguments.greedy)
    results = _evaluate_all(policy, env, None, arguments)
    if arguments.json:
        print(json.dumps(_summary(results)))
    else:
        _print_means(results)


def _play_files(
    policy: PolicyLike,
    env: MakeEnv,
    files: InstanceList,
    names: Sequence[str],
    arguments: Namespace,
) -> None:
    results = _evaluate_all(policy, env, files, arguments)
    rows = []
    for place, instance_name in enumerate(names):
        returns = {name: result.returns[place] for name, result in results.items()}
        rows.append([instance_name, *returns.values()])
        if arguments.json:
            extras = {name: values[place] for name, values in results["policy"].extras.items()}
            line = {"instance": instance_name, "returns": returns, "extras": extras}
            print(json.dumps(line))
    if not arguments.json:
        print_table(["return on", *results], rows)
        _print_means(results)


def _evaluate_all(
    policy: PolicyLike, env: MakeEnv, instances: InstanceList | None, arguments: Namespace
) -> dict[str, Evaluation]:
    """The policy, a random one and the env's baseline, on the same episodes and fixed groups."""
    with vectorized(env, 1) as single:
        policies: dict[str, PolicyLike] = {"policy": policy, "random": RandomPolicy(single)}
        bare = bare_envs(single)[0]
        if isinstance(bare, HasBaseline) and callable(bare.baseline):
            policies["baseline"] = bare.baseline
    opponents = [member for member in members_of(policy) if isinstance(member, FixedActor)]
    policies = {name: with_fixed(actor, opponents) for name, actor in policies.items()}
    options = _flags_set(arguments, "episodes", "seed", "max_steps", "greedy")
    return {
        name: evaluate(actor, env, instances=instances, **options)
        for name, actor in policies.items()
    }


def _summary(results: dict[str, Evaluation]) -> dict[str, dict[str, float]]:
    """Each policy's means, their standard errors, and those of its difference from the run's."""
    summary = {name: result.means() for name, result in results.items()}
    if len(results["policy"].returns) > 1:
        for name, result in results.items():
            summary[f"{name}/error"] = result.standard_errors()
            if name != "policy":
                compared = results["policy"].compare(result).items()
                summary[f"{name}/paired_error"] = {key: error for key, (_, error) in compared}
    return summary


def _print_means(results: dict[str, Evaluation]) -> None:
    columns = {}
    for name, result in results.items():
        errors = result.standard_errors()
        columns[name] = {key: with_error(mean, errors[key]) for key, mean in result.means().items()}
    rival = list(results)[-1]
    compared = results["policy"].compare(results[rival])
    columns[f"policy - {rival}"] = {key: with_error(*pair) for key, pair in compared.items()}
    rows = [[key, *(column.get(key) for column in columns.values())] for key in columns["policy"]]
    count = len(results["policy"].returns)
    print_table([f"mean of {count} episodes", *columns], rows)


def _solve_files(
    policy: PolicyLike, env: MakeEnv, problem: Problem, files: list[Path], arguments: Namespace
) -> None:
    if arguments.max_steps is not None:
        raise InputError("--max-steps is for episodes. A file is always solved to the end.")
    if arguments.render is not None:
        from graphrl.plots.charts import picture_path, solution_figure

        picture = picture_path(arguments.render)
    options = _flags_set(arguments, *_BUDGETS) | {"baseline": not arguments.no_baseline}
    samples = any(network.samples for network in policies_in(policy))
    if len(options) == 1 and (samples if arguments.greedy is None else not arguments.greedy):
        options = {"samples": 1, "baseline": False}
    table = SolutionTable(problem, None if arguments.best is None else read_best(arguments.best))
    try:
        for name, file, instance in _read(problem, files, arguments):
            best = table.best_known(name, file)
            with noting_instance(file):
                found = solve(policy, env, instance, seed=arguments.seed, **options)
                line = table.add(name, found, best)
            if arguments.render is not None:
                solution_figure(problem, instance, found.solution, name).savefig(picture)
                print(f"Wrote {picture}.", file=sys.stderr)
            if arguments.json:
                print(json.dumps(plain(line)), flush=True)
            if found.interrupted:
                raise KeyboardInterrupt
    finally:  # an error in a later file must not cost the results so far
        if not arguments.json:
            table.print()


def plain(value: object) -> object:
    """Without NumPy and torch values. ``json`` would not ask its ``default`` about a key."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
