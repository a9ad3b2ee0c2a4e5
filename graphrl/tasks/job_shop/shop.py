"""Partial schedules of a batch of shops, padded to one size."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from graphrl.tasks.job_shop.instances import Jobs

_NEVER = 2**60


class Shops:
    """Builds schedules in time order, one conflict at a time.

    A conflict is on the machine that can start something soonest. It is among the operations
    that can start there within ``delay`` of the way to the earliest end of any of them: 0 gives
    non-delay schedules, 1 about the active ones.
    """

    def __init__(
        self,
        count: int,
        size: tuple[int, int, int],
        delay: float,
        device: torch.device | str | None,
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(count, *shape, dtype=torch.int64, device=device)

        jobs, length, machines = size
        self.delay = delay
        self._job_counts = [0] * count
        # The spare last column lets a finished job point at an operation.
        self.machine, self.duration, self.start = (zeros(jobs, length + 1) for _ in range(3))
        self.length, self.next, self.ready, self.work = (zeros(jobs) for _ in range(4))
        self.free, self.load, self.waiting = (zeros(machines) for _ in range(3))

    def _make_room(self, jobs: Jobs) -> None:
        """Pad all shops further if this one is larger than any so far."""
        last_machine = max(machine for job in jobs for machine, _ in job)
        more_jobs = max(len(jobs) - self.machine.shape[1], 0)
        more_steps = max(max(map(len, jobs)) + 1 - self.machine.shape[2], 0)
        more_machines = max(last_machine + 1 - self.free.shape[1], 0)
        if more_jobs or more_steps or more_machines:
            for names, padding in (
                (("machine", "duration", "start"), (0, more_steps, 0, more_jobs)),
                (("length", "next", "ready", "work"), (0, more_jobs)),
                (("free", "load", "waiting"), (0, more_machines)),
            ):
                for name in names:
                    setattr(self, name, pad(getattr(self, name), padding))

    def starts(self, number: int) -> list[list[int]]:
        """The start times of each job of one shop."""
        lengths = self.length[number, : self._job_counts[number]].tolist()
        table = self.start[number].tolist()
        return [table[job][:length] for job, length in enumerate(lengths)]

    def load_instance(self, number: int, jobs: Jobs, order: Sequence[int] = ()) -> None:
        """``order`` has the job of each operation to dispatch at once."""
        self._make_room(jobs)
        self._job_counts[number] = len(jobs)
        for state in vars(self).values():
            if isinstance(state, Tensor):
                state[number] = 0
        width = self.machine.shape[2]
        table = torch.tensor([[*job, *[(0, 0)] * (width - len(job))] for job in jobs])
        self.machine[number, : len(jobs)], self.duration[number, : len(jobs)] = table.unbind(-1)
        self.length[number, : len(jobs)] = torch.tensor(list(map(len, jobs)))
        if order:
            self._replay(number, jobs, order)
        steps = torch.arange(width, device=self.length.device)
        left = (self.next[number, :, None] <= steps) & (steps < self.length[number, :, None])
        self.work[number] = (self.duration[number] * left).sum(1)
        machines = self.machine[number][left]
        self.load[number].index_add_(0, machines, self.duration[number][left])
        self.waiting[number].index_add_(0, machines, torch.ones_like(machines))

    def _replay(self, number: int, jobs: Jobs, order: Sequence[int]) -> None:
        """In plain Python, as ``dispatch`` would make a dozen torch calls for each operation."""
        states = self.start, self.next, self.ready, self.free
        start, step, ready, free = (state[number].tolist() for state in states)
        for job in order:
            machine, duration = jobs[job][step[job]]
            start[job][step[job]] = begin = max(ready[job], free[machine])
            ready[job] = free[machine] = begin + duration
            step[job] += 1
        for state, values in zip(states, (start, step, ready, free), strict=True):
            state[number] = torch.tensor(values)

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
