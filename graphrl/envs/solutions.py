"""Check the solutions that a problem's episodes end with."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensordict import TensorDictBase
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

    def check(self, following: TensorDictBase, counted: Tensor | bool = True) -> None:
        """Those of the episodes that are done in a step's ``"next"``, before their reset."""
        ended = following["done"].reshape(-1).cpu() & counted
        for place in ended.nonzero()[:, 0].tolist():
            env, index = self._places[place]
            if has_solutions(env):
                try:
                    objective = objective_of(
                        env, self._instance_at(place), env.current_solution(index)
                    )
                    self._objectives[place] = float(objective)
                except Exception as error:  # the hooks need not expect an unfinished episode
                    if following["terminated"].reshape(-1)[place] and not isinstance(
                        error, ValueError
                    ):
                        raise
                    said = str(error).removesuffix(".")
                    self.faults.append(f"{type(env).__name__}.check_solution said: {said}.")

    @property
    def all_failed(self) -> bool:
        return bool(self.faults) and not self._objectives

    def as_extras(self, count: int) -> dict[str, list[float]]:
        """The ``SOLUTION_METRICS`` of the first ``count`` places."""
        if not has_solutions(self._places[0][0]):
            return {}
        return {
            "objective": [self._objectives.get(place, math.nan) for place in range(count)],
            "feasible": [float(place in self._objectives) for place in range(count)],
        }
