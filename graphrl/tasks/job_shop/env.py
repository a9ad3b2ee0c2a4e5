"""The job shop as a heterogeneous graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.instances import Size, draw_size, size_range
from graphrl.tasks.job_shop import reference, state
from graphrl.tasks.job_shop.instances import (
    Jobs,
    PartlyScheduled,
    checked,
    generate,
    keep_a_part,
    mirrored,
    read,
    reversed_jobs,
)

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

_DELAY = 0.4  # see Shops


class JobShop(BatchedGraphEnv, Problem, HasBaseline):
    """Choose which operation a machine runs next, so that all jobs end soon.

    The graph holds the next three operations of each job, and the machines with work left.
    Operations without a rival start by themselves. A step costs the idle time that it adds, so
    an episode's return is a constant less its makespan, in mean operation lengths.

    An instance has a list of ``(machine, duration)`` for each job, with machines from 0.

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

    independent_instances = True
    baseline = staticmethod(reference.most_work_step)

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
            ops["slack"], machine_fields["slack"] = state.OP_SLACK_WIDTH, state.MACHINE_SLACK_WIDTH
        spec = HeteroGraphSpec(
            nodes={"op": ops, "machine": machine_fields},
            edges={state.ON: {}, state.RUNS: {}, state.AFTER: {}},
            context={"outlook": 4},
        )
        action = SelectNode(mask="legal", node_type="op")
        super().__init__(
            spec, action=action, num_envs=num_envs, extras={"makespan": 1}, device=device
        )
        self._sizes = size_range(jobs, "jobs", 1), size_range(machines, "machines", 1)
        most_jobs, most_machines = (high for _, high in self._sizes)
        size = most_jobs, most_machines, most_machines
        self._shops = state.Shops(num_envs, size, _DELAY, device)
        self._shows_slack = bounds
        self._reversed: dict[int, Jobs | None] = {}

    def _draw(self) -> Jobs:
        sizes = (draw_size(self.rng, size) for size in self._sizes)
        return generate(self.rng, *sizes)

    def new_episodes(self, which: Tensor, instances: Sequence[Jobs] | None = None) -> None:
        numbers = which.nonzero()[:, 0].tolist()
        for place, number in enumerate(numbers):
            shop = self._draw() if instances is None else instances[place]
            if not isinstance(shop, PartlyScheduled):
                shop = PartlyScheduled(checked(shop), backwards=False, order=[])
            jobs = reversed_jobs(shop) if shop.backwards else shop
            self._shops.load_instance(number, jobs, shop.order)
            self._reversed[number] = jobs if shop.backwards else None
        shops = self._shops
        total = shops.duration.sum((1, 2)).clamp(min=1)
        self._unit = (total / shops.length.sum(1)).unsqueeze(1)

    def observe(self) -> Observation:
        self._view = state.look(self._shops, self._unit, self._shows_slack)
        return Observation(self._view.graph, extras={"makespan": self._shops.free.amax(1)})

    def act(self, action: Tensor) -> Outcome:
        before = state.mean_end(self._shops)
        self._shops.dispatch(self._view.shop_of_row[action], self._view.job_of_row[action])
        self._shops.dispatch_unopposed()
        reward = (before - state.mean_end(self._shops)) / self._unit[:, 0]
        return Outcome(reward=reward, terminated=~self._shops.waiting.any(1))

    def read_instance(self, path: StrPath) -> Jobs:
        return read(Path(path))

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
