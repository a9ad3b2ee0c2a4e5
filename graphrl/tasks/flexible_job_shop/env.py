"""The flexible job shop, whose action is an operation and then one of its machines."""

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
from graphrl.specs.actions import After, SelectNode
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.flexible_job_shop import reference, state
from graphrl.tasks.flexible_job_shop.instances import (
    Jobs,
    Schedule,
    checked,
    generate,
    read,
    shape_of,
)
from graphrl.tasks.instances import Size, draw_size, size_range
from graphrl.tasks.job_shop.reference import gantt

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes


class FlexibleJobShop(BatchedGraphEnv, Problem, HasBaseline):
    """Choose an operation, and then one of the machines that can run it, so that all jobs end soon.

    The graph holds the next two operations of each job, and their machines. An operation is legal
    if it can start about as soon as any. A step costs what it adds to an estimate of the makespan,
    so an episode's return is a constant less its makespan, in mean operation lengths.

    An instance has a list of operations for each job. Each is a dict ``{machine: duration}``, with
    machines from 0.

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

    independent_instances = True
    baseline = staticmethod(reference.most_work_ends_first)

    def __init__(
        self,
        jobs: Size = 10,
        machines: Size = 6,
        *,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        spec = HeteroGraphSpec(
            nodes={
                "op": {"x": state.OP_WIDTH, "legal": Binary(1, dtype=torch.bool)},
                "machine": {"x": state.MACHINE_WIDTH},
            },
            edges={
                state.ON: {"option": state.OPTION_WIDTH},
                state.RUNS: {"option": state.OPTION_WIDTH},
                state.AFTER: {},
            },
            context={"outlook": state.OUTLOOK_WIDTH},
        )
        action = {
            "op": SelectNode(mask="legal", node_type="op"),
            "machine": After("op", SelectNode(node_type="machine"), among="neighbors"),
        }
        super().__init__(
            spec, action=action, num_envs=num_envs, extras={"makespan": 1}, device=device
        )
        self._sizes = size_range(jobs, "jobs", 1), size_range(machines, "machines", 1)
        self._shops = state.Shops(num_envs)

    def new_episodes(self, which: Tensor, instances: Sequence[Jobs] | None = None) -> None:
        for place, number in enumerate(which.nonzero()[:, 0].tolist()):
            if instances is None:
                sizes = (draw_size(self.rng, size) for size in self._sizes)
                jobs = generate(self.rng, *sizes)
            else:
                jobs = checked(instances[place])
            self._shops.load_instance(number, jobs)

    def observe(self) -> Observation:
        self._view = state.look(self._shops)
        return Observation(self._view.graph, extras={"makespan": self._shops.free.max(1)})

    def act(self, action: dict[str, Tensor]) -> Outcome:
        shops, before = self._shops, self._shops.bound()
        job = self._view.job_of_row[action["op"].cpu().numpy()]
        machine = self._view.machine_of_row[action["machine"].cpu().numpy()]
        shops.place(np.arange(self.num_envs), job, machine)
        return Outcome(reward=(before - shops.bound()) / shops.unit, terminated=shops.is_done())

    def read_instance(self, path: StrPath) -> Jobs:
        return read(Path(path))

    def instance_size(self, instance: Jobs) -> int:
        jobs, length, machines = shape_of(checked(instance))
        return max(2 * state.WINDOW * jobs * machines, jobs * length * machines // 50)

    def episode_cost(self, index: int, episode_return: float) -> int:
        return int(self._shops.free[index].max())  # the return has rounding errors

    def current_solution(self, index: int) -> Schedule:
        return self._shops.schedule(index)

    def check_solution(self, instance: Jobs, solution: Schedule) -> int:
        return reference.check(checked(instance), solution)

    def baseline_solution(self, instance: Jobs, samples: int | None, seed: int) -> Schedule:
        return reference.best_of_rules(checked(instance))

    def draw_solution(self, instance: Jobs, solution: Schedule, axes: Axes) -> None:
        gantt(*reference.on_machines(checked(instance), solution), axes)
