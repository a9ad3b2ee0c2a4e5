"""Partial schedules of a batch of flexible shops, and the graph that shows them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphrl.tasks.flexible_job_shop.instances import Jobs, Schedule, shape_of

ON, AFTER = ("op", "on", "machine"), ("op", "after", "op")
RUNS = ("machine", "runs", "op")
OP_WIDTH, MACHINE_WIDTH, OPTION_WIDTH, OUTLOOK_WIDTH = 11, 7, 7, 4
_DELAY = 0.5  # an operation is legal if it starts within this share of the way to the first end
WINDOW = 2
"""How many operations of a job are looked ahead at. The tables have so many spare ones."""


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

    def _make_room(self, jobs: int, length: int, machines: int) -> None:
        for names, sizes in (
            (("duration", "share"), (jobs, length + WINDOW, machines)),
            (("machine", "start"), (jobs, length + WINDOW)),
            (("length", "next", "ready", "work"), (jobs,)),
            (("free", "load", "forced"), (machines,)),
        ):
            for name in names:
                old = getattr(self, name)
                if (more := (np.array([0, *sizes]) - old.shape).clip(min=0)).any():
                    fill = np.inf if name == "duration" else 0
                    setattr(self, name, np.pad(old, [(0, n) for n in more], constant_values=fill))

    def load_instance(self, number: int, jobs: Jobs) -> None:
        self._make_room(*shape_of(jobs))
        self._job_counts[number], duration = len(jobs), self.duration[number]
        duration[:] = np.inf
        for job, operations in enumerate(jobs):
            for step, operation in enumerate(operations):
                duration[job, step, list(operation)] = list(operation.values())
        for state in (self.length, self.next, self.ready, self.free):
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

    def place(self, shop: np.ndarray, job: np.ndarray, machine: np.ndarray) -> None:
        """Schedule the next operation of one job in each of these shops."""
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
        table = np.stack([self.machine[number], self.start[number]], -1).tolist()
        return [table[job][:length] for job, length in enumerate(lengths)]


class View(NamedTuple):
    """The mega-graph, and what its rows of operations and of machines stand for."""

    graph: dict[object, object]
    job_of_row: np.ndarray
    machine_of_row: np.ndarray


class _Window:
    """The next operations of each job, as ``[shops, jobs, WINDOW]``, and when each can run.

    ``duration`` and ``start`` have one more axis, for the machines.
    """

    def __init__(self, shops: Shops) -> None:
        step = shops.next[:, :, None] + np.arange(WINDOW)
        self.shown = shown = step < shops.length[:, :, None]
        self.duration = duration = np.take_along_axis(shops.duration, step[..., None], 2)
        starts, ready = [], shops.ready
        for ahead in range(WINDOW):
            starts.append(np.maximum(ready[:, :, None], shops.free[:, None]))
            end = (starts[-1] + duration[:, :, ahead]).min(2)
            ready = np.where(shown[:, :, ahead], end, ready)
        self.start = np.where(np.isfinite(duration), np.stack(starts, 2), np.inf)
        self.soonest, self.first_end = self.start.min(3), (self.start + duration).min(3)
        self.fastest = duration.min(3)
        first_start = self.soonest[:, :, 0].min(1)
        self.now = np.where(shops.is_done(), shops.free.max(1), first_start)[:, None]


class _Bounds:
    """The work left for each job and machine, and the least time that a shop needs for it."""

    def __init__(self, shops: Shops, window: _Window) -> None:
        unit, now = shops.unit[:, None], window.now
        self.free, self.load = (shops.free - now).clip(min=0) / unit, shops.load.clip(min=0) / unit
        self.work, self.left = shops.work.clip(min=0) / unit, shops.length - shops.next
        job_end = np.where(self.left > 0, (window.soonest[:, :, 0] - now) / unit + self.work, 0)
        self.machine_end = self.free + self.load
        in_use = (self.machine_end > 1e-6).sum(1, keepdims=True).clip(min=1)
        self.mean_end = self.machine_end.sum(1, keepdims=True) / in_use
        self.by_jobs = job_end.max(1, keepdims=True)
        self.by_machines = self.machine_end.max(1, keepdims=True)
        self.bound = np.maximum(self.by_jobs, self.by_machines).clip(min=1e-3)
        self.machine_slack = self.bound - self.free - self.load
        self.job_slack = self.bound - job_end


def look(shops: Shops) -> View:
    """Times count from the earliest possible start, in mean operation lengths."""
    window = _Window(shops)
    bounds = _Bounds(shops, window)
    shop, job, place = window.shown.nonzero()
    op, machine = np.isfinite(window.duration)[window.shown].nonzero()
    options = _of_options(shops, window, bounds, (shop[op], job[op], place[op], machine))
    wanted = np.zeros(shops.free.shape, np.int64)
    np.add.at(wanted, (shop[op], machine), 1)
    busy = wanted > 0
    on = np.stack([op, (busy.cumsum().reshape(busy.shape) - 1)[shop[op], machine]])
    later = (place > 0).nonzero()[0]
    horizon = window.now + _DELAY * (window.first_end[:, :, 0].min(1, keepdims=True) - window.now)
    shares = [end / bounds.bound for end in (bounds.by_jobs, bounds.by_machines, bounds.mean_end)]
    graph: dict[object, object] = {
        "op": {
            "x": _of_operations(shops, window, bounds),
            "legal": (place == 0) & (window.soonest[window.shown] <= horizon[shop, 0]),
            "batch": shop,
        },
        "machine": {"x": _of_machines(shops, bounds, wanted)[busy], "batch": busy.nonzero()[0]},
        ON: {"edge_index": on, "option": options},
        RUNS: {"edge_index": on[::-1].copy(), "option": options},
        AFTER: {"edge_index": np.stack([later, later - 1])},
        "outlook": np.hstack([*shares, _soft(bounds.bound)]),
    }
    return View(graph, job, busy.nonzero()[1])


def _of_operations(shops: Shops, window: _Window, bounds: _Bounds) -> np.ndarray:
    """Its least duration, one over its machines, its soonest start and end, and whether it is next.

    Then of its job: the work left, the slack in two units, the operations left, their mean length,
    and the time that it has waited.
    """
    shown = window.shown
    shop, job, place = shown.nonzero()
    unit, now, bound = shops.unit[shop], window.now[shop, 0], bounds.bound[shop, 0]
    work, slack, left = (table[shop, job] for table in (bounds.work, bounds.job_slack, bounds.left))
    columns = [
        window.fastest[shown] / unit,
        1 / np.isfinite(window.duration[shown]).sum(1),
        (window.soonest[shown] - now) / unit / 2,
        (window.first_end[shown] - now) / unit / 3,
        place == 0,
        work / bound,
        _soft(slack),
        slack / bound,
        _soft(left),
        work / left,
        _soft((shops.ready[shop, job] - now).clip(max=0) / -unit),
    ]
    return np.stack(columns, -1)


def _of_options(
    shops: Shops, window: _Window, bounds: _Bounds, cell: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Its duration, what that adds to the least, its start, and what it adds to the soonest end.

    Then the idle time before it, the machine's slack after it, and whether it is the fastest.
    """
    shop, job, place, machine = cell
    unit, now = shops.unit[shop], window.now[shop, 0]
    duration, start = window.duration[cell], window.start[cell]
    extra = (duration - window.fastest[shop, job, place]) / unit
    columns = [
        duration / unit,
        extra,
        _soft((start - now) / unit),
        _soft((start + duration - window.first_end[shop, job, place]) / unit),
        _soft((start - np.maximum(shops.free[shop, machine], now)) / unit),
        np.tanh((bounds.machine_slack[shop, machine] - extra) / 4),
        extra == 0,
    ]
    return np.stack(columns, -1)


def _of_machines(shops: Shops, bounds: _Bounds, wanted: np.ndarray) -> np.ndarray:
    """Its queue, its expected and its forced load, and its slack in two units.

    Then its lead over the mean machine, and its number of options.
    """
    columns = [
        _soft(bounds.free),
        bounds.load / bounds.bound,
        shops.forced.clip(min=0) / shops.unit[:, None] / bounds.bound,
        _soft(bounds.machine_slack),
        bounds.machine_slack / bounds.bound,
        (bounds.machine_end - bounds.mean_end) / bounds.bound,
        _soft(wanted),
    ]
    return np.stack(columns, -1)


def _soft(amount: np.ndarray) -> np.ndarray:
    """Keeps shops that are larger than any in training within a familiar range."""
    return np.arcsinh(amount) / 2
