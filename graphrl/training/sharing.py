"""How the processes of a run share out the instances that a function gives."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from graphrl.envs.instances import InstanceSource, is_function
from graphrl.envs.protocol import Instance
from graphrl.settings import parameters_of


@dataclass
class InstanceShare:
    """One process's part of a sequence of instances: every ``count``-th, from ``number`` on.

    Attributes:
        seed: that of the sequence, which all processes have alike.
        drawn: how far into the sequence the run has come. A resumed run goes on from there.
    """

    seed: int
    number: int = 0
    count: int = 1
    drawn: int = 0

    def split(self, parts: int) -> list[InstanceShare]:
        numbers = range(self.number * parts, (self.number + 1) * parts)
        return [replace(self, number=number, count=self.count * parts) for number in numbers]

    def advance(self, drawn: int) -> None:
        self.drawn = max(self.drawn, drawn)

    def stream(self, source: InstanceSource, seed: int) -> Iterator[Instance]:
        """What this process trains on. ``seed`` is one that no other process has."""
        return self._take_turns(source) if _is_sequence(source) else source.stream(seed)

    def _take_turns(self, source: InstanceSource) -> Iterator[Instance]:
        first = self.drawn + (self.number - self.drawn) % self.count
        numbered = enumerate(source.stream(self.seed), 1)
        for drawn, instance in islice(numbered, first, None, self.count):
            self.advance(drawn)
            yield instance


def _is_sequence(source: InstanceSource) -> bool:
    """Whether another seed may give the same instances in the same order."""
    if not is_function(function := source.argument):
        return False
    return inspect.isgeneratorfunction(function) or "rng" not in parameters_of(function)
