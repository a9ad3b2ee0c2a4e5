"""Partial schedules of a batch of shops, padded to one size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from graphrl.tasks.job_shop.instances import Jobs

_NEVER = 2**60


class Shops:
    """Builds schedules in time order, one conflict at a time.

    A conflict is on the machine that can start something soonest. It is among the operations
    that can start there within ``delay`` of the way to the earliest end of any of them: 0 gives
    non-delay schedules, 1 about the active ones.
    """

    def __init__(self, count: int, size: tuple[int, int, int], delay: float, device: Any) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(count, *shape, dtype=torch.int64, device=device)

        jobs, length, machines = size
        self.delay = delay
        # The spare last column lets a finished job point at an operation.
        self.machine, self.duration, self.start = (zeros(jobs, length + 1) for _ in range(3))
        self.length, self.next, self.ready, self.work = (zeros(jobs) for _ in range(4))
        self.free, self.load, self.waiting = (zeros(machines) for _ in range(3))

    def load_instance(self, number: int, jobs: Jobs) -> None:
        for state in vars(self).values():
            if isinstance(state, Tensor):
                state[number] = 0
        width = self.machine.shape[2]
        table = torch.tensor([[*job, *[(0, 0)] * (width - len(job))] for job in jobs])
        self.machine[number, : len(jobs)], self.duration[number, : len(jobs)] = table.unbind(-1)
        self.length[number, : len(jobs)] = torch.tensor(list(map(len, jobs)))
        self.work[number] = self.duration[number].sum(1)
        real = torch.arange(width, device=self.length.device) < self.length[number, :, None]
        machines = self.machine[number][real]
        self.load[number].index_add_(0, machines, self.duration[number][real])
        self.waiting[number].index_add_(0, machines, torch.ones_like(machines))

    def conflict(self) -> tuple[Tensor, Tensor]:
        """The jobs in each shop's next conflict, and the time at which it begins."""
        front = self.next.unsqueeze(-1)
        machine, duration = (t.gather(2, front)[..., 0] for t in (self.machine, self.duration))
        start = self.ready.maximum(self.free.gather(1, machine))
        start = start.masked_fill(self.next == self.length, _NEVER)
        now, first = start.min(1, keepdim=True)
        rivals = (machine == machine.gather(1, first)) & (start < _NEVER)
        end = (start + duration).masked_fill(~rivals, _NEVER).amin(1, keepdim=True)
        jobs = rivals & ((start == now) | (start - now < self.delay * (end - now)))
        return jobs, now.where(now < _NEVER, self.free.amax(1, keepdim=True))

    def dispatch(self, shop: Tensor, job: Tensor) -> None:
        """Start the next operation of one job in each of the given shops, as early as it can."""
        step = self.next[shop, job]
        machine, duration = self.machine[shop, job, step], self.duration[shop, job, step]
        start = self.start[shop, job, step] = self.ready[shop, job].maximum(
            self.free[shop, machine]
        )
        self.ready[shop, job] = self.free[shop, machine] = start + duration
        self.next[shop, job] = step + 1
        self.work[shop, job] -= duration
        self.load[shop, machine] -= duration
        self.waiting[shop, machine] -= 1

    def dispatch_unopposed(self) -> None:
        while True:
            jobs, _ = self.conflict()
            shop, job = (jobs & (jobs.sum(1, keepdim=True) == 1)).nonzero(as_tuple=True)
            if not len(shop):
                return
            self.dispatch(shop, job)
