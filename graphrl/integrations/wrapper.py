"""What the adapters of seeded-on-reset envs share."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from graphrl.agents.part import DiscretePart
from graphrl.envs.python.adapter import Adapter
from graphrl.envs.seeding import SEED_LIMIT


class Wrapper(Adapter):
    """Calls the wrapped ``env``, and refuses the older forms of its ``reset`` and ``step``."""

    env: Any
    _advice_on_old_api: ClassVar[str]
    _next_seed: int | None = None
    _asked_for_info = False

    def inner_env(self) -> object:
        return self.env

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = seed

    def _take_seed(self) -> int | None:
        seed, self._next_seed = self._next_seed, None
        return None if seed is None else int(seed) % SEED_LIMIT

    def _reset_inner(self) -> tuple[Any, Any]:
        return self._reset_env(self.env, self._take_seed())

    @classmethod
    def _reset_env(cls, env: Any, seed: int | None) -> tuple[Any, Any]:
        try:
            result = env.reset(seed=seed)
        except TypeError as error:
            if _takes_seed(getattr(env, "unwrapped", env)):
                raise
            raise TypeError(f"The env's reset() takes no seed. {cls._advice_on_old_api}") from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping | None):
            raise TypeError(
                f"The env's reset() must return (observation, info), got {result!r:.60}. "
                + cls._advice_on_old_api
            )
        return result[0], result[1]

    def _step_inner(self, action: Any) -> tuple[Any, ...]:
        result = tuple(self.env.step(action))
        if len(result) != 5:
            raise TypeError(
                "The env's step() must return (observation, reward, terminated, truncated, info), "
                f"got {len(result)} values. {self._advice_on_old_api}"
            )
        return result

    def _ask_for_info(self) -> None:
        """For a controller that got no ``info``, and has found no mask elsewhere."""
        parts = [part for group in self._declared.env_schema.groups for part in group.parts]
        if any(isinstance(part, DiscretePart) for part in parts) and not self._asked_for_info:
            self._asked_for_info = True
            warnings.warn(
                "The controller got no info, so it cannot obey an action mask in there. Call it "
                "as control(observation, info).",
                stacklevel=4,
            )

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.env.close()
        super().close(raise_if_closed=raise_if_closed)


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
