"""``graphrl eval``."""

from __future__ import annotations

import csv
import json
import re
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from torchrl.envs import EnvBase

from graphrl.cli.output import instance_name, table, with_error
from graphrl.cli.runs import open_run
from graphrl.cli.solve import solve_files
from graphrl.envs.hooks import HasBaseline, Problem, has_solutions
from graphrl.envs.instances import InstanceList, list_files, read_file_instance, try_out
from graphrl.envs.random_policy import RandomPolicy
from graphrl.envs.vectorize import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import Evaluation
from graphrl.inference.evaluation import evaluate
from graphrl.inference.fixed import FixedActor, with_fixed
from graphrl.inference.play import MakeEnv
from graphrl.policy.actor import members_of
from graphrl.policy.steps import PolicyLike
from graphrl.settings import parameters_of


def run(arguments: Namespace) -> None:
    inputs = arguments.inputs
    overrides = [i for i in inputs if re.match(r"[\w.]+=", i) and not Path(i).exists()]
    files = list_files(name for name in inputs if name not in overrides)
    if (budget := _budget_flag(arguments)) and not files:
        raise InputError(f"{budget} is for files. Use --episodes to play more episodes.")
    options = _reading_options(arguments)
    if options and not files:
        raise InputError(f"--{next(iter(options))} is for files.")
    if arguments.render is not None and len(files) > 1:
        raise InputError("--render takes one file, or no file to film an episode.")
    if arguments.render is not None and not arguments.render.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {arguments.render.parent} for --render.")
    result, env = open_run(arguments, overrides)
    if not files:
        _play_new_episodes(result.policy, env, arguments)
        return
    with vectorized(env, 1) as single:
        problem = _as_problem(bare_envs(single)[0], arguments)
        if has_solutions(problem):
            if any(assignment.startswith("env_args") for assignment in overrides):
                raise InputError(
                    "env_args shape generated instances, so they do not go with files."
                )
            solve_files(result.policy, env, problem, files, options, arguments)
            return
        read = [read_file_instance(problem, file, **options) for file in files]
        instances = InstanceList(files, read, dict(enumerate(files)))
        try_out(instances, single, "files")
    _play_files(result.policy, env, instances, arguments)


def _budget_flag(arguments: Namespace) -> str | None:
    if arguments.samples is not None:
        return "--samples"
    return None if arguments.seconds is None else "--seconds"


def _as_problem(env: EnvBase, arguments: Namespace) -> Problem:
    name = type(env).__name__
    if not isinstance(env, Problem):
        raise InputError(
            f"{name} reads no files, as it is no gr.Problem. Leave them out to play episodes."
        )
    for option in _reading_options(arguments):
        if option not in parameters_of(env.read_instance):
            raise InputError(f"{name}.read_instance has no {option}, so it takes no --{option}.")
    draws = has_solutions(env) and type(env).draw_solution is not Problem.draw_solution
    if arguments.render is not None and not draws:
        raise InputError(
            f"{name} draws no solutions, as it has no draw_solution. To film an episode, leave out "
            "the file."
        )
    if (budget := _budget_flag(arguments)) and not has_solutions(env):
        raise InputError(f"{name} has no solutions to keep the best of, so it takes no {budget}.")
    return env


def _reading_options(arguments: Namespace) -> dict[str, object]:
    """The flags that become arguments of ``read_instance``."""
    options: dict[str, object] = {}
    if arguments.columns is not None:
        names = next(csv.reader([arguments.columns], skipinitialspace=True))
        options["columns"] = tuple(int(name) if name.isdecimal() else name for name in names)
    if arguments.format is not None:
        options["format"] = arguments.format
    return options


def _play_new_episodes(policy: PolicyLike, env: MakeEnv, arguments: Namespace) -> None:
    if arguments.render is not None:
        from graphrl.plots.graphs import film

        film(policy, env, arguments.render, arguments.seed)
    results = _evaluate_all(policy, env, None, arguments)
    if arguments.json:
        print(json.dumps(_summary(results)))
    else:
        _print_means(results)


def _play_files(
    policy: PolicyLike, env: MakeEnv, files: InstanceList, arguments: Namespace
) -> None:
    results = _evaluate_all(policy, env, files, arguments)
    rows = []
    for place, file in files.files.items():
        returns = {name: result.returns[place] for name, result in results.items()}
        rows.append([instance_name(file), *returns.values()])
        if arguments.json:
            extras = {name: values[place] for name, values in results["policy"].extras.items()}
            line = {"instance": instance_name(file), "returns": returns, "extras": extras}
            print(json.dumps(line))
    if not arguments.json:
        Console().print(table(["return on", *results], rows))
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
    options = {name: getattr(arguments, name) for name in ("episodes", "seed", "max_steps")}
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
                compared = results["policy"].compare(result)
                summary[f"{name}/paired_error"] = {
                    key: error for key, (_, error) in compared.items()
                }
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
    Console().print(table([f"mean of {count} episodes", *columns], rows))
