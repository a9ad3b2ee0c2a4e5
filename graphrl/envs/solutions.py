"""Check the solutions that a problem's episodes end with."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.envs.instances import give
from graphrl.envs.protocol import Instance, has_solutions, objective_of
from graphrl.envs.vectors import episode_places

SOLUTION_METRICS = ("objective", "feasible")


class CheckedSolutions:
    """Gives each place of a vectorized env its instance, and checks one solution there.

    Spare places repeat the last instance. For an env without solutions, it only gives them.

    Attributes:
        objectives: by place, those of the feasible solutions.
        faults: what ``check_solution`` said of each of the others.
    """

    def __init__(self, vector: EnvBase, instances: Sequence[Instance], first: int = 0) -> None:
        self._places, self._instances, self._first = episode_places(vector), instances, first
        self.objectives: dict[int, float] = {}
        self.faults: list[str] = []
        give(vector, self._instance_at)

    def _instance_at(self, place: int) -> Instance:
        return self._instances[min(self._first + place, len(self._instances) - 1)]

    def check(self, following: TensorDictBase, counted: Tensor | bool = True) -> None:
        """Those of the episodes that are done in a step's ``"next"``, before their reset."""
        ended = following["done"].reshape(-1).cpu() & counted
        for place in ended.nonzero()[:, 0].tolist():
            env, index = self._places[place]
            if not has_solutions(env):
                continue
            try:
                objective = objective_of(env, self._instance_at(place), env.current_solution(index))
                self.objectives[place] = float(objective)
            except Exception as error:  # the hooks need not expect an unfinished episode
                if following["terminated"].reshape(-1)[place] and not isinstance(error, ValueError):
                    raise
                said = str(error).removesuffix(".")
                self.faults.append(f"{type(env).__name__}.check_solution said: {said}.")

    def as_extras(self, count: int) -> dict[str, list[float]]:
        """The ``SOLUTION_METRICS`` of the first ``count`` places."""
        if not has_solutions(self._places[0][0]):
            return {}
        return {
            "objective": [self.objectives.get(place, math.nan) for place in range(count)],
            "feasible": [float(place in self.objectives) for place in range(count)],
        }
