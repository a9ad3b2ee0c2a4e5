"""Learning curves and solutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from graphrl.envs.protocol import Problem
from graphrl.errors import InputError
from graphrl.plots import as_text

Curve = Sequence[tuple[int, float]]


def picture_path(path: Path) -> Path:
    """The file that a figure is saved to. A name without an ending gets ``.png``."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'plot.png'}.")
    if not path.suffix:
        return path.with_name(path.name.rstrip(".") + ".png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{path} must end in a picture format, such as .png, .svg or .pdf.")
    return path


def curves(groups: Mapping[str, Sequence[Mapping[str, Curve]]], names: list[str]) -> Figure:
    """A panel per metric, and a colour for each label's runs."""
    figure = Figure((5 * len(names), 3.6), dpi=120, layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for number, (label, runs) in enumerate(groups.items()):
            found = [np.array(metrics[name]).T for metrics in runs if metrics.get(name)]
            if len(found) == 1:
                _draw_run(axes, found[0], f"C{number}", as_text(label))
            elif found:
                _draw_band(axes, found, f"C{number}", as_text(label))
        axes.set(title=as_text(name), xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def _smoothed(points: np.ndarray) -> np.ndarray:
    span = max(points.shape[1] // 25, 1)
    return np.array([np.convolve(row, np.ones(span) / span, "valid") for row in points])


def _draw_run(axes: Axes, points: np.ndarray, colour: str, label: str) -> None:
    """A long curve is shown faintly, under its running mean."""
    smooth = _smoothed(points)
    if smooth.shape != points.shape:
        axes.plot(*points, color=colour, alpha=0.2, linewidth=0.8)
    axes.plot(*smooth, color=colour, marker="." if smooth.shape[1] < 25 else "", label=label)


def _draw_band(axes: Axes, runs: list[np.ndarray], colour: str, label: str) -> None:
    """Draw each run faintly, and the mean with its standard error where all runs have data."""
    runs = [_smoothed(points) for points in runs]
    frames = np.unique(np.concatenate([points[0] for points in runs]))
    for points in runs:
        axes.plot(*points, color=colour, alpha=0.3, linewidth=0.6, marker=".", markersize=2)
        frames = frames[(frames >= points[0, 0]) & (frames <= points[0, -1])]
    values = np.array([np.interp(frames, *points) for points in runs])
    mean, error = values.mean(0), values.std(0, ddof=1) / np.sqrt(len(runs))
    axes.fill_between(frames, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    axes.plot(frames, mean, color=colour, marker="." if len(frames) < 25 else "", label=label)


def solution_figure(problem: Problem, instance: object, solution: object, name: str) -> Figure:
    """What the problem draws, with the instance's name before its title."""
    figure = Figure(dpi=120, layout="constrained")
    axes = figure.subplots()
    problem.draw_solution(instance, solution, axes)
    title = axes.get_title()
    axes.set_title(f"{as_text(name)}: {title}" if title else as_text(name))
    return figure
