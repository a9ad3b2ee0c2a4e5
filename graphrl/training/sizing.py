"""Choose the sizes that the caller left out, from a glance at the env under random play."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import EnvTraits, settings_left_out
from graphrl.envs.accounts import duration_of
from graphrl.envs.base import RandomPolicy
from graphrl.envs.instances import give_in_turn
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import vectorized
from graphrl.errors import InputError
from graphrl.inference.evaluation import play
from graphrl.runs.train_config import TrainConfig
from graphrl.training.self_play import fewest_envs, seats_of

_FEWEST_STEPS, _MOST_STEPS, _MOST_ROWS_PLAYED = 8, 256, 2**20
_FRAMES_PER_STEP = 128
"""A short run gets a short glance: a step for so many of its frames."""


def with_chosen_sizes(config: TrainConfig, passed: Collection[str]) -> TrainConfig:
    """``passed`` names the settings of ``train`` that must stay as they are."""
    algorithm, left_out = config.algorithm, settings_left_out(config.algorithm)
    if algorithm.is_offline or (not left_out and {"num_envs", "validation_episodes"} <= {*passed}):
        return config
    with seeded(0), vectorized(config.env, 1) as env:
        traits, fewest = _glance(env, config), config.learners * max(config.workers, 1)
        if config.self_play:
            groups = [g for g in EnvSchema.of(env).groups if g.name not in (config.fixed or ())]
            fewest = fewest_envs(config, len(seats_of(env, groups)))
    suited = algorithm.suited_to(traits)
    if "gamma" in left_out and traits.step_duration not in (0, 1):  # the default is for a step
        per_step = suited.get("gamma", algorithm.gamma)
        suited["gamma"] = per_step ** (1 / traits.step_duration)
        if not math.isclose(suited["gamma"] ** traits.step_duration, per_step, rel_tol=1e-3):
            raise InputError(
                f"No gamma suits steps of a duration of {traits.step_duration:.3g}. Give durations "
                "in a unit in which they are nearer to 1."
            )
    suited = {name: value for name, value in suited.items() if name in left_out}
    config = replace(config, algorithm=replace(algorithm, **suited) if suited else algorithm)
    sizes: dict[str, Any] = {
        "num_envs": max(_env_count(config, traits), fewest),
        "validation_episodes": min(config.validation_episodes, max(traits.most_graphs, 2)),
    }
    return replace(config, **{name: sizes[name] for name in sizes.keys() - passed})


def _env_count(config: TrainConfig, traits: EnvTraits) -> int:
    """More envs are faster, but a batch should span half an episode of each, or 8 steps."""
    count, frames = config.num_envs, config.algorithm.frames_per_batch
    most = count if getattr(config.algorithm, "memory", False) else 64  # which needs long spans
    most = min(most, 32) if traits.pays_for_lasting else most
    while count < most and frames / (2 * count) >= max(traits.episode_steps / 2, 8):
        count *= 2
    return min(count, traits.most_graphs)


def _glance(env: EnvBase, config: TrainConfig) -> EnvTraits:
    env_schema = EnvSchema.of(env)
    if (instances := config.source("instances")) is not None:
        give_in_turn(env, instances.stream(0))
    env.set_seed(0)
    start = env.reset()
    rows = _rows(env_schema, start)
    count = min(_MOST_STEPS, _MOST_ROWS_PLAYED // rows)
    if config.frames is not None:
        count = min(count, config.frames // _FRAMES_PER_STEP)
    episodes, is_cut_off, paid_on_the_way, paid_at_end = 0, False, False, False
    rewards: set[float] = set()
    durations = []
    played = play(env, RandomPolicy(env), torch.tensor([count]), greedy=False, start=start)
    for step, _ in islice(played, count if count >= _FEWEST_STEPS else 0):
        paid = torch.cat([step["next"][key].flatten() for key in env.reward_keys])
        rewards.update(paid.tolist())
        durations.append(float(duration_of(step)))
        is_paid = bool(paid.any())
        if step["next", "done"].any():
            episodes, paid_at_end = episodes + 1, paid_at_end or is_paid
            is_cut_off |= not step["next", "terminated"].any()
        else:
            paid_on_the_way |= is_paid
        rows = max(rows, _rows(env_schema, step))
    pays_alike = len(rewards) == 1 and min(rewards) > 0
    return EnvTraits(
        has_groups=bool(env_schema.slot_groups),
        rows=rows,
        episode_steps=count / episodes if episodes else math.inf,
        is_cut_off=is_cut_off,
        pays_on_the_way=paid_on_the_way,
        pays_at_the_end=paid_at_end,
        pays_for_lasting=paid_on_the_way and paid_at_end and pays_alike and not is_cut_off,
        step_duration=fmean(durations or [1]),
        is_self_play=config.self_play,
    )


def _rows(env_schema: EnvSchema, step: TensorDictBase) -> int:
    """The work of one step, in nodes. An edge costs less, as it gets no embedding."""
    segments = env_schema.read_graphs(step).segments
    rows = sum(segments[name].total for name in env_schema.graph.nodes)
    rows += sum(segments[name].total for name in env_schema.graph.edges) // 8
    for group in env_schema.slot_groups:
        agents = int(group.is_present(step).sum())
        choices = [part.points_at for part in group.parts if isinstance(part.points_at, str)]
        rows += agents * (1 + sum(segments[name].total for name in choices) // 4)
    return max(rows, 1)
