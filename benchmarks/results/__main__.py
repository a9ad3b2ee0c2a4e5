"""Train and measure all that docs/results.md shows, and write its tables.

python -m benchmarks.results DATA [NAME...]

Runs and figures are kept in --runs, so the command goes on where it was stopped. After a change
to a config or to the code, delete what it has made out of date.
"""

import argparse
import re
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.results import agents, combinatorial, games, routes
from benchmarks.results.experiment import run_experiment

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
EXPERIMENTS = (
    combinatorial.EXPERIMENTS | agents.EXPERIMENTS | games.EXPERIMENTS | routes.EXPERIMENTS
)


def write_table(name: str, table: str, lock: FileLock) -> None:
    """Replace what stands between ``<!-- name -->`` and the next ``<!-- end -->``."""
    with lock:  # two of these commands may run side by side
        place = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.S)
        PAGE.write_text(place.sub(lambda _: table, PAGE.read_text("utf-8"), count=1), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of benchmark files")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--runs", type=Path, default=Path("runs/results"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(EXPERIMENTS):
        parser.error(f"There is no experiment {min(unknown)!r}.")
    torch.set_num_threads(1)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or EXPERIMENTS:
        table = run_experiment(
            name, EXPERIMENTS[name], arguments.data, arguments.runs, arguments.seeds
        )
        print(name, table, sep="\n", flush=True)
        write_table(name, table, FileLock(arguments.runs / "page.lock"))
