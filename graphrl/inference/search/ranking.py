"""What a search finds, whether that is feasible, and which of two is better."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from numbers import Real
from typing import Any

from graphrl.envs.protocol import Instance, Problem, Solution, objective_of
from graphrl.errors import InfeasibleError

CUT_OFF = (
    "a step limit cut the episode off. If the problem is over at that limit, return "
    "Outcome(terminated=True) there"
)


@dataclass
class BestEpisode:
    """What :func:`solve` returns.

    Attributes:
        actions: the action of each step, in the form in which ``GraphEnv.act`` gets it. A
            selection is a row of the graph that the instance showed on that step.
        episode_return: the sum of all rewards. A team's reward counts once. It is None, and there
            are no actions or extras, if no episode gave the solution.
        extras: each extra on the last step: a float, a text or an array.
        solution: for a :class:`Problem`, its solution.
        objective: for a :class:`Problem`, what ``check_solution`` found.
        instance: what the episode started from. That is the caller's instance, or a part that was
            rebuilt, and then the actions and the return are of that part.
        seconds: the time that the search took.
        source: what gave it last: ``"greedy"``, ``"sample"``, ``"beam"``, ``"rebuild"``,
            ``"improve"``, ``"start"`` or ``"baseline"``.
        used_baseline: whether the env's baseline went into the search.
        interrupted: whether Ctrl-C ended the search.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> found = gr.solve(VertexCover.baseline, VertexCover, nx.star_graph(4))
        >>> found.actions, found.episode_return, found.solution, found.objective
        ([0], 4.0, [0], 1)
        >>> found.baseline
        1
    """

    actions: list[Any]
    episode_return: float | None
    extras: dict[str, Any]
    solution: Any = None
    objective: float | None = None
    instance: object = field(default=None, repr=False, compare=False)
    seconds: float = field(default=0.0, repr=False, compare=False)
    source: str = "greedy"
    used_baseline: bool = False
    interrupted: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        # The figure, or until it is read the function that computes it.
        self._baseline: Callable[[], float | None] | float | None = None

    @property
    def baseline(self) -> float | None:
        """The objective of ``Problem.baseline_solution``, or None if there is no feasible one.

        Unless it went into the search, it is computed when it is first read.
        """
        if callable(self._baseline):
            self._baseline = self._baseline()
        return self._baseline

    def __getstate__(self) -> dict[str, object]:
        # The env may be a lambda, which pickle refuses, so a copy holds the figure itself.
        return vars(self) | {"_baseline": self.baseline}


@dataclass
class Candidate:
    """``cost`` is its ``Problem.episode_cost``, or None if only its objective can be compared."""

    found: BestEpisode
    cost: Any = None
    is_cut_off: bool = False

    @classmethod
    def without_episode(cls, instance: Instance, solution: Solution, source: str) -> Candidate:
        return cls(BestEpisode([], None, {}, solution, instance=instance, source=source))

    @property
    def objective(self) -> float:
        assert self.found.objective is not None, "it is checked first"
        return self.found.objective


class Ranking:
    """Keeps the best feasible candidate for one instance.

    Args:
        problem: the env, if it checks solutions.
        probe: lets some more episodes be checked, if those so far do not show the direction.
    """

    def __init__(
        self, problem: Problem | None, instance: Instance, probe: Callable[[], None]
    ) -> None:
        self._problem, self._instance, self._probe = problem, instance, probe
        self.best: Candidate | None = None
        self.faults: Counter[str] = Counter()
        self._has_whole_episode = False
        self._extremes: list[Candidate] = []  # of the lowest cost and of the highest

    def check(self, candidate: Candidate) -> bool:
        """Whether it is feasible. It then has its objective."""
        if candidate.is_cut_off and (self._problem is None or self._has_whole_episode):
            return self.reject(CUT_OFF)
        costs = candidate.cost if isinstance(candidate.cost, tuple | list) else [candidate.cost]
        if any(isinstance(cost, Real) and math.isnan(cost) for cost in costs):
            return self.reject("its episode_cost was NaN")
        if self._problem is not None and candidate.found.objective is None:
            try:
                solution = candidate.found.solution
                candidate.found.objective = objective_of(self._problem, self._instance, solution)
            except ValueError as error:
                return self.reject(f"check_solution said: {str(error).removesuffix('.')}")
            if candidate.cost is not None:
                by_cost = sorted([*self._extremes, candidate], key=lambda each: each.cost)
                self._extremes = [by_cost[0], by_cost[-1]]
        return True

    def reject(self, reason: str) -> bool:
        self.faults[reason] += 1
        return False

    def offer(self, candidate: Candidate) -> bool:
        """Whether it is the new best."""
        best = self.best
        if best is not None and None not in (best.cost, candidate.cost):
            if not self.is_better(candidate, best):  # which saves the check
                return False
        if not self.check(candidate):
            return False
        self._has_whole_episode |= bool(candidate.found.actions) and not candidate.is_cut_off
        if best is None or self.is_better(candidate, best):
            self.best = candidate
        return self.best is candidate

    def is_better(self, candidate: Candidate, other: Candidate) -> bool:
        both_played = candidate.found.actions and other.found.actions
        if both_played and candidate.is_cut_off != other.is_cut_off:
            return other.is_cut_off
        if candidate.cost is not None and other.cost is not None:
            return bool(candidate.cost < other.cost)
        return self.loss(candidate.objective, other.objective) < 0

    def loss(self, objective: float, other: float) -> float:
        """How much worse the first is."""
        return 0 if objective == other else self._sign * (objective - other)

    @cached_property
    def _sign(self) -> int:
        """1 if a lower objective is better. Unless the env says so, its episodes show it."""
        assert self._problem is not None
        if self._problem.minimize is not None:
            return 1 if self._problem.minimize else -1
        if not self._extremes_differ():
            self._probe()
        if self._extremes_differ():
            return 1 if self._extremes[0].objective < self._extremes[1].objective else -1
        for only, sign in product(self._extremes, (1, -1)):
            is_number = isinstance(only.cost, Real) and only.objective != 0
            if is_number and math.isclose(only.cost, sign * only.objective, rel_tol=1e-5):
                return sign
        raise TypeError(
            f"The episodes of {type(self._problem).__name__} do not show whether a lower objective "
            "is better. Set its class attribute minimize to True or False."
        )

    def _extremes_differ(self) -> bool:
        if not self._extremes:
            return False
        lowest, highest = self._extremes
        return bool(lowest.cost < highest.cost and lowest.objective != highest.objective)

    def result(self) -> BestEpisode:
        if self.best is None:
            reasons = (f"In {count:,}, {reason}." for reason, count in self.faults.most_common(3))
            tried = sum(self.faults.values())
            raise InfeasibleError(f"None of {tried:,} tries was feasible. {' '.join(reasons)}")
        return self.best.found
