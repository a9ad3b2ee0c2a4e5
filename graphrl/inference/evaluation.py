"""Play numbered episodes, which are the same for every policy."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

import torch
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import SchemaEnv, base_of, seed_next_episodes
from graphrl.envs.hooks import Instance
from graphrl.envs.instances import (
    InstanceFunction,
    InstanceList,
    give,
    is_function,
    open_instances,
)
from graphrl.envs.seeding import evaluation_seed, seeded
from graphrl.envs.vectorize import step_limit, vectorized
from graphrl.inference.episode_stats import EpisodeStats, Evaluation, join_results
from graphrl.inference.fixed import make_fixed_actors, with_fixed
from graphrl.inference.play import (
    DEFAULT_MAX_STEPS,
    MakeEnv,
    device_of,
    in_keys_of,
    play,
    require_playable,
    require_policy_fits,
    with_init,
)
from graphrl.policy.steps import PolicyLike

_BLOCK = 16


def evaluate(
    policy: PolicyLike,
    env: MakeEnv,
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = True,
    num_envs: int = 32,
    max_steps: int | None = None,
    instances: object = None,
    fixed: Mapping[str, object] | None = None,
) -> Evaluation:
    """Play whole episodes, with the policy in eval mode.

    Episode ``i`` of a ``seed`` is the same instance for every policy and every ``num_envs``, and
    comes from other seeds than those of training.

    Args:
        policy: a function or module that writes actions into a TensorDict.
        env: an env class, or a function that makes an env.
        episodes: how many episodes to play, unless ``instances`` lists them.
        seed: seeds the envs and the policy's draws. The global generators are left as they were.
        greedy: take the most likely action instead of sampling.
        num_envs: the most episodes to play at once. A batched env without ``independent_instances``
            always plays 16, since its instances could else depend on this number.
        max_steps: cut an episode off after this many steps, with a warning. By default that is
            the env's ``max_steps`` or ``StepCounter``, or else 10,000.
        instances: play one episode on each of these, in order: a list, a dataset or files, as in
            :func:`train`. A function gives ``episodes`` of them, or fewer if it yields no more.
        fixed: by group, what acts in place of ``policy``: ``"random"``, a run, or another policy.

    Returns:
        An :class:`Evaluation`, with the return, length and extras of each episode.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> graphs = [nx.star_graph(4), nx.path_graph(4)]
        >>> gr.evaluate(VertexCover.baseline, VertexCover, instances=graphs).extras["cover"]
        [1.0, 2.0]
    """
    require_playable(policy, episodes=episodes, num_envs=num_envs, max_steps=max_steps)
    if fixed is not None:
        with seeded(seed), vectorized(env, 1) as single:
            actors = make_fixed_actors(fixed, EnvSchema.of(single))
        policy = with_fixed(policy, [actor.to(device_of(policy)) for actor in actors])
    results, listed = [], None
    if instances is not None:
        if is_function(instances):
            instances = InstanceFunction(instances).sample(episodes, seed)
        source = open_instances(instances, env, "instances")
        assert isinstance(source, InstanceList)
        listed, episodes = source.items, len(source.items)
    block = _BLOCK if listed is None else min(episodes, _BLOCK)
    with seeded(seed, device_of(policy)), _envs(env, min(episodes, num_envs), block) as vector:
        vector = with_init(vector, in_keys_of(policy))
        require_policy_fits(policy, EnvSchema.of(vector))
        count = vector.numel()
        limit = max_steps or step_limit(vector) or DEFAULT_MAX_STEPS
        for first in range(0, episodes, count):
            seeds = [evaluation_seed(seed, first + number) for number in range(count)]
            if listed is not None:
                give(vector, partial(_instance_at, listed, first))
            with seeded(seeds[0], vector.device):
                vector.set_seed(seeds[0])
                if _is_independent(vector):
                    seed_next_episodes(base_of(vector), seeds)
                results.append(_play_once(vector, policy, episodes - first, greedy, limit))
    return join_results(results)


@contextmanager
def _envs(env: MakeEnv, wanted: int, block: int) -> Iterator[EnvBase]:
    """``wanted`` envs, or a fixed ``block`` if their number could change their episodes."""
    with vectorized(env, wanted) as vector:
        if wanted == block or _is_independent(vector):
            yield vector
            return
    with vectorized(env, block) as vector:
        yield vector


def _is_independent(vector: EnvBase) -> bool:
    base = base_of(vector)
    return isinstance(base, SchemaEnv) and base.independent_instances


def _instance_at(instances: Sequence[Instance], first: int, place: int) -> Instance:
    """The spare places of the last batch repeat its last instance, and do not count."""
    return instances[min(first + place, len(instances) - 1)]


def _play_once(
    env: EnvBase, policy: PolicyLike, wanted: int, greedy: bool, limit: int
) -> Evaluation:
    """One episode in each of the first ``wanted`` instances."""
    episode_stats = EpisodeStats(env)
    shares = (torch.arange(env.numel()) < wanted).long()
    with closing(play(env, policy, shares, greedy=greedy)) as steps:
        for number, (step, counted) in enumerate(steps, 1):
            done = step["next", "done"]
            if number == limit and (counted & ~done.reshape(-1).cpu()).any():
                warnings.warn(
                    f"Episodes had not ended after {limit:,} steps, and count with what they had "
                    "earned. A greedy policy may loop for ever, so give the env a step limit. For "
                    "longer episodes, raise evaluate's max_steps or train's validation_steps.",
                    stacklevel=3,
                )
                episode_stats.add(step.copy().set(("next", "done"), torch.ones_like(done)), counted)
                break
            episode_stats.add(step, counted)
    return episode_stats.take()
