"""A policy's checked answer to an instance, beside that of a baseline."""

from __future__ import annotations

import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from graphrl.agents.schema import EnvSchema
from graphrl.envs.hooks import Problem, objective_of
from graphrl.factories import parameters_of
from graphrl.inference.play import MakeEnv, Policy
from graphrl.inference.solving import solve
from graphrl.policy.trunk import trunks_of


@dataclass(frozen=True)
class Solution:
    """A policy's answer to one instance, verified by code that is independent of the env.

    Attributes:
        objective: the value of ``solution``.
        solution: the answer, in the instance's own labels.
        seconds: the time that the policy and the env took.
        baseline: the objective of the task's non-learned method, if it has one.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> found = VertexCover.solve(VertexCover.baseline, nx.path_graph("abc"))
        >>> found.solution, found.objective, found.baseline
        (['b'], 1, 1)
    """

    objective: float
    solution: list[Any]
    seconds: float
    baseline: float | None


def solve_with_task(
    task: Any,
    sizes: Sequence[int],
    policy: Policy,
    instance: Any,
    samples: int | None,
    seed: int,
    seconds: float | None,
    **form: bool,
) -> Solution:
    """The ``solve`` of a built-in task. A user's subclass is made with the instance's ``sizes``.

    ``form`` has the options of the task that ``policy`` was trained with. A subclass that does not
    take one has made that choice itself.
    """
    form = {name: True for name, used in form.items() if used and name in parameters_of(task)}
    if "instances" not in inspect.signature(task.new_episodes).parameters:
        task = _always_starting_from(task, instance)
    env = partial(task, *sizes, **form) if extends_a_task(task) else partial(task, **form)
    return solve_beside_baseline(policy, env, env(num_envs=1), instance, samples, seed, seconds)


def trained_on(policy: Policy) -> list[EnvSchema]:
    """The fields and actions that a policy's networks were built for. A function has none."""
    return [trunk.env_schema for trunk in trunks_of(policy)]


def extends_a_task(kind: type) -> bool:
    return any(map(_is_ours, kind.__mro__[1:]))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("graphrl.tasks")


def _always_starting_from(subclass: type[Any], instance: Any) -> type[Any]:
    """For a subclass whose ``new_episodes(which)`` calls the task's, and passes no instances."""
    task: Any = next(filter(_is_ours, subclass.__mro__))

    class Given(task):
        def new_episodes(self, which: Tensor) -> None:
            super().new_episodes(which, [instance] * int(which.sum()))

    class Solving(subclass, Given):
        def new_episodes(self, which: Tensor, instances: object = None) -> None:
            super().new_episodes(which)

    return Solving


def solve_beside_baseline(
    policy: Policy,
    env: MakeEnv,
    problem: Problem,
    instance: Any,
    samples: int | None,
    seed: int,
    seconds: float | None,
) -> Solution:
    """Solve an instance that has been read. ``problem`` is one of the envs that ``env`` makes."""
    started = time.perf_counter()
    best = solve(policy, env, instance, samples=samples, seconds=seconds, seed=seed)
    spent = time.perf_counter() - started
    assert best.objective is not None
    try:
        other = problem.baseline_solution(instance, samples, seed)
        baseline = None if other is None else objective_of(problem, instance, other)
    except Exception as error:
        error.add_note("This is about baseline_solution(instance, samples, seed), not the policy.")
        raise
    return Solution(best.objective, best.solution, spent, baseline)
