"""A schedule as a Gantt chart."""

from __future__ import annotations

import numpy as np

from graphrl.extras import needs
from graphrl.tasks.job_shop.instances import Jobs

with needs("plot"):
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator


def gantt(jobs: Jobs, starts: list[list[int]], axes: Axes) -> None:
    bars = [
        (number, machine, start, duration)
        for number, (job, times) in enumerate(zip(jobs, starts, strict=True))
        for (machine, duration), start in zip(job, times, strict=True)
    ]
    job, machine, start, duration = np.array(bars).T
    end = (start + duration).max()
    axes.figure.set(figwidth=12, figheight=min(1.5 + 0.32 * machine.max(), 30))
    colours = colormaps["tab20"](job % 20)
    drawn = axes.barh(
        machine, duration, left=start, color=colours, edgecolor="white", linewidth=0.5
    )
    labels = [
        str(number) if length > end / 70 else ""
        for number, length in zip(job, duration, strict=True)
    ]
    axes.bar_label(drawn, labels, label_type="center", fontsize=7)
    axes.set(title=f"makespan {end}, bars by job", xlabel="time", ylabel="machine")
    axes.set(xlim=(0, max(end, 1)), ylim=(machine.max() + 0.6, -0.6))
    axes.yaxis.set_major_locator(MaxNLocator(20, integer=True))
