"""A checker for new envs."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.batching.batcher import GraphBatcher
from graphrl.envs.base import RandomPolicy, base_of, following_state, seed_next_episodes
from graphrl.envs.batched_env import BatchedGraphEnv, differ
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import (
    batches_itself,
    require_observed_masks,
    require_usable,
    step_limit,
    vectorized,
)
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import as_array, leaves

_LONG_EPISODE, _MAX_STEPS = 2500, 10_000


def check_env(
    env: EnvBase | Callable[[], EnvBase], *, episodes: int = 3, max_steps: int = _MAX_STEPS
) -> None:
    """Play random legal actions, and raise a ``ValueError`` that says how to fix any fault.

    Every observation, the first included, must fit its spec and leave each agent a legal
    action. Episodes must end, and the same seed must give the same episode. Of a
    ``BatchedGraphEnv``, ``observe`` must not draw the state, and ``independent_instances`` must be
    true to its name. This reseeds the env.

    Args:
        env: an env with a graph spec among its observations, or a function that makes one.
        episodes: how many episodes to play.
        max_steps: how long an episode may run.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> gr.check_env(Swarm(robots=2), episodes=1)  # silent if all is well
    """
    made: EnvBase = env() if callable(env) and not isinstance(env, EnvBase) else env
    for seed in range(episodes):
        first = _episode(made, seed, max_steps)
        if seed == 0:
            _require_same(first, _episode(made, seed, max_steps))
        _warn_if_reset_remembers(made, seed)
    if not isinstance(bare := base_of(made), BatchedGraphEnv):
        return
    _warn_if_observe_draws_state(bare)
    if bare.independent_instances:
        if made is env or not batches_itself(env):
            _require_independent(made, made)
        else:
            with vectorized(env, 1) as single, vectorized(env, 3) as several:
                _require_independent(single, several)


def _warn_if_observe_draws_state(env: BatchedGraphEnv) -> None:
    """A partial reset calls ``observe`` again, and the other instances do not see the result."""
    with seeded(0, env.device):
        env.reset()
        before = _state_of(vars(env))
        env.observe()
    if before != _state_of(vars(env)):
        warnings.warn(
            f"{type(env).__name__}.observe() changes the env's state. After a partial reset the "
            "other instances keep their last observation, so act() must not read what it changes. "
            "Draw the state in new_episodes() or in act().",
            stacklevel=3,
        )


def _state_of(value: object) -> object:
    """A copy of the arrays and floats in ``value``, however lists and dicts nest them."""
    if isinstance(value, Tensor) and not isinstance(value, Ragged):
        value = as_array(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict | list | tuple):
        return list(map(_state_of, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, float) else None


def _require_independent(first: EnvBase, second: EnvBase) -> None:
    """One seed must give one graph at each place of both envs, and a step must draw nothing."""
    graphs, key = [], EnvSchema.of(first).key
    claim = f"{type(base_of(first)).__name__} sets independent_instances, but"
    for env in (first, second):
        bare = base_of(env)
        with seeded(0, env.device):
            seed_next_episodes(bare, [0] * env.numel(), only_start=True)
            state = env.reset()
            graphs += [state[key][place : place + 1] for place in range(env.numel())]
            generator = bare.rng.bit_generator.state
            env.step(RandomPolicy(env)(state))
        if generator != bare.rng.bit_generator.state:
            raise ValueError(f"{claim} act() or observe() draws from self.rng. Set it to False.")
    row = torch.zeros(1, dtype=torch.int64, device=first.device)
    for name, field in graphs[0].items(True, True):
        if any(differ(field, graph[name], row) for graph in graphs[1:]):
            raise ValueError(
                f"{claim} with one seed, {name!r} differs between the places or sizes of a batch. "
                "Draw only for the episodes that start, or set it to False."
            )


def _warn_if_reset_remembers(env: EnvBase, seed: int) -> None:
    """A reset may depend on the state that it finds, which differs after an episode and a reset."""
    starts = []
    for _ in range(2):
        with seeded(seed, env.device):
            env.set_seed(seed)
            starts.append([env.reset().clone()])
    try:
        _require_same(*starts)
    except ValueError as error:
        warnings.warn(f"A reset depends on the episode before it. {error}", stacklevel=3)


def _episode(env: EnvBase, seed: int, max_steps: int) -> list[TensorDictBase]:
    env_schema, policy = require_usable(env), RandomPolicy(env)
    batcher = GraphBatcher(env.full_observation_spec, env_schema.key)
    seen: list[TensorDictBase] = []
    expected_long = max_steps != _MAX_STEPS or step_limit(env) is not None
    warn_after = None if expected_long else _LONG_EPISODE
    with seeded(seed, env.device):
        # train() seeds only torch's generator, so a draw from these others must not repeat.
        random.seed()
        np.random.seed()
        env.set_seed(seed)
        try:
            state = observed = env.reset()
            require_observed_masks(env, env_schema)
            while True:
                env_schema.spec.validate(observed.get(env_schema.key))
                batcher(observed)
                _check_entries(env, env_schema, observed, rewarded=bool(seen))
                seen.append(observed.clone())
                if observed["done"].any():
                    return seen
                if len(seen) == warn_after:
                    warnings.warn(
                        f"A random episode has gone on for {warn_after:,} steps. Does it end? If "
                        "it is meant to be long, pass max_steps to check_env.",
                        stacklevel=3,
                    )
                if len(seen) > max_steps:
                    break
                step = env.step(policy(state))
                state, observed = following_state(env, step), step["next"]
        except ValueError as error:
            when = f"on step {len(seen)}" if seen else "on reset"
            raise ValueError(f"{type(env).__name__}, {when} with seed {seed}: {error}") from error
    raise ValueError(
        f"{type(env).__name__}: a random episode did not end in {max_steps} steps. Pass "
        "max_steps= to the env's constructor, or return Outcome(terminated=True) from act()."
    )


def _check_entries(env: EnvBase, env_schema: EnvSchema, td: TensorDictBase, rewarded: bool) -> None:
    specs = [env.full_observation_spec, env.full_done_spec]
    if rewarded:
        specs.append(env.full_reward_spec)
    for key, spec in (leaf for composite in specs for leaf in leaves(composite)):
        if key[: len(env_schema.key)] == env_schema.key:
            continue
        value = td.get(key, None)
        if value is None:
            raise ValueError(f"{key} is in the specs, but not in the output.")
        if type(value) is torch.Tensor and -1 not in spec.shape:
            if value.shape != spec.shape or not spec.is_in(value) or not value.isfinite().all():
                raise ValueError(f"{key}: expected finite values of {spec}, got {value}.")


def _require_same(first: list[TensorDictBase], second: list[TensorDictBase]) -> None:
    for number, (left, right) in enumerate(zip(first, second, strict=False)):
        for key, value in left.items(True, True):
            if not torch.equal(value, right[key]):
                raise ValueError(
                    f"Two episodes with the same seed differ in {key!r} on step {number}. Draw "
                    "all randomness from self.rng, and reset all state in new_episode(). A "
                    "wrapped env must obey the seed that its reset() gets."
                )
