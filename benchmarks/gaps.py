"""Solve benchmark files with a run, and compare with their best known values.

python -m benchmarks.gaps runs/job_shop DATA/job_shop/optima.csv DATA/job_shop/ta0*.txt
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean

import graphrl as gr
from graphrl import tasks


def show(name: str, policy: float, baseline: float, seconds: float) -> None:
    print(f"{name:<14}policy {policy:.4f}  baseline {baseline:.4f}  {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("best", type=Path, help="a CSV file of instance and best known value")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--seconds", type=float)
    arguments = parser.parse_args()
    best = {row[0]: row[1] for row in csv.reader(arguments.best.read_text().splitlines())}
    run, rows = gr.load_run(arguments.run), []
    task = getattr(tasks, run.config["env"].partition(":")[2])
    for file in arguments.files:
        found = task.solve(run.policy, file, samples=arguments.samples, seconds=arguments.seconds)
        known = int(best[file.stem])
        rows.append((found.objective / known, found.baseline / known, found.seconds))
        show(file.stem, *rows[-1])
    show("mean", *map(fmean, zip(*rows, strict=True)))
