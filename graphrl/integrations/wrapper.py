"""What the adapters of seeded-on-reset envs share."""

from __future__ import annotations

from typing import Any

from graphrl.envs.graph_env import GraphEnv


class Wrapper(GraphEnv):
    env: Any
    _next_seed: int | None = None

    @property
    def _inner(self) -> Any:
        return self.env

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = seed

    def _reset_inner(self) -> Any:
        seed, self._next_seed = self._next_seed, None
        return self.env.reset(seed=seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.env.close()
        super().close(raise_if_closed=raise_if_closed)
