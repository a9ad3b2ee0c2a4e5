"""Partial schedules of a batch of flexible shops, padded to one size."""

from __future__ import annotations

import numpy as np

from graphrl.tasks.flexible_job_shop.instances import Jobs, shape_of
from graphrl.tasks.flexible_job_shop.reference import Schedule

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
        """Schedule the next operation of one job in each of the given shops."""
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
