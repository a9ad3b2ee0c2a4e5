"""Check the agents and costs that a run's settings name against those that its env shows."""

from __future__ import annotations

from dataclasses import replace

from tensordict import TensorDictBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.envs.accounts import costs_in
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import STEPS_LOOKED_AT, random_steps, with_full_names
from graphrl.inference.fixed import seats_named
from graphrl.inference.seats import OneAgent
from graphrl.runs.train_config import TrainConfig


def with_checked_names(config: TrainConfig) -> TrainConfig:
    """``config``, where each agent in ``fixed`` goes by ``group/id``."""
    wanted = set(config.limits)
    if config.metric.startswith("costs/"):
        wanted.add(config.metric.removeprefix("costs/"))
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
        fixed, env_schema = with_full_names(config.fixed, single, instances), EnvSchema.of(single)
        seats = [seats_named(name, env_schema) for name in fixed]
        if any(agent for _, agent in seats) and not any(
            _has_learner(step, env_schema, seats) for step in random_steps(single, instances)
        ):
            raise InputError("Every agent is fixed, so there is nothing to train.")
        return replace(config, fixed=fixed)


def _has_learner(
    step: TensorDictBase, env_schema: EnvSchema, seats: list[tuple[AgentGroup, OneAgent | None]]
) -> bool:
    learns: dict[str | None, Tensor] = {
        group.name: group.is_present(step) for group in env_schema.slot_groups
    }
    for group, agent in seats:
        is_other = agent is not None and ~agent(step[group.key("id")])
        learns[group.name] = learns[group.name] & is_other
    return any(slots.any() for slots in learns.values())
