"""Solve benchmark files with a run, and compare with their best known values.

python -m benchmarks.gaps runs/job_shop DATA/job_shop/optima.csv DATA/job_shop/ta0*.txt
"""

import argparse
import csv
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import graphrl as gr
from graphrl import tasks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("best", type=Path, help="a CSV file of instance and best known value")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--samples", type=int)
    arguments = parser.parse_args()
    best = {row[0]: row[1] for row in csv.reader(arguments.best.read_text().splitlines())}
    run, families = gr.load_run(arguments.run), defaultdict(list)
    task = getattr(tasks, run.config["env"].partition(":")[2])
    for file in arguments.files:
        found, known = task.solve(run.policy, file, samples=arguments.samples), int(best[file.stem])
        family = re.sub(r"[-_]\d+$|(?<=ta)\d+$", "", file.stem)
        families[family].append((found.objective / known, found.baseline / known, found.seconds))
    for family, rows in families.items():
        policy, baseline, seconds = map(fmean, zip(*rows, strict=True))
        print(f"{family:<12}policy {policy:.4f}  baseline {baseline:.4f}  {seconds:.1f} s a file")
