"""The checker and the dispatching rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import product
from statistics import fmean
from typing import NamedTuple

import torch
from tensordict import TensorDictBase

from graphrl.tasks.graphs import each_graph
from graphrl.tasks.job_shop import reference as job_shop
from graphrl.tasks.shops import ON, FlexibleJobs, Jobs, Schedule

_WORK_LEFT, _LATER_END = 5, 3  # columns of op.x and of option


def on_machines(jobs: FlexibleJobs, schedule: Schedule) -> tuple[Jobs, list[list[int]]]:
    """The plain job shop that a schedule's machines leave, and its start times."""
    if list(map(len, jobs)) != list(map(len, schedule)):
        raise ValueError("A schedule needs a machine and a start time for each operation.")
    fixed: Jobs = [[] for _ in jobs]
    for number, (job, plan) in enumerate(zip(jobs, schedule, strict=True)):
        for operation, (machine, _) in zip(job, plan, strict=True):
            if machine not in operation:
                raise ValueError(f"Job {number} runs an operation on the wrong machine {machine}.")
            fixed[number].append((machine, operation[machine]))
    return fixed, [[start for _, start in plan] for plan in schedule]


def check(jobs: FlexibleJobs, schedule: Schedule) -> int:
    """The makespan of a schedule. Raises unless it is feasible."""
    return job_shop.check(*on_machines(jobs, schedule))


class _Option(NamedTuple):
    """A job's next operation on one machine."""

    job: int
    machine: int
    start: int
    end: int
    work_left: float
    operations_left: int


_Rule = Callable[[_Option], tuple[float, ...]]
_MACHINE_RULES: list[_Rule] = [
    lambda option: (option.end, option.end - option.start),  # the machine that ends first
    lambda option: (option.start, option.end),  # the one that starts first
    lambda option: (option.end - option.start, option.end),  # the fastest
]
_JOB_RULES: list[_Rule] = [
    lambda option: (option.start, -option.work_left),
    lambda option: (option.start, -option.operations_left),
    lambda option: (option.start, option.end),
    lambda option: (-option.work_left,),
    lambda option: (option.end,),
]


def best_of_rules(jobs: FlexibleJobs) -> Schedule:
    """The shortest of the schedules from each pair of a machine rule and a job rule."""
    schedules = (dispatch(jobs, *rules) for rules in product(_MACHINE_RULES, _JOB_RULES))
    return min(schedules, key=lambda schedule: check(jobs, schedule))


def dispatch(jobs: FlexibleJobs, machine_rule: _Rule, job_rule: _Rule) -> Schedule:
    """Each job's next operation picks a machine, and one of these operations is then placed."""
    schedule: Schedule = [[] for _ in jobs]
    ready, free = [0] * len(jobs), defaultdict[int, int](int)
    work = [sum(fmean(operation.values()) for operation in job) for job in jobs]

    def pick_machine(number: int) -> _Option:
        left, options = len(jobs[number]) - len(schedule[number]), []
        for machine, duration in jobs[number][-left].items():
            start = max(ready[number], free[machine])
            options.append(_Option(number, machine, start, start + duration, work[number], left))
        return min(options, key=machine_rule)

    while waiting := [j for j, job in enumerate(jobs) if len(schedule[j]) < len(job)]:
        chosen = min(map(pick_machine, waiting), key=job_rule)
        work[chosen.job] -= fmean(jobs[chosen.job][-chosen.operations_left].values())
        ready[chosen.job] = free[chosen.machine] = chosen.end
        schedule[chosen.job].append([chosen.machine, chosen.start])
    return schedule


def most_work_ends_first(tensordict: TensorDictBase) -> TensorDictBase:
    """The legal operation whose job has most work left, on the machine that ends it first."""
    edges = "__".join(ON)
    keys = ("op", "x"), ("op", "legal"), (edges, "edge_index"), (edges, "option")
    picks = tensordict["done"].new_zeros(2, tensordict.numel(), dtype=torch.int64)
    for number, (x, legal, (ops, machines), option) in enumerate(each_graph(tensordict, *keys)):
        if len(x):  # a final graph is empty
            picks[0, number] = op = x[:, _WORK_LEFT].where(legal[:, 0], -1).argmax()
            picks[1, number] = machines[option[:, _LATER_END].where(ops == op, torch.inf).argmin()]
    op, machine = picks.view(2, *tensordict.batch_size)
    return tensordict.set(("action", "op"), op).set(("action", "machine"), machine)
