"""``graphrl train``."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TextColumn

from graphrl.cli.config import override, read_config, train_arguments
from graphrl.cli.output import table
from graphrl.training.loop import train
from graphrl.training.runs import Run


def run(arguments: Namespace) -> None:
    settings = train_arguments(override(read_config(arguments.config), arguments.overrides))
    out = arguments.out or Path("runs", Path(arguments.config).stem)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("training", total=settings["frames"], status="")

        def report(frames: int, metrics: dict[str, float]) -> None:
            progress.update(bar, completed=frames)
            if "train/return" in metrics:
                progress.update(bar, status=f"return {metrics['train/return']:.4g}")
            if "validation/return" in metrics and not console.is_terminal:
                console.print(f"{frames} frames: validation {metrics['validation/return']:.4g}")

        result = train(**settings, out=out, overwrite=arguments.overwrite, callback=report)
    _summarize(result)


def _summarize(result: Run) -> None:
    names = [name for name in result.metrics if name.startswith("validation/")]
    values = [dict(result.metrics[name]) for name in (*names, "seconds")]
    rows = [[frames, *(column.get(frames, "") for column in values)] for frames in values[0]]
    titles = ["frames", *(name.removeprefix("validation/") for name in names), "seconds"]
    console = Console(markup=False, highlight=False)
    console.print(table(titles, rows if names else rows[-1:]))
    console.print(f"Saved in {result.path}. The best weights are from frame {result.frames}.")
