"""Learning curves and solutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from graphrl.errors import InputError
from graphrl.plots import as_text

if TYPE_CHECKING:  # `graphrl plot` needs no env
    from graphrl.envs.hooks import Problem


def picture_path(path: Path) -> Path:
    """The file that a figure is saved to. A name without an ending gets ``.png``."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'plot.png'}.")
    if not path.suffix:
        return path.with_name(path.name.rstrip(".") + ".png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{path} must end in a picture format, such as .png, .svg or .pdf.")
    return path


def curves(
    runs: Mapping[str, Mapping[str, Sequence[tuple[int, float]]]], names: list[str]
) -> Figure:
    """A panel per metric. A long curve is shown faintly, under its running mean."""
    figure = Figure((5 * len(names), 3.6), dpi=120, layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for number, (run, metrics) in enumerate(runs.items()):
            if not metrics.get(name):
                continue
            points, colour = np.array(metrics[name]).T, f"C{number}"
            if (span := points.shape[1] // 25) > 1:
                axes.plot(*points, color=colour, alpha=0.2, linewidth=0.8)
                points = np.array([np.convolve(p, np.ones(span) / span, "valid") for p in points])
            marker = "." if points.shape[1] < 25 else ""
            axes.plot(*points, color=colour, marker=marker, label=as_text(run))
        axes.set(title=as_text(name), xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def solution_figure(problem: Problem, instance: Any, solution: Any, name: str) -> Figure:
    """What the problem draws, with the instance's name before its title."""
    figure = Figure(dpi=120, layout="constrained")
    axes = figure.subplots()
    problem.draw_solution(instance, solution, axes)
    title = axes.get_title()
    axes.set_title(f"{as_text(name)}: {title}" if title else as_text(name))
    return figure
