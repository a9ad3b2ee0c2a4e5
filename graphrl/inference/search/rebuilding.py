"""Let the policy rebuild parts of a solution, many at once."""

from __future__ import annotations

import copy
import math
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from graphrl.envs.protocol import Instance, Problem, Solution, objective_of, overrides, part_of
from graphrl.inference.search.ranking import Candidate, Ranking

_ALLOWANCE = 0.25  # of the median loss of a part that came out worse
_MISFITS_TO_WARN = 100


@dataclass(frozen=True)
class _Part:
    """``solution`` is what it had when it was cut out; None for a ``partial_instance``."""

    instance: Instance
    solution: Solution = None


class Rebuilder:
    """Cuts parts from the current solution, and takes back those that are good enough.

    The current solution may be worse than the best by an allowance, so that it can leave a local
    optimum. That is record-to-record travel, with an allowance that falls to zero at the end.

    Args:
        polish: gives a candidate for an instance after the env's local search, if that pays.
    """

    def __init__(
        self,
        problem: Problem,
        instance: Instance,
        ranking: Ranking,
        rng: np.random.Generator,
        polish: Callable[[Instance, Candidate], Candidate],
    ) -> None:
        self._problem, self._instance, self._ranking = problem, instance, ranking
        self._rng, self._polish = rng, polish
        self._best: Candidate | None = None
        self._parts: dict[int, _Part] = {}
        self._losses: deque[float] = deque(maxlen=100)
        self._misfits, self._has_pasted = 0, False

    def _current_and_best(self) -> tuple[Candidate, Candidate]:
        """It goes on from any new best, whatever found that."""
        assert self._ranking.best is not None
        if self._ranking.best is not self._best:
            self._best = best = self._ranking.best
            # cut_part gets this solution, and the best must stay whole whatever that does.
            found = replace(best.found, solution=copy.deepcopy(best.found.solution))
            self._current = replace(best, found=found)
        return self._current, self._ranking.best

    def cut(self, place: int) -> Instance:
        """The instance for a new episode at this place of the batch."""
        problem, solution = self._problem, self._current_and_best()[0].found.solution
        if overrides(problem, "partial_instance"):
            instance = problem.partial_instance(self._instance, copy.deepcopy(solution), self._rng)
            if instance is None:
                raise TypeError(f"{type(problem).__name__}.partial_instance returned None.")
            self._parts[place] = _Part(instance)
        else:
            self._parts[place] = _Part(*part_of(problem, self._instance, solution, self._rng))
        return self._parts[place].instance

    def take(self, place: int, rebuilt: Candidate, share_left: float) -> None:
        """``share_left`` is that of the search's time."""
        (current, best), ranking, part = self._current_and_best(), self._ranking, self._parts[place]
        allowance = _ALLOWANCE * share_left * median(self._losses or [0])
        if part.solution is None:
            rebuilt = self._polish(self._instance, rebuilt)
        else:
            rebuilt = self._polish(part.instance, rebuilt)
            left = max(allowance - abs(current.objective - best.objective), 0)
            if not self._is_worth_pasting(part, rebuilt, left):
                return
            if not (self._paste(part, rebuilt) and ranking.check(rebuilt)):
                self._count_misfit()
                return
            self._has_pasted = True
        if not ranking.check(rebuilt) or ranking.offer(rebuilt):
            return
        behind = abs(rebuilt.objective - best.objective)
        if behind and part.solution is None:
            self._losses.append(behind)
        if behind <= allowance or not ranking.is_better(current, rebuilt):
            self._current = rebuilt

    def _is_worth_pasting(self, part: _Part, rebuilt: Candidate, allowance: float) -> bool:
        """Most parts are judged here, at a cost that follows their own size."""
        try:
            before = objective_of(self._problem, part.instance, part.solution)
        except Exception as error:
            error.add_note("This is about a part and its solution, as cut_part gave them.")
            raise
        try:
            after = objective_of(self._problem, part.instance, rebuilt.found.solution)
        except ValueError:
            return False
        if math.isclose(after, before):
            return False
        if (loss := self._ranking.loss(after, before)) > 0:
            self._losses.append(loss)
        return loss <= allowance

    def _count_misfit(self) -> None:
        self._misfits += 1
        if self._misfits == _MISFITS_TO_WARN and not self._has_pasted:
            warnings.warn(
                f"{type(self._problem).__name__}.paste_part has given no feasible solution in "
                f"{self._misfits} tries, so rebuilding parts gains nothing.",
                stacklevel=2,
            )

    def _paste(self, part: _Part, rebuilt: Candidate) -> bool:
        """Make it a candidate for the whole instance, unless its place has changed meanwhile."""
        solution, new = copy.deepcopy(self._current.found.solution), rebuilt.found.solution
        whole = self._problem.paste_part(self._instance, solution, part.instance, new)
        rebuilt.found.solution, rebuilt.cost = whole, None
        if not rebuilt.found.actions:  # no episode of the part gave it
            rebuilt.found.instance = self._instance
        return whole is not None
