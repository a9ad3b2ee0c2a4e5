"""A checker for new envs."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, islice

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.batching.batcher import GraphBatcher
from graphrl.envs.base import RandomPolicy, base_of, close, following_state, seed_next_episodes
from graphrl.envs.batched_env import BatchedGraphEnv, differ
from graphrl.envs.instances import give_in_turn, source_of, stop_giving
from graphrl.envs.protocol import Instance, has_solutions, objective_of
from graphrl.envs.seeding import seeded
from graphrl.envs.solutions import CheckedSolutions
from graphrl.envs.vectors import (
    bare_envs,
    batches_itself,
    require_observed_masks,
    require_usable,
    step_limit,
    vectorized,
)
from graphrl.specs.fields import as_key, leaves

_LONG_EPISODE, _MAX_STEPS = 2500, 10_000
_STEPS_OBSERVED_TWICE = 10
_OBEY_THE_SEED = (
    "Draw all randomness from self.rng, and reset all state in new_episode(). A wrapped env must "
    "obey the seed that its reset() gets."
)


def check_env(
    env: EnvBase | Callable[..., EnvBase],
    *,
    episodes: int = 3,
    max_steps: int = _MAX_STEPS,
    instances: object = None,
) -> None:
    """Play random legal actions, and raise a ``ValueError`` that says how to fix any fault.

    Every observation, the first included, must fit its spec and leave each agent a legal
    action. Episodes must end, and the same seed must give the same episode. Of a
    ``BatchedGraphEnv``, another call of ``observe`` must not change the episode, and
    ``independent_instances`` must be true to its name. This reseeds the env.

    Args:
        env: an env with a graph spec among its observations, or a function that makes one. If
            that has a ``num_envs`` parameter, it gets 2.
        episodes: how many episodes to play.
        max_steps: how long an episode may run.
        instances: the episodes start from these, as in :func:`train`. A :class:`Problem` then
            checks their solutions: some must be feasible, and so must that of its baseline.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> gr.check_env(Swarm(robots=2), episodes=1)  # silent if all is well
    """
    with ExitStack() as cleanup:
        make_batch, drawn = None, []
        if callable(env) and not isinstance(env, EnvBase):
            make_batch = env if batches_itself(env) else None
            env = env() if make_batch is None else env(num_envs=2)
            if isinstance(env, EnvBase):
                cleanup.callback(close, env)
        require_usable(env)
        if instances is not None:
            source = source_of(instances, bare_envs(env)[0], "instances")
            drawn = list(islice(source.stream(0), episodes))
            cleanup.callback(stop_giving, env)
        _check_episodes(env, episodes, max_steps, drawn)
        _require_feasible_baseline(bare_envs(env)[0], drawn)
        _check_batch(env, make_batch, drawn[:1])


def _check_episodes(env: EnvBase, episodes: int, max_steps: int, instances: list[Instance]) -> None:
    faults = []  # one for each round without a feasible solution
    for seed in range(episodes):
        solutions = CheckedSolutions(env, [instances[seed]]) if instances else None
        first = _episode(env, seed, max_steps)
        if solutions is not None:
            solutions.check(first[-1])
            if not solutions.objectives:
                faults += solutions.faults[:1]
        if seed == 0 and (where := _difference(first, _episode(env, seed, max_steps))):
            raise ValueError(f"Two episodes with the same seed differ {where}. {_OBEY_THE_SEED}")
        _require_fresh_reset(env, seed)
    if faults and len(faults) == episodes:
        raise ValueError(
            f"None of {episodes} random episodes gave a feasible solution. {faults[0]} Mask the "
            "actions that lead there or, if feasible episodes are rare, raise episodes."
        )


def _require_feasible_baseline(env: EnvBase, instances: list[Instance]) -> None:
    for instance in instances if has_solutions(env) else ():
        if (solution := env.baseline_solution(instance, None, 0)) is not None:
            try:
                objective_of(env, instance, solution)
            except ValueError as error:
                raise ValueError(
                    f"{type(env).__name__}.baseline_solution is not feasible: {error}"
                ) from error


def _check_batch(
    env: EnvBase, make_batch: Callable[..., EnvBase] | None, instances: list[Instance]
) -> None:
    if not isinstance(bare := base_of(env), BatchedGraphEnv):
        return
    _require_harmless_observe(bare)
    if not bare.independent_instances:
        return
    if make_batch is None:
        _require_independent(env, env)
    else:
        with vectorized(make_batch, 1) as single, vectorized(make_batch, 3) as several:
            for vector in (single, several) if instances else ():
                give_in_turn(vector, cycle(instances))
            _require_independent(single, several)


def _require_harmless_observe(env: BatchedGraphEnv) -> None:
    once = _reseeded_steps(env, observe_twice=False)
    if where := _difference(once, _reseeded_steps(env, observe_twice=True)):
        raise ValueError(
            f"{type(env).__name__}.observe() changes the env's state: one more call of it makes "
            f"an episode differ {where}. A partial reset makes that call. Draw the state in "
            "new_episodes() or in act()."
        )


def _reseeded_steps(env: BatchedGraphEnv, observe_twice: bool) -> list[TensorDictBase]:
    """Each step has a seed of its own, so noise that only the observation gets leaves no trace."""
    steps: list[TensorDictBase] = []
    with seeded(0, env.device):
        env.set_seed(0)
        state = env.reset()
        while len(steps) < _STEPS_OBSERVED_TWICE and not state["done"].any():
            if observe_twice:
                env.observe()
            with seeded(len(steps) + 1, env.device):
                env.set_seed(len(steps) + 1)
                step = env.step(RandomPolicy(env)(state))
            steps.append(step["next"].clone())
            state = following_state(env, step)
    return steps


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


def _require_fresh_reset(env: EnvBase, seed: int) -> None:
    """Compare a reset that follows an episode with one that follows a reset."""
    starts = []
    for _ in range(2):
        with seeded(seed, env.device):
            env.set_seed(seed)
            starts.append([env.reset().clone()])
    if where := _difference(*starts):
        raise ValueError(
            f"A reset depends on the episode before it: two with the same seed differ {where}. "
            f"{_OBEY_THE_SEED}"
        )


def _episode(env: EnvBase, seed: int, max_steps: int) -> list[TensorDictBase]:
    env_schema, policy = EnvSchema.of(env), RandomPolicy(env)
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
                        stacklevel=4,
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
            known = value
            if len(key) == 1 and key != ("reward",) and value.is_floating_point():
                known = value.masked_fill(value.isnan(), 0)  # an extra may be missing
            if value.shape != spec.shape or not spec.is_in(known) or not known.isfinite().all():
                raise ValueError(f"{key}: expected finite values of {spec}, got {value}.")


def _difference(first: list[TensorDictBase], second: list[TensorDictBase]) -> str | None:
    """Where two episodes first differ, if they do."""
    for number, (left, right) in enumerate(zip(first, second, strict=False)):
        for key, value in left.items(True, True):
            if "info" in as_key(key)[1:-1]:  # no run reads it, and VMAS's is stale after a reset
                continue
            pair = value, right[key]
            if type(value) is torch.Tensor and value.is_floating_point():
                pair = value.nan_to_num(np.inf), right[key].nan_to_num(np.inf)  # a missing extra
            if not torch.equal(*pair):
                return f"in {key!r} on step {number}"
    return None
