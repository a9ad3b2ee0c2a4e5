"""The checker, the dispatching rule, and a schedule as a Gantt chart."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.tasks.graphs import pick_nodes
from graphrl.tasks.shops import Jobs

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_START, _WORK_LEFT = 1, 4  # columns of op.x


def check(jobs: Jobs, starts: list[list[int]]) -> int:
    """The makespan of a schedule. Raises unless it is feasible."""
    if list(map(len, jobs)) != list(map(len, starts)):
        raise ValueError("A schedule needs one start time for each operation.")
    busy, makespan = defaultdict(list), 0
    for number, (job, times) in enumerate(zip(jobs, starts, strict=True)):
        ready = 0
        for (machine, duration), start in zip(job, times, strict=True):
            if start < ready:
                raise ValueError(f"Job {number} starts an operation at {start}, before {ready}.")
            ready = start + duration
            busy[machine].append((start, ready))
        makespan = max(makespan, ready)
    for machine, spans in busy.items():
        for (_, end), (start, _) in pairwise(sorted(spans)):
            if start < end:
                raise ValueError(f"Machine {machine} runs two operations at time {start}.")
    return makespan


def most_work_remaining(jobs: Jobs) -> list[list[int]]:
    """Of the operations that can start soonest, start the one whose job has most work left."""
    starts: list[list[int]] = [[] for _ in jobs]
    ready = [0] * len(jobs)
    work = [sum(duration for _, duration in job) for job in jobs]
    free: dict[int, int] = defaultdict(int)
    for _ in range(sum(map(len, jobs))):
        start, _, number = min(
            (max(ready[j], free[job[len(starts[j])][0]]), -work[j], j)
            for j, job in enumerate(jobs)
            if len(starts[j]) < len(job)
        )
        machine, duration = jobs[number][len(starts[number])]
        starts[number].append(start)
        ready[number] = free[machine] = start + duration
        work[number] -= duration
    return starts


def most_work_step(tensordict: TensorDictBase) -> TensorDictBase:
    """The rule of :func:`most_work_remaining`, as a policy."""
    return pick_nodes(tensordict, _next_operation, ("op", "x"), ("op", "legal"))


def _next_operation(x: Tensor, legal: Tensor) -> Tensor:
    wait, work = x[:, _START], x[:, _WORK_LEFT]
    return work.where(legal[:, 0] & (wait == 0), -1).argmax()


def gantt(jobs: Jobs, starts: list[list[int]], axes: Axes) -> None:
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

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
