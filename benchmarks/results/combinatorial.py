"""The tasks with solutions, against rules, local search and solvers."""

import csv
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import networkx as nx

import graphrl as gr
from benchmarks.results import searches, solvers
from benchmarks.results.experiment import Experiment, Table, Trial
from graphrl.tasks import TSP, FlexibleJobShop, JobShop, MaxCut, ParallelMaxCut, VertexCover
from graphrl.tasks.vertex_cover import reference as covers

Method = Callable[..., float]
"""From an instance to the objective of its solution."""

SMALL_MAPS = [
    *("eil51", "berlin52", "st70", "eil76", "pr76", "rat99", "kroA100", "kroB100", "rd100"),
    *("eil101", "lin105", "bier127", "ch130", "ch150", "d198", "kroA200", "tsp225", "gil262"),
    *("a280", "pr299"),
]
LARGE_MAPS = ["pr1002", "u1060", "vm1084"]
TAILLARD = [f"ta{number:02}" for number in range(1, 11)]
BRANDIMARTE = [f"mk{number:02}" for number in range(1, 11)]
ISING = [f"ising125_{number:02}" for number in range(10)]


def with_policy(task: type, run: gr.Run, **budget: float) -> Method:
    """The task's baseline stays out, unless the caller lets it in."""
    env, options = partial(task, **run.config["env_args"]), {"baseline": False} | budget
    return lambda instance: gr.solve(run.policy, env, instance, **options).objective


def with_rule(task: type, samples: int | None = None) -> Method:
    env = task()
    return lambda instance: env.check_solution(
        instance, env.baseline_solution(instance, samples, 0)
    )


def gap(method: Method, task: type, folder: Path, names: list[str]) -> float:
    """The mean distance from the best known values, in percent."""
    (values,) = folder.glob("*.csv")
    best = {row[0]: row[1] for row in csv.reader(values.read_text().splitlines())}
    gaps = []
    for name in names:
        (file,) = (path for path in folder.iterdir() if path.stem == name)
        excess = method(task().read_instance(file)) / int(best[name]) - 1
        gaps.append(-excess if task is MaxCut else excess)
    return 100 * fmean(gaps)


@cache
def cover_graphs(data: Path) -> dict[str, list[nx.Graph]]:
    files = [data / "vertex_cover" / f"frb30-15-{number}.mis" for number in (1, 2, 3)]
    return {
        "G(200, 0.1)": [nx.gnp_random_graph(200, 0.1, seed) for seed in range(20)],
        "5-regular, 500": [nx.random_regular_graph(5, 500, seed) for seed in range(10)],
        "G(700 to 800, 0.15)": [nx.gnp_random_graph(n, 0.15, n) for n in range(700, 801, 10)],
        "Barabási-Albert, 1,000": [nx.barabasi_albert_graph(1000, 4, seed) for seed in range(5)],
        "`frb30-15`": [VertexCover().read_instance(file) for file in files],
    }


def mean_sizes(method: Method, data: Path) -> dict[str, float]:
    return {name: fmean(map(method, graphs)) for name, graphs in cover_graphs(data).items()}


def left_out(cover_size: Method) -> Method:
    return lambda graph: len(graph) - cover_size(graph)


def cover_policies(trial: Trial) -> Table:
    runs = {name: trial.train(name) for name in ("vertex_cover_large", "vertex_cover")}
    return {
        f"`{name}`": mean_sizes(left_out(with_policy(VertexCover, run)), trial.data)
        for name, run in runs.items()
    }


def cover_others(data: Path) -> Table:
    methods = {
        "min-degree rule": left_out(lambda graph: len(covers.lowest_degree(graph))),
        "max-degree rule": left_out(lambda graph: len(covers.greedy(graph))),
        "HiGHS, 1 s": partial(solvers.highs, seconds=1),
        "CP-SAT, 1 s": partial(solvers.cp_sat_independent_set, seconds=1),
        "simulated annealing, 1 s": partial(searches.annealing, seconds=1),
    }
    return {name: mean_sizes(method, data) for name, method in methods.items()}


def large_graph() -> nx.Graph:
    return nx.random_regular_graph(5, 100_000, seed=0)


def large_cover_policy(trial: Trial) -> Table:
    graph = large_graph()
    policy = trial.train("vertex_cover_large").policy
    found = gr.solve(policy, partial(VertexCover, scored=True), graph)
    figures = {"independent set": len(graph) - found.objective, "seconds": found.seconds}
    return {"`vertex_cover_large`": figures}


def large_cover_others(data: Path) -> Table:
    graph, started = large_graph(), time.monotonic()
    size = len(graph) - len(covers.lowest_degree(graph))
    return {
        "min-degree rule": {"independent set": size, "seconds": time.monotonic() - started},
        "simulated annealing": {"independent set": searches.annealing(graph, 20), "seconds": 20},
    }


def cut_gaps(with_seconds: Callable[..., Method], data: Path) -> dict[str, float]:
    sets = {"`ising125`, 2 s": (ISING, 2)} | {
        f"`{n}`, 30 s": ([n], 30) for n in ("G1", "G6", "G14")
    }
    return {
        column: gap(with_seconds(seconds=seconds), MaxCut, data / "max_cut", names)
        for column, (names, seconds) in sets.items()
    }


def cut_policies(trial: Trial) -> Table:
    return {
        f"`{name}`": cut_gaps(partial(with_policy, task, trial.train(name)), trial.data)
        for name, task in {"max_cut_large": ParallelMaxCut, "max_cut": MaxCut}.items()
    }


def cut_others(data: Path) -> Table:
    def tabu(seconds: float) -> Method:
        return partial(searches.tabu_search, seconds=seconds)

    def cp_sat(seconds: float, warm: bool = False) -> Method:
        return partial(solvers.cp_sat_cut, seconds=seconds, warm=warm)

    methods = {
        "local search, best of 100 starts": lambda seconds: with_rule(MaxCut, samples=100),
        "tabu search": tabu,
        "CP-SAT": cp_sat,
        "CP-SAT, from local search": partial(cp_sat, warm=True),
    }
    return {name: cut_gaps(method, data) for name, method in methods.items()}


def tour_gaps(method: Method, data: Path) -> dict[str, float]:
    sets = {"20 files of 51 to 299 cities": SMALL_MAPS, "3 files of about 1,000": LARGE_MAPS}
    return {column: gap(method, TSP, data / "tsp", names) for column, names in sets.items()}


def tour_policy(trial: Trial) -> Table:
    run = trial.train("tsp")
    return {
        "policy, greedy": tour_gaps(with_policy(TSP, run), trial.data),
        "policy, 10 s": tour_gaps(with_policy(TSP, run, seconds=10), trial.data),
        "policy and rule, 10 s": tour_gaps(
            with_policy(TSP, run, seconds=10, baseline=True), trial.data
        ),
    }


def tour_others(data: Path) -> Table:
    return {
        "farthest insertion and 2-opt": tour_gaps(with_rule(TSP), data),
        "PyVRP, 10 s": tour_gaps(partial(solvers.pyvrp_tour, seconds=10), data),
    }


def shop_gaps(methods: dict[str, Method], data: Path) -> Table:
    measure = partial(gap, task=JobShop, folder=data / "job_shop", names=TAILLARD)
    return {name: {"`ta01` to `ta10`": measure(method)} for name, method in methods.items()}


def shop_policy(trial: Trial) -> Table:
    solve = partial(with_policy, JobShop, trial.train("job_shop"))
    methods = {
        "policy, greedy": solve(),
        "policy, 128 samples": solve(samples=128),
        "policy, 10 s": solve(seconds=10),
    }
    return shop_gaps(methods, trial.data)


def shop_others(data: Path) -> Table:
    def cp_sat(jobs: list[list[tuple[int, int]]]) -> int:
        return solvers.cp_sat_shop([[dict([operation]) for operation in job] for job in jobs], 10)

    return shop_gaps({"most work remaining": with_rule(JobShop), "CP-SAT, 10 s": cp_sat}, data)


def flexible_gaps(methods: dict[str, Method], data: Path) -> Table:
    folder = data / "flexible_job_shop"
    measure = partial(gap, task=FlexibleJobShop, folder=folder, names=BRANDIMARTE)
    return {name: {"`mk01` to `mk10`": measure(method)} for name, method in methods.items()}


def flexible_policy(trial: Trial) -> Table:
    solve = partial(with_policy, FlexibleJobShop, trial.train("flexible_job_shop"))
    return flexible_gaps({"policy, greedy": solve(), "policy, 10 s": solve(seconds=10)}, trial.data)


def flexible_others(data: Path) -> Table:
    methods = {
        "the best of 15 dispatching rules": with_rule(FlexibleJobShop),
        "CP-SAT, 10 s": partial(solvers.cp_sat_shop, seconds=10),
        "CP-SAT from the best rule, 10 s": partial(solvers.cp_sat_shop, seconds=10, warm=True),
    }
    return flexible_gaps(methods, data)


EXPERIMENTS = {
    "vertex_cover": Experiment(cover_policies, cover_others),
    "large_cover": Experiment(large_cover_policy, large_cover_others, digits=0),
    "max_cut": Experiment(cut_policies, cut_others, digits=2),
    "tsp": Experiment(tour_policy, tour_others),
    "job_shop": Experiment(shop_policy, shop_others),
    "flexible_job_shop": Experiment(flexible_policy, flexible_others),
}
