"""Open a run and its env, if they are trusted; ``collect``, ``export`` and ``plot``."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from graphrl.algorithms.imitation import CODE_SETTINGS
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import MakeEnv, play, with_full_names, with_init
from graphrl.inference.export import export
from graphrl.runs.config import env_maker, fixed_argument, override, read_config, shipped
from graphrl.runs.folder import EXPORTED, Metrics, read_metrics, require_run
from graphrl.runs.loading import Run, load_run
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import CUSTOM, algorithm_class, is_import_path, names_code
from graphrl.runs.train_config import INSTANCE_KEYS
from graphrl.settings import require_known
from graphrl.storage.rollouts import load_rollout, save_rollout

SEED_FOLDER = "seed_"
_COLLECTING_ENVS = 8


def require_trust(config: dict[str, Any], trust: bool) -> None:
    """Without ``trust``, refuse a config that names code which no shipped config names."""
    if config.get("env") is None:
        raise InputError(
            "This run does not name its env: it was a lambda, a class in a script, or had "
            "arguments that YAML cannot hold. Add env=module:Class, or use the Python API."
        )
    if trust:
        return
    trusted = [code for name in shipped() for code in _code_named(read_config(name))]
    for role, name in _code_named(config):
        if (role, name) not in trusted:
            raise InputError(
                f"This run names the {role} {name!r}, and importing it runs its code. Pass --trust "
                "if you trust the run."
            )
    # A simulator's input files can tell it to write others.
    for section, key in product(("env_args", "validation_args"), ("net", "routes")):
        if (file := _section(config, section).get(key)) is not None:
            raise InputError(f"This run loads {file!r}. Pass --trust if you trust that file.")


def _code_named(config: dict[str, Any]) -> list[tuple[str, object]]:
    """The role and the import path of each piece of code, except for the algorithm."""
    named = [(key, config.get(key)) for key in INSTANCE_KEYS]
    named += [(key, _section(config, "algorithm").get(key)) for key in CODE_SETTINGS]
    named += [("fixed policy", policy) for policy in _section(config, "fixed").values()]
    return [("env", config["env"]), *((role, name) for role, name in named if is_import_path(name))]


def _section(config: dict[str, Any], key: str) -> dict[str, object]:
    return config[key] if isinstance(config.get(key), dict) else {}


def require_trusted_algorithm(section: Any, trust: bool) -> None:
    if names_code(section) and not trust:
        raise InputError(
            f"The algorithm is {section['name']!r}, and importing it runs its code. Pass --trust "
            "if you trust it."
        )


def _run_loader(arguments: Namespace) -> Callable[..., Run]:
    """``load_run`` for the run that the arguments name. It does not import the env."""
    require_run(arguments.run)
    file = arguments.run / f"{arguments.checkpoint}.safetensors"
    header = read_checkpoint(file, mapped=True).header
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
            meant = f"--{key}" if key in ("samples", "seconds", "beam") else f"env_args.{key}"
            raise InputError(f"Only env, env_args and fixed can change. Did you mean {meant}?")
    load = _run_loader(arguments)
    run = load()
    config = {key: run.config[key] for key in ("env", "env_args")}
    # Only fixed policies that are code need importing. The checkpoint holds the others.
    fixed = run.config.get("fixed") or {}
    config["fixed"] = {group: policy for group, policy in fixed.items() if is_import_path(policy)}
    config = override(config, overrides)
    require_trust(config, arguments.trust)
    env = env_maker(config, "env_args")
    if fixed := fixed_argument(config):
        with seeded(0), vectorized(env, 1) as single:
            run = load(fixed=with_full_names(fixed, single, None))
    return run, env


def collect(arguments: Namespace) -> None:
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
        steps = torch.stack(
            [next(played)[0].exclude("collector").clone() for _ in range(length)], 1
        )
        save_rollout(out, steps, env, append=arguments.append)
    print(f"Wrote {steps.numel()} steps to {out}.")


def export_policy(arguments: Namespace) -> None:
    out = arguments.out or arguments.run / EXPORTED
    if out.exists() and not arguments.overwrite:
        raise FileExistsError(f"{out} exists. Pass --overwrite.")
    export(_run_loader(arguments)().policy, out, greedy=arguments.greedy)
    print(f"Wrote {out}.")


def plot(arguments: Namespace) -> None:
    from graphrl.plots.charts import curves, picture_path  # Matplotlib is optional

    out = picture_path(arguments.out)
    folders = [
        run for path in arguments.runs for run in sorted(path.glob(f"{SEED_FOLDER}*/")) or [path]
    ]
    runs = {str(path): read_metrics(path) for path in folders}
    known = sorted({name for metrics in runs.values() for name in metrics})
    names = arguments.metric or [n for n in ("train/return", "validation/return") if n in known]
    if not names:
        raise InputError(f"No episode has ended yet. Choose a --metric from {known}.")
    for name in names:
        require_known(name, known, "metric")
        if lacking := [run for run, metrics in runs.items() if name not in metrics]:
            print(f"There is no {name} to draw for {', '.join(lacking)}.")
    curves(_seeds_together(runs), names).savefig(out)
    print(f"Wrote {out}.")


def _seeds_together(runs: dict[str, Metrics]) -> dict[str, list[Metrics]]:
    """The runs that differ only in their seeds, under the name of the first."""
    seeds_by_settings: dict[str, dict[str, int | None]] = {}
    for name in runs:
        settings, seed = _settings_and_seed(Path(name))
        seeds_by_settings.setdefault(settings, {})[name] = seed
    grouped = {}
    for seeds in seeds_by_settings.values():
        # Two runs with one seed are one run twice, or differ in something unrecorded.
        if 1 < len(seeds) == len(set(seeds.values())):
            grouped[f"{next(iter(seeds))} ({len(seeds)} seeds)"] = [runs[name] for name in seeds]
        else:
            grouped |= {name: [runs[name]] for name in seeds}
    return grouped


def _settings_and_seed(path: Path) -> tuple[str, int | None]:
    """A text that is equal for runs with equal settings, and the seed."""
    if not (path / "best.safetensors").exists():
        return str(path), None
    header = read_checkpoint(path / "best.safetensors", mapped=True).header
    config, fingerprints = dict(header["config"]), header["fingerprints"]
    # Nothing says which weights or which lambda those were.
    if config.get("init") == CUSTOM or fingerprints is None or None in fingerprints.values():
        return str(path), None
    seed = config.pop("seed", None)
    for key in ("progress", *INSTANCE_KEYS):  # the fingerprints stand for the instances
        config.pop(key, None)
    return json.dumps([config, header["schema"], fingerprints], sort_keys=True), seed
