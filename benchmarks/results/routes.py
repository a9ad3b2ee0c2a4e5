"""The examples of vehicle routing, by distance and by fuel."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from tensordict import TensorDictBase

import graphrl as gr
from benchmarks.results.combinatorial import Method, gap, with_rule
from benchmarks.results.experiment import Experiment, Table, Trial
from examples import cvrp, fuel
from examples.deliveries import Deliveries, Routes, with_pyvrp

SETS = {"set A, 10 files": "A-*", "set X, 5 files of up to 157 nodes": "X-n1??-*"}
LARGE = {"`X-n1001-k43`": "X-n1001-*"}
CVRP, FUEL = cvrp.CVRP(), fuel.Fuel()


def nearest(tensordict: TensorDictBase) -> TensorDictBase:
    """The nearest customer that fits, or else the depot. Each is passed over one time in ten."""
    rows = []
    for legal in tensordict["graph", "legal"].to_list():
        fitting = legal[2:, 0].nonzero()[:, 0] + 2
        passed_over = int(torch.empty(()).geometric_(0.9)) - 1
        rows.append(int(fitting[min(passed_over, len(fitting) - 1)]) if len(fitting) else 0)
    return tensordict.set("action", torch.tensor(rows))


def trained(trial: Trial, name: str, train: Callable[..., gr.Run]) -> gr.Run:
    out = trial.runs / f"{name}-{trial.seed}"
    if not (out / "finished").exists():
        train(seed=trial.seed, out=out, overwrite=True)
        (out / "finished").touch()
    trial.note_time(f"`examples/{name}.py`", run := gr.load_run(out))
    return run


def searching(policy: object, env: type, **options: object) -> Method:
    return lambda task: gr.solve(policy, env, task, **options).objective


def distance_gaps(methods: dict[str, Method], data: Path) -> Table:
    folder = data / "cvrp"
    return {
        name: {
            column: gap(method, cvrp.CVRP, folder, [file.stem for file in folder.glob(pattern)])
            for column, pattern in (SETS | LARGE).items()
        }
        for name, method in methods.items()
    }


def distance_policy(trial: Trial) -> Table:
    run = trained(trial, "cvrp", partial(cvrp.train, 9.8))
    search = partial(searching, run.policy, cvrp.CVRP)
    methods = {
        "policy, greedy": search(),
        "policy, 10 s": search(seconds=10, baseline=False),
        "policy and savings, 10 s": search(seconds=10),
    }
    return distance_gaps(methods, trial.data)


def distance_others(data: Path) -> Table:
    methods = {
        "nearest neighbour and savings, 10 s": searching(nearest, cvrp.CVRP, seconds=10),
        "random policy and savings, 10 s": searching(gr.RandomPolicy(CVRP), cvrp.CVRP, seconds=10),
        "savings": with_rule(cvrp.CVRP),
        "PyVRP, 10 s": lambda task: CVRP.check_solution(task, shortest(task)),
    }
    return distance_gaps(methods, data)


_shortest: dict[bytes, Routes] = {}


def shortest(task: Deliveries) -> Routes:
    """PyVRP's routes after 10 seconds, which several rows share."""
    if (key := task.xy.tobytes()) not in _shortest:
        _shortest[key] = with_pyvrp(task, seconds=10)
    return [list(route) for route in _shortest[key]]


@cache
def _tasks(data: Path, pattern: str) -> list[Deliveries]:
    return list(map(CVRP.read_instance, sorted((data / "cvrp").glob(pattern))))


def fuel_saved(methods: dict[str, Method], data: Path) -> Table:
    """In percent of the fuel of savings."""
    rule = with_rule(fuel.Fuel)
    return {
        name: {
            column: 100 * fmean(1 - method(task) / rule(task) for task in _tasks(data, pattern))
            for column, pattern in SETS.items()
        }
        for name, method in methods.items()
    }


def fuel_policy(trial: Trial) -> Table:
    before = trained(trial, "cvrp", partial(cvrp.train, 9.8))
    after = trained(trial, "fuel", partial(fuel.fine_tune, before, 5))
    methods = {}
    for name, run in {"fine-tuned policy": after, "policy for distance": before}.items():
        methods[f"{name}, greedy"] = searching(run.policy, fuel.Fuel)
        methods[f"{name}, and savings, 10 s"] = searching(run.policy, fuel.Fuel, seconds=10)
    return fuel_saved(methods, trial.data)


def fuel_others(data: Path) -> Table:
    def turned(task: Deliveries) -> float:
        return FUEL.check_solution(task, FUEL.in_better_direction(task, shortest(task)))

    def improved(task: Deliveries) -> float:
        return FUEL.check_solution(task, FUEL.improve_solution(task, shortest(task), FUEL.rng))

    return fuel_saved({"PyVRP, 10 s": turned, "PyVRP, 10 s, and 2-opt for fuel": improved}, data)


EXPERIMENTS = {
    "cvrp": Experiment(distance_policy, distance_others),
    "fuel": Experiment(fuel_policy, fuel_others),
}
