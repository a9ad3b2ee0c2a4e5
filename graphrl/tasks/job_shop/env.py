"""The job shop: partial schedules of a batch of shops, and the graph that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Binary

from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import HasBaseline, Observation, Outcome
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.tasks.graphs import Size, Sizes, rows_among
from graphrl.tasks.job_shop import reference
from graphrl.tasks.shop_files import ShopProblem, take_plain_shop
from graphrl.tasks.shops import (
    AFTER,
    ON,
    RUNS,
    Jobs,
    PartlyScheduled,
    checked,
    generate,
    keep_a_part,
    mirrored,
    without_unused_machines,
)

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_DELAY = 0.4  # see Shops
_WINDOW = 3  # how many operations of each job are shown
_NEVER = 2**60


class JobShop(BatchedGraphEnv, ShopProblem[Jobs], HasBaseline):
    """Choose which operation a machine runs next, so that all jobs end soon.

    The graph holds the next three operations of each job, and the machines with work left.
    Operations without a rival start by themselves. A step costs the idle time that it adds, so
    an episode's return is a constant less its makespan, in mean operation lengths.

    An instance has a list of ``(machine, duration)`` for each job, with machines from 0. The extra
    ``makespan`` is in its own units.

    Edges join each operation to its machine, both ways, and to the operation before it. Times count
    from now, in mean operation lengths. The bound is the earliest possible end of the longest job
    or the busiest machine. A job's or machine's slack is how much sooner than that it could end.
    The fields have these columns, some divided by a constant:

    - ``op.x``: the duration; the earliest start; the earliest end; whether it is its job's next. Of
      its job: the work left over the bound; the slack; the operations left; their mean length. Of
      its machine: the work left over the bound; the slack.
    - ``op.legal``: whether it can be chosen, as a rival for the machine that can start soonest.
    - ``machine.x``: when it is free; its work left over the bound; its slack; its operations left.
    - context ``outlook``: the ends of the longest job and of the busiest machine, over the bound;
      the bound; the bound less the mean end of the machines, were they never idle again.
    - ``op.slack``, with ``bounds``: the tightness of its head bound and of its tail bound; the
      highest of each in its job; the sum for the head bounds in its job.
    - ``machine.slack``, with ``bounds``: the highest tightness of each bound on this machine; the
      work that arrives very soon and fairly soon.

    An operation's head is its earliest start, and its tail is its job's work after it. Its machine
    must still run every operation with that head or a later one, which gives a lower bound on the
    makespan. The operations with that tail or a longer one give another. A bound that is ``d``
    below the shop's highest has the tightness ``exp(-d / 2)``.

    Args:
        jobs: the number of jobs in the random shops, or an inclusive range.
        machines: the same for machines.
        bounds: also give each node a ``slack``, from lower bounds that count all the work left.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> jobs = [[(0, 3), (1, 2)], [(0, 1)]]
        >>> found = gr.solve(JobShop.baseline, JobShop, jobs)
        >>> found.objective, found.solution  # the makespan, and each job's start times
        (5, [[0, 3], [3]])
    """

    minimize = independent_instances = True
    baseline = staticmethod(reference.most_work_step)
    _take_shop = staticmethod(take_plain_shop)

    def __init__(
        self,
        jobs: Size = 10,
        machines: Size = 10,
        *,
        bounds: bool = True,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        ops, machine_fields = {"x": 10, "legal": Binary(1, dtype=torch.bool)}, {"x": 4}
        if bounds:
            ops["slack"], machine_fields["slack"] = 5, 4
        spec = HeteroGraphSpec(
            nodes={"op": ops, "machine": machine_fields},
            edges={ON: {}, RUNS: {}, AFTER: {}},
            context={"outlook": 4},
        )
        action = SelectNode(mask="legal", node_type="op")
        super().__init__(
            spec, action=action, num_envs=num_envs, extras={"makespan": 1}, device=device
        )
        self._jobs, self._machines = Sizes(jobs, "jobs", 1), Sizes(machines, "machines", 1)
        self._shops = Shops(num_envs, self._jobs.high, self._machines.high, device)
        self._shows_slack = bounds
        self._reversed: dict[int, Jobs | None] = {}

    def new_episodes(self, which: Tensor, instances: Sequence[Jobs] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                shop = generate(self.rng, self._jobs.draw(self.rng), self._machines.draw(self.rng))
            else:
                shop = instances[place]
            if not isinstance(shop, PartlyScheduled):
                shop = PartlyScheduled(checked(shop), backwards=False, order=[])
            jobs = [job[::-1] for job in shop] if shop.backwards else shop
            self._shops.load_instance(number, without_unused_machines(jobs), shop.order)
            self._reversed[number] = jobs if shop.backwards else None
        shops = self._shops
        total = shops.duration.sum((1, 2)).clamp(min=1)
        self._unit = (total / shops.length.sum(1)).unsqueeze(1)

    def observe(self) -> Observation:
        graph, self._shop_of_row, self._job_of_row = _look(
            self._shops, self._unit, self._shows_slack
        )
        return Observation(graph, extras={"makespan": self._shops.free.amax(1)})

    def act(self, action: Tensor) -> Outcome:
        before = self._shops.mean_end()
        self._shops.dispatch(self._shop_of_row[action], self._job_of_row[action])
        self._shops.dispatch_unopposed()
        reward = (before - self._shops.mean_end()) / self._unit[:, 0]
        return Outcome(reward=reward, terminated=~self._shops.waiting.any(1))

    def instance_size(self, instance: Jobs) -> int:
        return 2 * sum(map(len, checked(instance)))

    def episode_cost(self, index: int, episode_return: float) -> tuple[int, list[list[int]]]:
        # The return has rounding errors, and the makespan has none.
        return int(self._shops.free[index].max()), self.current_solution(index)

    def current_solution(self, index: int) -> list[list[int]]:
        starts, jobs = self._shops.starts(index), self._reversed[index]
        return starts if jobs is None else mirrored(jobs, starts)

    def partial_instance(
        self, instance: Jobs, solution: list[list[int]], rng: np.random.Generator
    ) -> Jobs:
        """The shop with the start of the schedule kept, or with its end kept and time reversed.

        A subclass may have rules that such a schedule breaks, so nothing is kept for it. If it has
        none, give it ``partial_instance = JobShop().partial_instance``.
        """
        if type(self) is not JobShop:
            return instance
        return keep_a_part(checked(instance), solution, rng)

    def check_solution(self, instance: Jobs, solution: list[list[int]]) -> int:
        return reference.check(checked(instance), solution)

    def baseline_solution(self, instance: Jobs, samples: int | None, seed: int) -> list[list[int]]:
        return reference.most_work_remaining(checked(instance))

    def draw_solution(self, instance: Jobs, solution: list[list[int]], axes: Axes) -> None:
        reference.gantt(instance, solution, axes)


class Shops:
    """Builds schedules in time order, one conflict at a time.

    A conflict is on the machine that can start something soonest. It is among the operations
    that can start there within ``_DELAY`` of the way to the earliest end of any of them: 0 gives
    non-delay schedules, 1 about the active ones.
    """

    def __init__(
        self, count: int, jobs: int, machines: int, device: torch.device | str | None
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(count, *shape, dtype=torch.int64, device=device)

        self._job_counts = [0] * count
        # The spare last column lets a finished job point at an operation.
        self.machine, self.duration, self.start = (zeros(jobs, machines + 1) for _ in range(3))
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

    def load_instance(self, number: int, jobs: Jobs, order: Sequence[int]) -> None:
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
        jobs = rivals & ((start == now) | (start - now < _DELAY * (end - now)))
        return jobs, now.where(now < _NEVER, self.free.amax(1, keepdim=True))

    def dispatch(self, shop: Tensor, job: Tensor) -> None:
        """Start the next operation of one job in each of these shops, as early as it can."""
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

    def mean_end(self) -> Tensor:
        """When the machines would end on average if they never idled again; at last, the end."""
        ends = self.free + self.load
        mean = ends.sum(1) / (ends > 0).sum(1).clamp(min=1)
        return mean.where(self.waiting.any(1), ends.amax(1))


def _look(shops: Shops, unit: Tensor, with_slack: bool) -> tuple[dict, Tensor, Tensor]:
    """The mega-graph, and the shop and the job of each of its operations.

    ``unit`` is each shop's mean operation length. :class:`JobShop` lists the columns.
    """
    legal, now = shops.conflict()
    places = torch.arange(_WINDOW, device=now.device)
    step = shops.next.unsqueeze(-1) + places
    shown = step < shops.length.unsqueeze(-1)
    step = step.clamp(max=shops.machine.shape[2] - 1)
    machine = shops.machine.gather(2, step)
    duration = shops.duration.gather(2, step) / unit[:, None]

    # Times count from now, in mean operation lengths.
    free, ready = ((t - now).clamp(min=0) / unit for t in (shops.free, shops.ready))
    starts = []
    for ahead in range(_WINDOW):
        starts.append(ready.maximum(free.gather(1, machine[..., ahead])))
        ready = starts[-1] + duration[..., ahead]
    start = torch.stack(starts, -1)
    work, load = shops.work / unit, shops.load / unit
    job_end, machine_end = (starts[0] + work) * shown[..., 0], free + load
    bounds = job_end.amax(1, keepdim=True), machine_end.amax(1, keepdim=True)
    bound = bounds[0].maximum(bounds[1]).clamp(min=1e-3)
    left = shops.length - shops.next

    shop, job, place = shown.nonzero(as_tuple=True)
    per_op = [duration, start / 2, (start + duration) / 3, (places == 0).expand_as(start)]
    per_job = [work / bound, (bound - job_end) / 4, left / 10, work / left.clamp(min=1)]
    per_op += [feature.unsqueeze(-1).expand_as(start) for feature in per_job]
    load_and_slack = [load / bound, (bound - machine_end) / 4]
    per_op += [column.gather(1, machine.flatten(1)).view_as(start) for column in load_and_slack]
    per_machine = [free, *load_and_slack, shops.waiting / 10]

    busy = shops.waiting > 0
    op = torch.arange(len(shop), device=now.device)
    on = torch.stack([op, rows_among(busy, shop * busy.shape[1] + machine[shown])])
    later = op[place > 0]
    idle = bound - (shops.mean_end().unsqueeze(1) - now) / unit
    ops = {
        "x": torch.stack(per_op, -1)[shown],
        "legal": legal[shop, job] & (place == 0),
        "batch": shop,
    }
    machines = {"x": torch.stack(per_machine, -1)[busy], "batch": busy.nonzero()[:, 0]}
    if with_slack:
        of_ops, of_machines = _slacks(shops, now, unit, step)
        ops["slack"], machines["slack"] = of_ops[shown], of_machines[busy]
    graph = {
        "op": ops,
        "machine": machines,
        ON: {"edge_index": on},
        RUNS: {"edge_index": on.flip(0)},
        AFTER: {"edge_index": torch.stack([later, later - 1])},
        "outlook": torch.cat([bounds[0] / bound, bounds[1] / bound, bound / 15, idle / 4], 1),
    }
    return graph, shop, job


def _slacks(shops: Shops, now: Tensor, unit: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Columns for the operations at ``[shops, jobs, window]`` steps, and for the machines."""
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

    of_jobs = [tight.amax(2, keepdim=True) for tight in both]
    of_jobs.append(both[0].sum(2, keepdim=True) / 3)
    of_ops = [tight.gather(2, step) for tight in both]
    of_ops += [column.expand_as(step) for column in of_jobs]
    zeros = duration.new_zeros(shops.free.shape)
    of_machines = [zeros.scatter_reduce(1, machine, tight.flatten(1), "amax") for tight in both]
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
