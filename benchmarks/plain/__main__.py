"""Train each problem with ``gr.train(env)``, on one thread, and print a table of the results."""

import argparse
from statistics import fmean, stdev

import torch

import graphrl as gr
from benchmarks.plain import held_out, others, tuned_on
from benchmarks.plain.base import TEST_SEED, score
from graphrl.policy.policy import policies_in

PROBLEMS = {problem.__name__: problem for problem in tuned_on.PROBLEMS + held_out.PROBLEMS}


def measure(name: str, seed: int) -> tuple[float, float, int, bool]:
    """A run's score or return, its seconds and frames, and whether its policy samples."""
    env = (PROBLEMS | others.ENVS)[name]
    run = gr.train(env, seed=seed, progress=False, **({"seconds": 120} if name == "Spread" else {}))
    if name in PROBLEMS:
        result = score(env, run.policy)
    else:
        result = gr.evaluate(run.policy, env, episodes=100, seed=TEST_SEED, num_envs=50).mean_return
    frames, seconds = run.metrics["seconds"][-1]
    return result, seconds, frames, any(network.samples for network in policies_in(run.policy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PROBLEMS, *others.ENVS])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| problem | score | seconds | frames | runs that sample |\n|---|---|---|---|---|")
    for name in arguments.names:
        runs = [measure(name, seed) for seed in range(arguments.seeds)]
        results, seconds, frames, samples = zip(*runs, strict=True)
        spread = f" ± {stdev(results):.2f}" if len(results) > 1 else ""
        print(
            f"| {name} | {fmean(results):.2f}{spread} | {fmean(seconds):.0f} | "
            f"{fmean(frames):,.0f} | {sum(samples)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
