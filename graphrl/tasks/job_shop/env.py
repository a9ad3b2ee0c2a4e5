"""The job shop as a heterogeneous graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Binary

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.inference.play import Policy
from graphrl.specs.actions import SelectNode
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.job_shop import reference
from graphrl.tasks.job_shop.bounds import MACHINE_WIDTH, OP_WIDTH
from graphrl.tasks.job_shop.instances import Jobs, checked, generate, read
from graphrl.tasks.job_shop.rebuilding import Begun, keep_a_part, mirrored, reversed_jobs
from graphrl.tasks.job_shop.shop import Shops
from graphrl.tasks.job_shop.view import AFTER, ON, RUNS, look, mean_end
from graphrl.tasks.sizes import Size, draw_size, size_range
from graphrl.tasks.solution import Solution, solve_with_task, trained_on

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DELAY = 0.4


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
        >>> found = JobShop.solve(JobShop.baseline, jobs)
        >>> found.objective, found.solution  # the makespan, and each job's start times
        (5, [[0, 3], [3]])
    """

    baseline = staticmethod(reference.most_work_step)

    def __init__(
        self,
        jobs: Size = 10,
        machines: Size = 10,
        *,
        bounds: bool = False,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        nodes: Any = {"op": {"x": 10, "legal": Binary(1, dtype=torch.bool)}, "machine": {"x": 4}}
        if bounds:
            nodes["op"]["slack"], nodes["machine"]["slack"] = OP_WIDTH, MACHINE_WIDTH
        spec = HeteroGraphSpec(
            nodes=nodes,
            edges={ON: {}, RUNS: {}, AFTER: {}},
            context={"outlook": 4},
        )
        action = SelectNode(mask="legal", node_type="op")
        super().__init__(
            spec, action=action, num_envs=num_envs, extras={"makespan": 1}, device=device
        )
        self._sizes = size_range(jobs, "jobs", 1), size_range(machines, "machines", 1)
        most_jobs, most_machines = (high for _, high in self._sizes)
        self._shops = Shops(num_envs, (most_jobs, most_machines, most_machines), _DELAY, device)
        self._shows_slack = bounds
        self._reversed: dict[int, Jobs | None] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass's instances, costs or rules may not bear a schedule that is kept or reversed.
        below = cls.__mro__[: cls.__mro__.index(JobShop)]
        if not any("partial_instance" in vars(own) for own in below):
            cls.partial_instance = Problem.partial_instance  # type: ignore[method-assign]

    def _draw(self) -> Jobs:
        sizes = (draw_size(self.rng, size) for size in self._sizes)
        return generate(self.rng, *sizes)

    def new_episodes(self, which: Tensor, instances: Sequence[Jobs] | None = None) -> None:
        numbers = which.nonzero()[:, 0].tolist()
        for place, number in enumerate(numbers):
            given = self._draw() if instances is None else instances[place]
            begun = given if isinstance(given, Begun) else Begun(checked(given), False, [])
            jobs = reversed_jobs(begun) if begun.backwards else begun
            self._shops.load_instance(number, jobs, begun.order)
            self._reversed[number] = jobs if begun.backwards else None
        shops = self._shops
        total = shops.duration.sum((1, 2)).clamp(min=1)
        self._unit = (total / shops.length.sum(1)).unsqueeze(1)

    def observe(self) -> Observation:
        self._view = look(self._shops, self._unit, self._shows_slack)
        return Observation(self._view.graph, extras={"makespan": self._shops.free.amax(1)})

    def act(self, action: Tensor) -> Outcome:
        before = mean_end(self._shops)
        self._shops.dispatch(self._view.shop_of_row[action], self._view.job_of_row[action])
        self._shops.dispatch_unopposed()
        reward = (before - mean_end(self._shops)) / self._unit[:, 0]
        return Outcome(reward=reward, terminated=~self._shops.waiting.any(1))

    def read_instance(self, path: Path) -> Jobs:
        return read(path)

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

        A subclass rebuilds only with its own, or ``partial_instance = JobShop.partial_instance``.
        """
        return keep_a_part(checked(instance), solution, rng)

    def check_solution(self, instance: Jobs, solution: list[list[int]]) -> int:
        return reference.check(checked(instance), solution)

    def baseline_solution(self, instance: Jobs, samples: int | None, seed: int) -> list[list[int]]:
        return reference.most_work_remaining(checked(instance))

    def draw_solution(self, instance: Jobs, solution: list[list[int]], axes: Axes) -> None:
        from graphrl.tasks.job_shop.chart import gantt  # it needs Matplotlib

        gantt(instance, solution, axes)

    @classmethod
    def solve(
        cls,
        policy: Policy,
        instance: Jobs | StrPath,
        *,
        samples: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
    ) -> Solution:
        """Each job's start times, beside the makespan of the most-work-remaining rule.

        Args:
            policy: a policy for this env.
            instance: for each job, a list of ``(machine, duration)`` with machines from 0; or a
                file in the OR-Library or Taillard layout.
            samples: keep the best of this many sampled schedules. None builds one, greedily.
            seconds: in place of ``samples``, sample and then rebuild the best schedule's start or
                end, for this long.
            seed: seeds the sampling.
        """
        jobs = read(Path(instance)) if isinstance(instance, str | os.PathLike) else instance
        machines = [machine + 1 for job in checked(jobs) for machine, _ in job]
        width = max([1, *map(len, jobs), *machines])
        fields = [field.key[-1] for own in trained_on(policy) for field in own.graph.fields]
        sizes, bounds = [len(jobs), width], "slack" in fields
        return solve_with_task(cls, sizes, policy, jobs, samples, seed, seconds, bounds=bounds)
