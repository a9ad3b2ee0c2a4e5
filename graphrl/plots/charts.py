"""Learning curves and Gantt charts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from graphrl.plots import as_text


def picture_path(path: Path) -> Path:
    """The file that a figure is saved to. A name without an ending gets ``.png``."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'plot.png'}.")
    if not path.suffix:
        return path.with_name(path.name.rstrip(".") + ".png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in a picture format, such as .png, .svg or .pdf.")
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
            axes.plot(
                *points, color=colour, marker="." * (points.shape[1] < 25), label=as_text(run)
            )
        axes.set(title=as_text(name), xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def gantt(bars: Sequence[tuple[int, int, int, int]], name: str) -> Figure:
    """A chart of ``(job, machine, start, duration)``."""
    job, machine, start, duration = np.array(bars).T
    end = (start + duration).max()
    figure = Figure((12, min(1.5 + 0.32 * machine.max(), 30)), dpi=120, layout="constrained")
    axes = figure.subplots()
    colours = colormaps["tab20"](job % 20)
    drawn = axes.barh(
        machine, duration, left=start, color=colours, edgecolor="white", linewidth=0.5
    )
    labels = [
        str(number) if length > end / 70 else ""
        for number, length in zip(job, duration, strict=True)
    ]
    axes.bar_label(drawn, labels, label_type="center", fontsize=7)
    axes.set(title=f"{as_text(name)}: makespan {end}, bars by job", xlabel="time", ylabel="machine")
    axes.set(xlim=(0, max(end, 1)), ylim=(machine.max() + 0.6, -0.6))
    axes.yaxis.set_major_locator(MaxNLocator(20, integer=True))
    return figure
