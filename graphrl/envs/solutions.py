"""Check the solutions that a problem's episodes end with."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.envs.instances import give
from graphrl.envs.protocol import Instance, has_solutions, objective_of
from graphrl.envs.vectors import episode_places

SOLUTION_METRICS = ("objective", "feasible")


class CheckedSolutions:
    """Gives each place of a vectorized env its instance, and checks one solution there.

    For an env without solutions, it only gives the instances.

    Attributes:
        faults: what ``check_solution`` said of each that is not feasible.
    """

    def __init__(self, vector: EnvBase, instance_at: Callable[[int], Instance]) -> None:
        give(vector, instance_at)
        self._places, self._instance_at = episode_places(vector), instance_at
        self._objectives: dict[int, float] = {}
        self.faults: list[str] = []

    def check(self, ended: Tensor) -> None:
        """Call it before the envs with a true flag are reset."""
        for place in ended.nonzero()[:, 0].tolist():
            env, index = self._places[place]
            if has_solutions(env):
                try:
                    objective = objective_of(
                        env, self._instance_at(place), env.current_solution(index)
                    )
                    self._objectives[place] = float(objective)
                except ValueError as error:
                    self.faults.append(f"{type(env).__name__}.check_solution said: {error}")

    def as_extras(self, count: int) -> dict[str, list[float]]:
        """The ``SOLUTION_METRICS`` of the first ``count`` places."""
        if not has_solutions(self._places[0][0]):
            return {}
        return {
            "objective": [self._objectives.get(place, math.nan) for place in range(count)],
            "feasible": [float(place in self._objectives) for place in range(count)],
        }
