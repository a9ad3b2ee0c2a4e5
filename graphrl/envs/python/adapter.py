"""What a controller needs from an env that wraps another library's."""

from __future__ import annotations

import abc
from collections.abc import Collection
from typing import Any, NamedTuple

from graphrl.envs.hooks import HasInnerEnv
from graphrl.envs.protocol import Observation
from graphrl.envs.python.env import GraphEnv


class BareStep(NamedTuple):
    """What the wrapped env's ``reset`` (then ``first`` is true) or ``step`` returned."""

    seen: Any
    info: Any
    terminated: Any
    truncated: Any
    first: bool


class Adapter(GraphEnv, HasInnerEnv):
    """Translates for the wrapped env, also while someone else steps that."""

    @abc.abstractmethod
    def read_bare(self, given: BareStep, hidden: Collection[str]) -> Observation | None:
        """Without the agents that have ended, or None if it is the turn of such a one.

        The ``hidden`` fields are not needed, and may be missing.
        """

    @abc.abstractmethod
    def bare_action(self, action: Any) -> Any:
        """What ``act`` would get for the latest observation, as the wrapped env takes it."""
