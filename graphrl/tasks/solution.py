"""A policy's checked answer to an instance, beside that of a baseline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Solution:
    """A policy's answer to one instance, verified by code that is independent of the env.

    Attributes:
        objective: the value of ``solution``.
        solution: the answer, in the instance's own labels.
        seconds: the time that the policy and the env took.
        baseline: the objective of the task's non-learned method.
    """

    objective: float
    solution: list[Any]
    seconds: float
    baseline: float
