"""The flexible job shop, whose action is an operation and then one of its machines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import HasBaseline, Observation, Outcome
from graphrl.specs.actions import After, SelectNode
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.tasks.flexible_job_shop import reference
from graphrl.tasks.graphs import Size, Sizes
from graphrl.tasks.job_shop.reference import gantt
from graphrl.tasks.shop_files import ShopProblem, take_flexible_shop
from graphrl.tasks.shops import (
    AFTER,
    ON,
    RUNS,
    FlexibleJobs,
    Schedule,
    checked_flexible,
    generate_flexible,
    machines_of,
    shape_of,
)

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_DELAY = 0.5  # an operation is legal if it starts within this share of the way to the first end
_WINDOW = 2  # how many operations of each job are shown. The tables have so many spare ones.


class FlexibleJobShop(BatchedGraphEnv, ShopProblem[FlexibleJobs], HasBaseline):
    """Choose an operation, and then one of the machines that can run it, so that all jobs end soon.

    The graph holds the next two operations of each job, and their machines. An operation is legal
    if it can start about as soon as any. A step costs what it adds to an estimate of the makespan,
    so an episode's return is a constant less its makespan, in mean operation lengths.

    An instance has a list of operations for each job. Each is a dict ``{machine: duration}``, with
    machines from 0.

    An option is an operation with one of its machines, and is an edge each way. Another edge leads
    from an operation to the one before it. Times, the bound and slack are as in :class:`JobShop`,
    but work is expected time, where a faster machine is likelier to get an operation. The fields
    have these columns, some on a compressed scale:

    - ``op.x``: the shortest duration; one over its number of machines; the earliest start; the
      earliest end; whether it is its job's next. Of its job: the work left over the bound; the
      slack; the slack over the bound; the operations left; their mean length; the time that it has
      waited.
    - ``op.legal``: whether it can be chosen.
    - ``machine.x``: when it is free; its work left over the bound; the part of that which no other
      machine can take; its slack; its slack over the bound; how much later it ends than the mean
      machine, over the bound; its number of options.
    - edge ``option``: the duration; its excess over the shortest; the start; how much later it ends
      than the operation's earliest option; the machine's idle time before it; the machine's slack
      less the excess; whether it is the fastest.
    - context ``outlook``: the ends of the longest job, of the busiest machine and of the mean
      machine, over the bound; the bound.

    ``baseline`` takes the legal job with the most work left, on the machine that ends it first.

    Args:
        jobs: the number of jobs in the random shops, or an inclusive range.
        machines: the same for machines.
        num_envs: the number of instances.
        device: where the observations go. The env computes on the CPU.

    Examples:
        >>> jobs = [[{0: 3, 1: 5}], [{0: 4}]]
        >>> found = gr.solve(FlexibleJobShop.baseline, FlexibleJobShop, jobs)
        >>> found.objective, found.solution  # the makespan, and each job's [machine, start]
        (5, [[[1, 0]], [[0, 0]]])
    """

    minimize = independent_instances = True
    baseline = staticmethod(reference.most_work_ends_first)
    _take_shop = staticmethod(take_flexible_shop)

    def __init__(
        self,
        jobs: Size = 10,
        machines: Size = 6,
        *,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec = HeteroGraphSpec(
            nodes={"op": {"x": 11, "legal": Binary(1, dtype=torch.bool)}, "machine": {"x": 7}},
            edges={ON: {"option": 7}, RUNS: {"option": 7}, AFTER: {}},
            context={"outlook": 4},
        )
        action = {
            "op": SelectNode(mask="legal", node_type="op"),
            "machine": After("op", SelectNode(node_type="machine"), among="neighbors"),
        }
        super().__init__(
            spec, action=action, num_envs=num_envs, extras={"makespan": 1}, device=device
        )
        self._jobs, self._machines = Sizes(jobs, "jobs", 1), Sizes(machines, "machines", 1)
        self._shops = Shops(num_envs)

    def new_episodes(self, which: Tensor, instances: Sequence[FlexibleJobs] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                jobs = generate_flexible(
                    self.rng, self._jobs.draw(self.rng), self._machines.draw(self.rng)
                )
            else:
                jobs = checked_flexible(instances[place])
            self._shops.load_instance(number, jobs)

    def observe(self) -> Observation:
        graph, self._job_of_row, self._machine_of_row = _Window(self._shops).look()
        return Observation(graph, extras={"makespan": self._shops.free.max(1)})

    def act(self, action: dict[str, Tensor]) -> Outcome:
        shops, before = self._shops, self._shops.bound()
        job = self._job_of_row[action["op"].cpu().numpy()]
        machine = self._machine_of_row[action["machine"].cpu().numpy()]
        shops.place(job, machine)
        return Outcome(reward=(before - shops.bound()) / shops.unit, terminated=shops.is_done())

    def instance_size(self, instance: FlexibleJobs) -> int:
        jobs, length, machines = shape_of(checked_flexible(instance))
        return max(2 * _WINDOW * jobs * machines, jobs * length * machines // 50)

    def current_solution(self, index: int) -> Schedule:
        return self._shops.schedule(index)

    def check_solution(self, instance: FlexibleJobs, solution: Schedule) -> int:
        return reference.check(checked_flexible(instance), solution)

    def baseline_solution(self, instance: FlexibleJobs, samples: int | None, seed: int) -> Schedule:
        return reference.best_of_rules(checked_flexible(instance))

    def draw_solution(self, instance: FlexibleJobs, solution: Schedule, axes: Axes) -> None:
        gantt(*reference.on_machines(checked_flexible(instance), solution), axes)


class Shops:
    """An operation goes to the end of its machine's queue, and starts as early as it can.

    Attributes:
        duration: by shop, job, operation and machine; infinite where the machine cannot run it.
        share: the same shape: the time that an operation is expected to take of each machine.
        work: by shop and job, the expected time of the operations that are left.
        load: by shop and machine, the sum of their ``share``.
        forced: the part of ``load`` that no other machine can take.
        unit: by shop, the expected time of a mean operation.
    """

    def __init__(self, count: int) -> None:
        self.duration, self.share = np.zeros((2, count, 0, 0, 0))
        self.machine, self.start = np.zeros((2, count, 0, 0), np.int64)
        self.length, self.next = np.zeros((2, count, 0), np.int64)
        self.ready, self.work, self.free, self.load, self.forced = np.zeros((5, count, 0))
        self.unit, self._job_counts = np.ones(count), [0] * count
        self._machine_numbers: dict[int, np.ndarray] = {}  # those in use, by column

    def _make_room(self, jobs: int, length: int, machines: int) -> None:
        for names, sizes in (
            (("duration", "share"), (jobs, length + _WINDOW, machines)),
            (("machine", "start"), (jobs, length + _WINDOW)),
            (("length", "next", "ready", "work"), (jobs,)),
            (("free", "load", "forced"), (machines,)),
        ):
            for name in names:
                old = getattr(self, name)
                if (more := (np.array([0, *sizes]) - old.shape).clip(min=0)).any():
                    fill = np.inf if name == "duration" else 0
                    setattr(self, name, np.pad(old, [(0, n) for n in more], constant_values=fill))

    def load_instance(self, number: int, jobs: FlexibleJobs) -> None:
        self._make_room(*shape_of(jobs))
        self._job_counts[number], duration = len(jobs), self.duration[number]
        duration[:] = np.inf
        self._machine_numbers[number] = np.array(machines := machines_of(jobs))
        column = {machine: place for place, machine in enumerate(machines)}
        for job, operations in enumerate(jobs):
            for step, operation in enumerate(operations):
                for machine, time in operation.items():
                    duration[job, step, column[machine]] = time
        for state in (self.length, self.next, self.ready, self.free, self.machine):
            state[number] = 0
        self.length[number, : len(jobs)] = list(map(len, jobs))
        able = np.isfinite(duration)
        # A machine that takes twice as long is expected to get the operation an eighth as often.
        pull = (duration + 1e-3) ** -3
        chance = pull / pull.sum(-1, keepdims=True).clip(min=1e-300)
        share = self.share[number] = chance * np.where(able, duration, 0)
        self.work[number], self.load[number] = share.sum((1, 2)), share.sum((0, 1))
        self.forced[number] = share[able.sum(-1) == 1].sum(0)
        self.unit[number] = share.sum() / self.length[number].sum() or 1

    def place(self, job: np.ndarray, machine: np.ndarray) -> None:
        """Schedule the next operation of one job in each shop."""
        shop = np.arange(len(job))
        step = self.next[shop, job]
        duration, share = self.duration[shop, job, step], self.share[shop, job, step]
        start = np.maximum(self.ready[shop, job], self.free[shop, machine])
        self.machine[shop, job, step], self.start[shop, job, step] = machine, start
        end = start + self.duration[shop, job, step, machine]
        self.ready[shop, job] = self.free[shop, machine] = end
        self.next[shop, job] += 1
        self.work[shop, job] -= share.sum(1)
        self.load[shop] -= share
        self.forced[shop] -= share * (np.isfinite(duration).sum(1, keepdims=True) == 1)

    def bound(self) -> np.ndarray:
        """When the last job or machine is expected to end; at last, the makespan."""
        ends = np.maximum((self.ready + self.work).max(1), (self.free + self.load).max(1))
        return np.where(self.is_done(), self.free.max(1), ends)

    def is_done(self) -> np.ndarray:
        return (self.next == self.length).all(1)

    def schedule(self, number: int) -> Schedule:
        lengths = self.length[number, : self._job_counts[number]].tolist()
        machines = self._machine_numbers[number][self.machine[number]]
        table = np.stack([machines, self.start[number]], -1).tolist()
        return [table[job][:length] for job, length in enumerate(lengths)]


class _Window:
    """The next operations of each job, as ``[shops, jobs, _WINDOW]``, and when each can run.

    ``duration`` and ``start`` have one more axis, for the machines. The features count time from
    the earliest possible start. :class:`FlexibleJobShop` lists their columns.
    """

    def __init__(self, shops: Shops) -> None:
        self.shops = shops
        step = shops.next[:, :, None] + np.arange(_WINDOW)
        self.shown = shown = step < shops.length[:, :, None]
        self.duration = duration = np.take_along_axis(shops.duration, step[..., None], 2)
        starts, ready = [], shops.ready
        for ahead in range(_WINDOW):
            starts.append(np.maximum(ready[:, :, None], shops.free[:, None]))
            end = (starts[-1] + duration[:, :, ahead]).min(2)
            ready = np.where(shown[:, :, ahead], end, ready)
        self.start = np.where(np.isfinite(duration), np.stack(starts, 2), np.inf)
        self.soonest, self.first_end = self.start.min(3), (self.start + duration).min(3)
        self.fastest = duration.min(3)
        first_start = self.soonest[:, :, 0].min(1)
        self.now = np.where(shops.is_done(), shops.free.max(1), first_start)[:, None]

        # The work left for each job and machine, and the least time that a shop needs for it.
        unit, now = shops.unit[:, None], self.now
        self.free, self.load = (shops.free - now).clip(min=0) / unit, shops.load.clip(min=0) / unit
        self.work, self.left = shops.work.clip(min=0) / unit, shops.length - shops.next
        job_end = np.where(self.left > 0, (self.soonest[:, :, 0] - now) / unit + self.work, 0)
        self.machine_end = self.free + self.load
        in_use = (self.machine_end > 1e-6).sum(1, keepdims=True).clip(min=1)
        self.mean_end = self.machine_end.sum(1, keepdims=True) / in_use
        self.by_jobs = job_end.max(1, keepdims=True)
        self.by_machines = self.machine_end.max(1, keepdims=True)
        self.bound = np.maximum(self.by_jobs, self.by_machines).clip(min=1e-3)
        self.machine_slack = self.bound - self.free - self.load
        self.job_slack = self.bound - job_end

    def look(self) -> tuple[dict, np.ndarray, np.ndarray]:
        """The mega-graph, the job of each of its operations, and the number of each machine."""
        shop, job, place = self.shown.nonzero()
        op, machine = np.isfinite(self.duration)[self.shown].nonzero()
        options = self._of_options(shop[op], job[op], place[op], machine)
        wanted = np.zeros(self.shops.free.shape, np.int64)
        np.add.at(wanted, (shop[op], machine), 1)
        busy = wanted > 0
        on = np.stack([op, (busy.cumsum().reshape(busy.shape) - 1)[shop[op], machine]])
        later = (place > 0).nonzero()[0]
        horizon = self.now + _DELAY * (self.first_end[:, :, 0].min(1, keepdims=True) - self.now)
        shares = [end / self.bound for end in (self.by_jobs, self.by_machines, self.mean_end)]
        graph = {
            "op": {
                "x": self._of_operations(),
                "legal": (place == 0) & (self.soonest[self.shown] <= horizon[shop, 0]),
                "batch": shop,
            },
            "machine": {"x": self._of_machines(wanted)[busy], "batch": busy.nonzero()[0]},
            ON: {"edge_index": on, "option": options},
            RUNS: {"edge_index": on[::-1].copy(), "option": options},
            AFTER: {"edge_index": np.stack([later, later - 1])},
            "outlook": np.hstack([*shares, _soft(self.bound)]),
        }
        return graph, job, busy.nonzero()[1]

    def _of_operations(self) -> np.ndarray:
        shown = self.shown
        shop, job, place = shown.nonzero()
        unit, now, bound = self.shops.unit[shop], self.now[shop, 0], self.bound[shop, 0]
        work, slack, left = (table[shop, job] for table in (self.work, self.job_slack, self.left))
        columns = [
            self.fastest[shown] / unit,
            1 / np.isfinite(self.duration[shown]).sum(1),
            (self.soonest[shown] - now) / unit / 2,
            (self.first_end[shown] - now) / unit / 3,
            place == 0,
            work / bound,
            _soft(slack),
            slack / bound,
            _soft(left),
            work / left,
            _soft((self.shops.ready[shop, job] - now).clip(max=0) / -unit),
        ]
        return np.stack(columns, -1)

    def _of_options(self, *cell: np.ndarray) -> np.ndarray:
        shop, job, place, machine = cell
        unit, now = self.shops.unit[shop], self.now[shop, 0]
        duration, start = self.duration[cell], self.start[cell]
        extra = (duration - self.fastest[shop, job, place]) / unit
        columns = [
            duration / unit,
            extra,
            _soft((start - now) / unit),
            _soft((start + duration - self.first_end[shop, job, place]) / unit),
            _soft((start - np.maximum(self.shops.free[shop, machine], now)) / unit),
            np.tanh((self.machine_slack[shop, machine] - extra) / 4),
            extra == 0,
        ]
        return np.stack(columns, -1)

    def _of_machines(self, wanted: np.ndarray) -> np.ndarray:
        columns = [
            _soft(self.free),
            self.load / self.bound,
            self.shops.forced.clip(min=0) / self.shops.unit[:, None] / self.bound,
            _soft(self.machine_slack),
            self.machine_slack / self.bound,
            (self.machine_end - self.mean_end) / self.bound,
            _soft(wanted),
        ]
        return np.stack(columns, -1)


def _soft(amount: np.ndarray) -> np.ndarray:
    """Keeps shops that are larger than any in training within a familiar range."""
    return np.arcsinh(amount) / 2
