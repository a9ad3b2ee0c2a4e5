"""Collect whole episodes, several of each instance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.core import NOT_PADDING
from graphrl.agents.schema import EnvSchema
from graphrl.envs.accounts import with_same_entries
from graphrl.envs.base import SchemaEnv, base_of, seed_next_episodes
from graphrl.envs.batched_env import differ
from graphrl.envs.instances import give
from graphrl.envs.seeding import SEED_LIMIT, OwnGenerators
from graphrl.envs.vectors import step_limit
from graphrl.errors import InputError
from graphrl.inference.evaluation import DEFAULT_MAX_STEPS, play
from graphrl.policy.steps import PolicyLike
from graphrl.storage.step_table import StepTable, concatenate


def collect_episodes(
    env: EnvBase, policy: PolicyLike, frames: int, copies: int, instances: Iterator[object] | None
) -> TensorDictBase:
    """At least ``frames`` steps as ``[episodes, time]``. Each ``copies`` rows share an instance."""
    rounds: list[TensorDictBase] = []
    while frames > 0:
        rounds.append(_play_once(env, policy, start_alike(env, copies, instances)))
        frames -= int(rounds[-1][NOT_PADDING].sum())
    return join_episodes(rounds)


def start_alike(env: EnvBase, copies: int, instances: Iterator[object] | None) -> TensorDictBase:
    """Reset all envs. Without given instances, those that are to share one get the same seed."""
    count, base = env.numel() // copies, base_of(env)
    if instances is not None:
        drawn = list(islice(instances, count))
        give(env, lambda place: drawn[place // copies])
    if instances is not None or copies == 1:
        return env.reset()
    need = "This algorithm plays each instance several times, but "
    if not isinstance(base, SchemaEnv):
        raise InputError(f"{need}the episodes of a {type(base).__name__} cannot be seeded singly.")
    seeds = torch.randint(SEED_LIMIT, (count,)).repeat_interleave(copies)
    seed_next_episodes(base, seeds.tolist(), only_start=True)
    with OwnGenerators():  # the policy's draws go on from where they were
        state = env.reset()
    places = torch.arange(env.numel(), device=state["done"].device)
    for field in state[EnvSchema.of(env).key].values(True, True):
        if differ(field, field[places - places % copies], places):
            raise InputError(
                f"{need}equal seeds gave the env different graphs. Pass instances=, or draw them "
                "from self.rng, and only for the episodes that start."
            )
    return state


def _play_once(env: EnvBase, policy: PolicyLike, state: TensorDictBase) -> TensorDictBase:
    """An env that has ended plays on, and those steps are the padding."""
    steps, limit = [], step_limit(env) or DEFAULT_MAX_STEPS
    once = torch.ones(env.numel(), dtype=torch.int64)
    with closing(play(env, policy, once, greedy=False, start=state)) as played:
        for step, counted in played:
            steps.append(step.clone().set(NOT_PADDING, counted.to(step["done"].device)))
            if len(steps) > limit:
                raise InputError(
                    f"This algorithm needs whole episodes, and one had not ended after {limit:,} "
                    "steps. Give the env a step limit."
                )
    return concatenate([step.unsqueeze(1) for step in with_same_entries(steps)], 1)


def join_episodes(batches: Sequence[TensorDictBase]) -> TensorDictBase:
    """One below the other. A shorter batch repeats its last steps as padding."""
    if len(batches) == 1:
        return batches[0]
    longest = max(batch.shape[1] for batch in batches)
    padded = []
    for batch in with_same_entries(batches):
        places = torch.arange(batch.numel()).view(batch.shape)
        index = places[:, torch.arange(longest).clamp(max=batch.shape[1] - 1)]
        padded.append(StepTable.of(batch).rows(index.view(-1)).steps(tuple(index.shape)))
        padded[-1][NOT_PADDING][:, batch.shape[1] :] = False
    return concatenate(padded, 0)
