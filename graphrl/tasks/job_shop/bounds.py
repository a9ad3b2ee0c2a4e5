"""Lower bounds on the makespan from single machines, as features of operations and machines."""

from __future__ import annotations

import torch
from torch import Tensor

from graphrl.tasks.job_shop.shop import Shops

OP_WIDTH, MACHINE_WIDTH = 5, 4


def slacks(shops: Shops, now: Tensor, unit: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Columns for the operations at ``[shops, jobs, window]`` steps, and for the machines.

    An operation's head is its earliest start, and its tail is the work of its job after it. Its
    machine must run all that have a later head after that head, and all that have a longer tail
    before that tail. These are two bounds, and a slack is how far one is below the highest. It is
    shown as ``exp(-slack / 2)``, in mean operation lengths.

    An operation has these two, the highest of each in its job, and the sum of the first there. A
    machine has the highest of each, and the work that arrives very soon and fairly soon.
    """
    steps = torch.arange(shops.machine.shape[2], device=now.device)
    left = (shops.next[..., None] <= steps) & (steps < shops.length[..., None])
    duration, machine = shops.duration * left / unit[..., None], shops.machine.flatten(1)
    free = ((shops.free - now).clamp(min=0) / unit).gather(1, machine).view_as(duration)
    done = duration.cumsum(2)
    tail, before = done[..., -1:] - done, done - duration
    ready = ((shops.ready - now).clamp(min=0) / unit)[..., None]
    head = before + ((free - before) * left).cummax(2).values.maximum(ready)

    by_head = (head + _work_from(head, duration, machine)) * left
    by_tail = (free + _work_from(tail, duration, machine) + tail) * left
    highest = by_head.maximum(by_tail).maximum((head + duration + tail) * left).amax((1, 2), True)
    both = [torch.exp((bound - highest) / 2) * left for bound in (by_head, by_tail)]

    of_jobs = [own.amax(2, keepdim=True) for own in both] + [both[0].sum(2, keepdim=True) / 3]
    of_ops = [own.gather(2, step) for own in both] + [own.expand_as(step) for own in of_jobs]
    zeros = duration.new_zeros(shops.free.shape)
    of_machines = [zeros.scatter_reduce(1, machine, own.flatten(1), "amax") for own in both]
    for span in (1, 4):
        arriving = duration * torch.exp(-head / span) / span
        of_machines.append(zeros.scatter_add(1, machine, arriving.flatten(1)))
    return torch.stack(of_ops, -1), torch.stack(of_machines, -1)


def _work_from(key: Tensor, duration: Tensor, machine: Tensor) -> Tensor:
    """For each operation, its own work and that on its machine with a higher ``key``."""
    by_key = key.flatten(1).argsort(dim=1, descending=True, stable=True)
    order = by_key.gather(1, machine.gather(1, by_key).argsort(dim=1, stable=True))
    machines, durations = machine.gather(1, order), duration.flatten(1).gather(1, order)
    total = durations.cumsum(1)
    is_first = machines != machines.roll(1, 1)
    earlier = ((total - durations) * is_first).cummax(1).values
    return torch.empty_like(total).scatter_(1, order, total - earlier).view_as(duration)
