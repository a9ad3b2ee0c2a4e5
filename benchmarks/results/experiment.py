"""Train for several seeds, keep the figures, and lay them out as a table."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

import graphrl as gr

Table = dict[str, dict[str, float]]
"""For each method, its figures by column."""

SEED = 1_000_000
"""Of the episodes to measure on. It is that of ``graphrl eval``, and no rule is tuned on it."""


@dataclass
class Trial:
    """One seed of an experiment."""

    data: Path
    runs: Path
    seed: int
    minutes: dict[str, float] = field(default_factory=dict)
    """The training time of each run that it has asked for."""

    def train(self, config: str, *overrides: str, command: str = "train", name: str = "") -> gr.Run:
        """The run of ``graphrl train``, which is trained only once. The page shows its ``name``."""
        out = self.runs / f"{'_'.join([config, *overrides])}-{self.seed}"
        if not (out / "finished").exists():
            line = [sys.executable, "-m", "graphrl", command, config, f"seed={self.seed}"]
            line += [*overrides, f"--out={out}", "--overwrite"]
            subprocess.run(line, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            (out / "finished").touch()
        run = gr.load_run(out)
        self.note_time(name or f"`{config}`", run)
        return run

    def note_time(self, name: str, run: gr.Run) -> None:
        _, seconds = run.metrics["seconds"][-1]
        self.minutes[name] = seconds / 60


@dataclass(frozen=True)
class Experiment:
    learned: Callable[[Trial], Table]
    others: Callable[[Path], Table] = lambda data: {}
    """The methods that do not learn, which are measured once."""
    digits: int = 1


def run_experiment(name: str, experiment: Experiment, data: Path, runs: Path, seeds: int) -> str:
    """The experiment's table and training times, in Markdown."""

    def one_seed(seed: int) -> dict[str, Table]:
        trial = Trial(data, runs, seed)
        return {"figures": experiment.learned(trial), "minutes": trial.minutes}

    others = _kept(runs / f"{name}.json", experiment.others, data)
    trials = [_kept(runs / f"{name}-{seed}.json", one_seed, seed) for seed in range(seeds)]
    cells = {}
    for method, figures in trials[0]["figures"].items():
        cells[method] = {
            column: _cell([trial["figures"][method][column] for trial in trials], experiment.digits)
            for column in figures
        }
    for method, figures in others.items():
        cells[method] = {
            column: _cell([value], experiment.digits) for column, value in figures.items()
        }
    times = [
        f"{fmean(trial['minutes'][run] for trial in trials):.1f} minutes for {run}"
        for run in trials[0]["minutes"]
    ]
    count = "One seed" if seeds == 1 else f"{seeds} seeds"
    return f"\n{_markdown(cells)}\n\n{count}. Training takes {', and '.join(times)}.\n\n"


def _kept(path: Path, measure: Callable[..., dict], argument: object) -> dict:
    if not path.exists():
        path.write_text(json.dumps(measure(argument)))
    return json.loads(path.read_text())


def _cell(values: list[float], digits: int) -> str:
    if len(values) == 1 and isinstance(values[0], int):
        digits = 0
    mean = f"{fmean(values):,.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ± {stdev(values):,.{digits}f}"


def _markdown(cells: dict[str, dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [["method", *columns], ["---"] * (len(columns) + 1)]
    rows += [[method, *(row.get(name, "") for name in columns)] for method, row in cells.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
