"""What the adapters of Gymnasium and PettingZoo share: seeds, the env's API and its ``info``."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from graphrl.agents.core import DiscretePart
from graphrl.envs.protocol import Agents
from graphrl.envs.python.adapter import Adapter
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.specs.graph import BaseGraphSpec

Info = Mapping[Any, Any]


class InfoExtras:
    """Entries of ``info`` as extras.

    Many entries come only on some steps, so this keeps the latest value of each in an episode.
    Where several agents report an entry, its value is the mean of each one's latest.
    """

    def __init__(self, names: Iterable[str]) -> None:
        if isinstance(names, str):
            raise TypeError(f"extras must be a list of keys of info, such as ['cost']: {names!r}.")
        self.widths = dict.fromkeys(names, 1)
        self._latest: dict[str, dict[object, float]] = {name: {} for name in self.widths}
        self._has_ended_once = False

    def clear(self) -> None:
        for by_agent in self._latest.values():
            by_agent.clear()

    def read(self, info: object, agent: object = None) -> None:
        for name, by_agent in self._latest.items():
            if isinstance(info, Mapping) and info.get(name) is not None:
                by_agent[agent] = _as_number(name, info[name])

    def values(self) -> dict[str, float]:
        return {
            name: fmean(by_agent.values()) if by_agent else 0.0
            for name, by_agent in self._latest.items()
        }

    def end_episode(self) -> None:
        """Warn of the entries that the first whole episode lacked, as they may be misspelt."""
        missing = [name for name, by_agent in self._latest.items() if not by_agent]
        if missing and not self._has_ended_once:
            warnings.warn(
                f"No info of a whole episode had {missing}, which so count as 0.", stacklevel=2
            )
        self._has_ended_once = True


def _as_number(name: str, value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"info[{name!r}] must be one number to be an extra, got {value!r:.60}.")
    return float(array.item())


class Wrapper(Adapter):
    """Calls the wrapped ``env``, and refuses the older forms of its ``reset`` and ``step``.

    Args:
        texts: the names of the extras that come from the observation, and not from ``info``.
    """

    _advice_on_old_api: ClassVar[str]

    def __init__(
        self,
        env: Any,
        spec: BaseGraphSpec,
        extras: Iterable[str],
        *,
        texts: Iterable[str] = (),
        action: object = None,
        agents: Mapping[str, Agents] | None = None,
    ) -> None:
        logged, text_extras = InfoExtras(extras), dict.fromkeys(texts, str)
        if shared := logged.widths.keys() & text_extras:
            raise ValueError(f"{min(shared)!r} is in extras, and also a text of the observation.")
        super().__init__(spec, action=action, agents=agents, extras=text_extras | logged.widths)
        self.env, self._logged = env, logged
        self._next_seed: int | None = None
        self._asked_for_info = False

    def inner_env(self) -> object:
        return self.env

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = seed

    def _take_seed(self) -> int | None:
        seed, self._next_seed = self._next_seed, None
        return None if seed is None else int(seed) % SEED_LIMIT

    def _reset_inner(self) -> tuple[Any, Info]:
        advice = self._advice_on_old_api
        try:
            result = self.env.reset(seed=self._take_seed())
        except TypeError as error:
            if _takes_seed(getattr(self.env, "unwrapped", self.env)):
                raise
            raise TypeError(f"The env's reset() takes no seed. {advice}") from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping | None):
            raise TypeError(
                f"The env's reset() must return (observation, info), got {result!r:.60}. {advice}"
            )
        return result[0], result[1] or {}

    def _step_inner(self, action: object) -> tuple[Any, Any, Any, Any, Info]:
        result = tuple(self.env.step(action))
        if len(result) != 5:
            raise TypeError(
                "The env's step() must return (observation, reward, terminated, truncated, info), "
                f"got {len(result)} values. {self._advice_on_old_api}"
            )
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, info or {}

    def _ask_for_info(self) -> None:
        """For a controller that got no ``info``, and has found no mask elsewhere."""
        if self._asked_for_info:
            return
        self._asked_for_info = True
        parts = [part for group in self.env_schema.groups for part in group.parts]
        if any(isinstance(part, DiscretePart) for part in parts):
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
