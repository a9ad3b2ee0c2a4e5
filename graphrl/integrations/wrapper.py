"""What the adapters of Gymnasium and PettingZoo share: seeds, the env's API and its ``info``."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from statistics import fmean
from typing import Any, ClassVar, NoReturn

import numpy as np

from graphrl.envs.adapter import Adapter
from graphrl.envs.protocol import Agents
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.specs.graph import BaseGraphSpec

Info = Mapping[Any, Any]


class MissingInfo(Mapping[Any, Any]):
    """Stands for the ``info`` that a controller did not get. Reading it asks for the real one."""

    def __getitem__(self, key: object) -> NoReturn:
        self.refuse()

    def __iter__(self) -> Iterator[Any]:
        self.refuse()

    def __len__(self) -> int:
        self.refuse()

    @staticmethod
    def refuse() -> NoReturn:
        raise TypeError(
            "The controller got no info, which may hold an action mask. Call it as "
            "control(observation, info), with {} if there is none."
        )


class Wrapper(Adapter):
    """Calls the wrapped ``env``, and refuses the older forms of its ``reset`` and ``step``.

    Args:
        extras: keys of ``info``. Many come only on some steps, so the latest value in an episode
            counts, and it is NaN until there is one. Where several agents report one, it is the
            mean of each one's latest.
        costs: keys of ``info`` that are summed over an episode. An extra named "cost" is one too,
            as envs for safe RL report a step's cost there.
        texts: the names of the extras that come from the observation.
    """

    _advice_on_old_api: ClassVar[str]

    def __init__(
        self,
        env: Any,
        spec: BaseGraphSpec,
        extras: Iterable[str],
        costs: Iterable[str],
        texts: Iterable[str] = (),
        action: object = None,
        agents: Mapping[str, Agents] | None = None,
    ) -> None:
        for name, keys in (("extras", extras), ("costs", costs)):
            if isinstance(keys, str):
                raise TypeError(f"{name} must be a list of keys of info, such as [{keys!r}].")
        widths, text_extras = dict.fromkeys(extras, 1), dict.fromkeys(texts, str)
        if shared := widths.keys() & text_extras:
            raise ValueError(f"{min(shared)!r} is in extras, and also a text of the observation.")
        super().__init__(spec, action=action, agents=agents, extras=text_extras | widths)
        self.env = env
        self._reported: dict[str, dict[object, float]] = {name: {} for name in widths}
        self._cost_names = {*costs, *widths.keys() & {"cost"}}
        self._unseen_costs = set(costs)
        self._next_seed: int | None = None
        self._has_ended_an_episode = False

    def inner_env(self) -> object:
        return self.env

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = None if seed is None else int(seed) % SEED_LIMIT

    def _reset_inner(self) -> object:
        seed, self._next_seed = self._next_seed, None
        self._reported = {name: {} for name in self._reported}
        try:
            return self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            advice = self._advice_on_old_api
            raise TypeError(f"The env's reset() takes no seed. {advice}") from error

    def _first_observation(self) -> tuple[Any, Info]:
        result = self._reset_inner()
        match result:
            case [observation, Mapping() | None as info]:
                return observation, info or {}
        raise TypeError(
            f"The env's reset() must return (observation, info), got {result!r:.60}. "
            f"{self._advice_on_old_api}"
        )

    def _step_inner(self, action: object) -> tuple[Any, Any, Any, Any, Info]:
        result = tuple(self.env.step(action))
        if len(result) != 5:
            raise TypeError(
                "The env's step() must return (observation, reward, terminated, truncated, info), "
                f"got {len(result)} values. {self._advice_on_old_api}"
            )
        return *result[:4], result[4] or {}

    def _note_extras(self, info: object, agent: object = None) -> None:
        for name, by_agent in self._reported.items():
            if not math.isnan(number := _number_in(info, name)):
                by_agent[agent] = number

    def _costs_in(self, *infos: object) -> dict[str, float] | None:
        """Those of one step, summed over the ``infos`` that have them."""
        costs: dict[str, float] = {}
        for name, info in product(self._cost_names, infos):
            if not math.isnan(number := _number_in(info, name)):
                costs[name] = costs.get(name, 0) + number
        self._unseen_costs -= costs.keys()
        return costs or None

    def _latest_extras(self) -> dict[str, float]:
        return {
            name: fmean(by_agent.values()) if by_agent else math.nan
            for name, by_agent in self._reported.items()
        }

    def _warn_of_missing_extras(self) -> None:
        missing = [name for name, by_agent in self._reported.items() if not by_agent]
        missing += sorted(self._unseen_costs)
        if missing and not self._has_ended_an_episode:
            warnings.warn(
                f"No info of the first episode had {missing}, so it has no value for them. Are "
                "they misspelt?",
                stacklevel=2,
            )
        self._has_ended_an_episode = True

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.env.close()
        super().close(raise_if_closed=raise_if_closed)


def _number_in(info: object, name: str) -> float:
    """NaN if there is none."""
    if not isinstance(info, Mapping) or (value := info.get(name)) is None:
        return math.nan
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"info[{name!r}] must be one number to be an extra or a cost, got {value!r:.60}."
        )
    return float(array.item())
