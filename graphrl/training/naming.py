"""Check the agents and costs that a run's settings name against those that its env shows."""

from __future__ import annotations

from dataclasses import replace

from graphrl.envs.accounts import costs_in
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import STEPS_LOOKED_AT, random_steps, with_full_names
from graphrl.runs.train_config import TrainConfig


def with_checked_names(config: TrainConfig) -> TrainConfig:
    """``config``, where each agent in ``fixed`` goes by ``group/id``."""
    wanted, best = set(config.limits), config.best.removeprefix("-").removeprefix("validation/")
    if best.startswith("costs/"):
        wanted.add(best.removeprefix("costs/"))
    if not (wanted or config.fixed):
        return config
    with seeded(0), vectorized(config.env, 1) as single:
        instances, reported = config.source("instances"), set[str]()
        for step in random_steps(single, instances) if wanted else ():
            reported.update(costs_in(step))
            if wanted <= reported:
                break
        if unknown := sorted(wanted - reported):
            raise InputError(
                f"The env reported no cost {unknown[0]!r} in {STEPS_LOOKED_AT:,} random steps, "
                f"only {sorted(reported)}. If it is rare, report 0 for it in Outcome(costs=...) on "
                "the other steps."
            )
        if config.fixed is None:
            return config
        return replace(config, fixed=with_full_names(config.fixed, single, instances))
