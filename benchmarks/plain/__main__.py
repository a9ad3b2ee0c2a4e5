"""Train each problem with ``gr.train(env)``, on one thread, and print a table of the results."""

import argparse
from functools import partial
from statistics import fmean, stdev

import torch

import graphrl as gr
from benchmarks.plain import held_out, others, sb3, tuned_on
from benchmarks.plain.base import TEST_SEED, rule_return
from benchmarks.plain.flat import Flat
from graphrl.policy.policy import policies_in

PROBLEMS = {problem.__name__: problem for problem in tuned_on.PROBLEMS + held_out.PROBLEMS}
SB3_SECONDS = 60


def cell(values: list[float]) -> str:
    return f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def row(name: str, seeds: int) -> list[str]:
    if name in PROBLEMS:
        env, episodes = PROBLEMS[name], 200
        make_team, rule = partial(Flat, env), [rule_return(env, episodes)]
    else:
        other, episodes = others.ENVS[name], 50
        env, make_team = other.graph_env, other.team
        rule = [sb3.mean_return(make_team(), other.rule, episodes)] if other.rule else []

    def mean_return(policy: object) -> float:
        return gr.evaluate(policy, env, episodes=episodes, seed=TEST_SEED, num_envs=50).mean_return

    runs = [gr.train(env, seed=seed, progress=False) for seed in range(seeds)]
    theirs = [sb3.trained_return(make_team, seed, SB3_SECONDS, episodes) for seed in range(seeds)]
    samples = sum(any(network.samples for network in policies_in(run.policy)) for run in runs)
    return [
        name,
        cell([mean_return(gr.RandomPolicy(env()))]),
        cell(rule) if rule else "",
        cell(theirs),
        cell([mean_return(run.policy) for run in runs]),
        f"{fmean(run.metrics['seconds'][-1][1] for run in runs):.0f}",
        str(samples),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PROBLEMS, *others.ENVS])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| env | random | rule | SB3 | graphrl | its seconds | runs that sample |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.names:
        print(f"| {' | '.join(row(name, arguments.seeds))} |", flush=True)


if __name__ == "__main__":
    main()
