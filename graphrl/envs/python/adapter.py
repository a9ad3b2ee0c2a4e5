"""What a controller needs from an env that wraps another library's."""

from __future__ import annotations

import abc
from typing import Any

from graphrl.envs.hooks import HasInnerEnv
from graphrl.envs.protocol import Observation
from graphrl.envs.python.env import GraphEnv


class Adapter(GraphEnv, HasInnerEnv):
    """Translates for the wrapped env, also while someone else steps that."""

    @abc.abstractmethod
    def read_bare(
        self, seen: Any, info: Any, terminated: Any, truncated: Any, first: bool
    ) -> Observation:
        """What the wrapped env's ``reset`` or ``step`` returned, with only the agents that act."""

    @abc.abstractmethod
    def bare_action(self, action: Any) -> Any:
        """What ``act`` would get for the latest observation, as the wrapped env takes it."""
