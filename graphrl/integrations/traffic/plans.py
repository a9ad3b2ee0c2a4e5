"""What a light's own plan says: the phases to choose from, and how to get from one to another.

A state has one of SUMO's letters per movement: G or g for green, y for yellow, r for red.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

STEP, YELLOW, LEAST_GREEN = 5, 3, 7  # seconds


class Plan(NamedTuple):
    phases: list[str]
    """The green states, without those that only let pedestrians clear a crossing."""
    crossings: set[int]
    """The movements that are pedestrian crossings."""
    clearance: int
    """For how many seconds a crossing is red before the yellow of a change begins."""

    def change(self, old: str, new: str) -> list[str]:
        """The state to show in each second, for one step or until the next change may begin."""
        ending = _green(old) - _green(new)
        cleared = _with_letter(old, ending & self.crossings, "r")
        yellow = _with_letter(cleared, ending - self.crossings, "y")
        if ending & self.crossings:
            return [cleared] * self.clearance + [yellow] * YELLOW + [new] * LEAST_GREEN
        return [yellow] * YELLOW + [new] * (STEP - YELLOW)


def read_plan(states: Sequence[str], seconds: Sequence[float], crossings: set[int]) -> Plan:
    """``states`` and ``seconds`` are the phases of a cycle, and how long each lasts."""
    count = len(states)
    opens = [bool(_green(states[i]) - _green(states[i - 1])) for i in range(count)]
    clearing, longest = set(), 0.0
    for i, state in enumerate(states):
        before = states[i - 1]
        if not (_green(before) - _green(state)) & crossings:
            continue
        if not opens[i] and "y" not in before:
            clearing.add(state)
        # Those on the crossing have until the plan next turns something green.
        following, time_to_cross = i, 0.0
        while not opens[following]:
            time_to_cross += seconds[following]
            following = (following + 1) % count
        longest = max(longest, time_to_cross)
    phases = [state for state in states if _green(state) and "y" not in state]
    phases = [state for state in dict.fromkeys(phases) if state not in clearing]
    return Plan(phases, crossings, max(math.ceil(longest) - YELLOW, 0))


def _green(state: str) -> set[int]:
    return {movement for movement, letter in enumerate(state) if letter in "Gg"}


def _with_letter(state: str, movements: set[int], letter: str) -> str:
    return "".join(letter if i in movements else own for i, own in enumerate(state))
