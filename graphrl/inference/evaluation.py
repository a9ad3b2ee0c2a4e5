"""Play whole episodes in a batched env, and evaluate on ones that are the same for every policy."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from numbers import Integral

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from graphrl.agents.as_json import dump_action, require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.accounts import take_entries
from graphrl.envs.base import RandomPolicy, SchemaEnv, base_of, following_state, seed_next_episodes
from graphrl.envs.instances import (
    InstanceFunction,
    InstanceList,
    InstanceSource,
    give_in_turn,
    is_function,
    open_instances,
)
from graphrl.envs.seeding import evaluation_seed, seeded
from graphrl.envs.solutions import CheckedSolutions
from graphrl.envs.vectors import accounts_of, step_limit, vectorized
from graphrl.errors import EndlessEpisodeError, InfeasibleError, InputError
from graphrl.inference.episode_stats import EpisodeStats, Evaluation, join_results
from graphrl.inference.fixed import (
    fixed_groups,
    make_fixed_actors,
    require_groups_to_fix,
    with_fixed,
)
from graphrl.inference.seats import OneAgent
from graphrl.policy.actor import members_of
from graphrl.policy.inputs import InputWatch
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps, PolicyLike, call, device_of, in_keys_of
from graphrl.settings import require_flag_or_none

MakeEnv = Callable[..., EnvBase]

DEFAULT_MAX_STEPS = 10_000
STEPS_LOOKED_AT = 1000
_BLOCK = 16


def evaluate(
    policy: PolicyLike,
    env: MakeEnv,
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool | None = None,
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
        greedy: take the most likely action, or with False sample one. By default the policy plays
            as it validated best, and greedily if it never was.
        num_envs: the most episodes to play at once. A batched env without ``independent_instances``
            always plays 16, since its instances could else depend on this number.
        max_steps: cut an episode off after this many steps, with a warning. Without it or a step
            limit of the env's, an episode that has not ended after 10,000 steps is an error.
        instances: play one episode on each of these, in order: a list, a dataset or files, as in
            :func:`train`. A function gives ``episodes`` of them, or fewer if it yields no more.
        fixed: by group or by an agent's id, what acts in place of ``policy``: ``"random"``, a run,
            or a policy.

    Returns:
        An :class:`Evaluation`, with the return, length and extras of each episode. On
        ``instances``, a :class:`Problem` checks its solutions. The extras then have ``feasible``,
        and the ``objective`` of each that is. If none is, that is an error.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> graphs = [nx.star_graph(4), nx.path_graph(4)]
        >>> gr.evaluate(VertexCover.baseline, VertexCover, instances=graphs).extras["cover"]
        [1.0, 2.0]
    """
    options = episodes, seed, greedy, num_envs, max_steps, instances, fixed
    result, faults = play_episodes(policy, env, *options)
    if faults and len(faults) == len(result.returns):
        raise InfeasibleError(
            f"None of {len(faults)} episodes gave a feasible solution. {faults[0]}"
        )
    return result


def play_episodes(
    policy: PolicyLike,
    env: MakeEnv,
    episodes: int,
    seed: int,
    greedy: bool | None = None,
    num_envs: int = 32,
    max_steps: int | None = None,
    instances: object = None,
    fixed: Mapping[str, object] | None = None,
) -> tuple[Evaluation, list[str]]:
    """As :func:`evaluate`, with what is wrong with each solution that is not feasible."""
    require_playable(policy, episodes=episodes, num_envs=num_envs, max_steps=max_steps)
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to below 2**64, got {seed}.")
    results, listed, source = [], None, None
    faults: list[str] = []
    if instances is not None:
        if is_function(instances):
            instances = InstanceFunction(instances).sample(episodes, seed)
        source = open_instances(instances, env, "instances")
        assert isinstance(source, InstanceList)
        listed, episodes = source.items, len(source.items)
    if fixed is not None:
        with seeded(seed), vectorized(env, 1) as single:
            actors = make_fixed_actors(with_full_names(fixed, single, source), EnvSchema.of(single))
        policy = with_fixed(policy, [actor.to(device_of(policy)) for actor in actors])
    at_once = min(episodes, num_envs)
    block = _BLOCK if listed is None else min(episodes, _BLOCK)
    with seeded(seed, device_of(policy)), _vector_for_evaluation(env, at_once, block) as vector:
        vector = with_init(vector, in_keys_of(policy))
        require_policy_fits(policy, EnvSchema.of(vector))
        count, watch = vector.numel(), InputWatch(policy)
        for first in range(0, episodes, count):
            seeds = [evaluation_seed(seed, first + number) for number in range(count)]
            solutions = None if listed is None else CheckedSolutions(vector, listed, first)
            with seeded(seeds[0], vector.device):
                vector.set_seed(seeds[0])
                if _is_independent(vector):
                    seed_next_episodes(base_of(vector), seeds)
                wanted = episodes - first
                result = _play_once(vector, policy, watch, wanted, greedy, max_steps, solutions)
            if solutions is not None:
                result.extras = solutions.as_extras(len(result.returns)) | result.extras
                faults += solutions.faults
            results.append(result)
    return join_results(results), faults


@contextmanager
def _vector_for_evaluation(env: MakeEnv, wanted: int, block: int) -> Iterator[EnvBase]:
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


def _play_once(
    env: EnvBase,
    policy: PolicyLike,
    watch: InputWatch,
    wanted: int,
    greedy: bool | None,
    max_steps: int | None,
    solutions: CheckedSolutions | None,
) -> Evaluation:
    """One episode in each of the first ``wanted`` instances."""
    episode_stats = EpisodeStats(env, fixed_groups(members_of(policy)))
    limit = max_steps or step_limit(env) or DEFAULT_MAX_STEPS
    shares = (torch.arange(env.numel()) < wanted).long()
    for number, (step, counted) in enumerate(play(env, policy, shares, greedy=greedy), 1):
        watch.check(step)
        done = step["next", "done"]
        if solutions is not None:
            solutions.check(step["next"], counted)
        if number == limit and (counted & ~done.reshape(-1).cpu()).any():
            if max_steps is None:
                raise EndlessEpisodeError(
                    f"An episode had not ended after {limit:,} steps, so its return is not "
                    "known. A greedy policy may loop for ever, so give the env a step limit. "
                    "For longer episodes, or to count their first steps alone, pass max_steps."
                )
            warnings.warn(
                f"Episodes had not ended after {limit:,} steps, and count with what they had "
                "earned. For longer ones, raise max_steps, or train's validation_steps.",
                stacklevel=4,
            )
            episode_stats.add(step.copy().set(("next", "done"), torch.ones_like(done)), counted)
            break
        episode_stats.add(step, counted)
    return episode_stats.take()


def play(
    env: EnvBase,
    policy: PolicyLike,
    episodes: Tensor,
    *,
    greedy: bool | None,
    start: TensorDictBase | None = None,
) -> Generator[tuple[TensorDictBase, Tensor], None, None]:
    """Step until env ``i`` has finished ``episodes[i]`` episodes, with the policy in eval mode.

    Yields each step, before any reset, with a mask of the envs for which it counts. A fixed
    share per env avoids the bias of taking the first episodes to end, which are the short ones.
    ``start`` is what the env's ``reset`` gave, if the caller has made that call.
    """
    device = device_of(policy)
    left, accounts = episodes.clone(), accounts_of(env)
    take_entries(accounts)  # of an earlier caller's steps
    step = env.reset() if start is None else start
    while True:
        home = step["done"].device
        if device is None or device == home:
            step = act(policy, step, greedy=greedy)
        else:
            # tensordict downloads without blocking, and then waits for the current device only.
            accelerator = home if device.type == "cpu" else device
            with torch.accelerator.device_index(accelerator.index):
                step = act(policy, step.to(device), greedy=greedy).to(home).clear_device_()
        step = env.step(step)
        for key, value in (entries := take_entries(accounts)).items():
            step.set(key, value.to(home))
        yield step, left > 0
        left -= step["next", "done"].reshape(-1).long().cpu()
        if not (left > 0).any():
            return
        step = env.maybe_reset(following_state(env, step.exclude("collector") if entries else step))


def random_steps(single: EnvBase, instances: InstanceSource | None) -> Iterator[TensorDictBase]:
    """Up to ``STEPS_LOOKED_AT`` of them, to look for a name that the caller has given."""
    if instances is not None:
        give_in_turn(single, instances.stream(0))
    single.set_seed(0)
    played = play(single, RandomPolicy(single), torch.tensor([STEPS_LOOKED_AT]), greedy=False)
    return (step for step, _ in islice(played, STEPS_LOOKED_AT))


def with_full_names(
    fixed: Mapping[str, object], single: EnvBase, instances: InstanceSource | None
) -> dict[str, object]:
    """``fixed`` with ``group/id`` for each agent, or the group if it is alone in that.

    An agent that does not turn up is refused.
    """
    env_schema = EnvSchema.of(single)
    require_groups_to_fix(fixed, env_schema)
    groups, named = env_schema.slot_groups, {}
    for name, player in fixed.items():
        if name in [group.name for group in groups]:
            named[name] = player
            continue
        found: list[str] = []
        for step in random_steps(single, instances):
            for group in groups:
                agent = OneAgent(str(name).removeprefix(f"{group.name}/"))
                if agent(step[group.key("id")]).any():
                    is_alone = step[group.key("id")].shape[-1] == 1
                    found.append(group.name if is_alone else f"{group.name}/{agent.id}")
            if found:
                break
        if not found:
            raise InputError(
                f"Unknown group in fixed: {name!r}. The groups are {[g.name for g in groups]}, and "
                f"no agent had that id in {STEPS_LOOKED_AT:,} random steps."
            )
        if len(found) > 1:
            raise InputError(
                f"Several groups have an agent {name!r}. In fixed, write one of {found}."
            )
        named[found[0]] = player
    return named


@torch.no_grad()
def act(policy: PolicyLike, step: TensorDictBase, *, greedy: bool | None) -> TensorDictBase:
    require_flag_or_none(greedy, "greedy")
    explore = None if greedy is None else not greedy
    return call(policy, FlatSteps(step), explore).steps


def require_playable(policy: PolicyLike, **counts: int | None) -> None:
    if not callable(policy) or isinstance(policy, type):
        found = f"the class {policy.__name__}" if callable(policy) else f"a {type(policy).__name__}"
        raise TypeError(f"Expected a policy, such as run.policy; got {found}.")
    for name, count in counts.items():
        if not isinstance(count, Integral | None):
            raise InputError(f"{name} must be an int, got {count!r}.")
        if count is not None and count < 1:
            raise ValueError(f"{name} must be positive, got {count}.")


def require_policy_fits(policy: PolicyLike, env_schema: EnvSchema) -> None:
    """Refuse a policy for another env. One with other bounds or masks can play, so that warns."""
    for network in policies_in(policy):
        require_fit(network.env_schema, env_schema, "The policy")
        built_for = dump_action(network.group)
        found = dump_action(env_schema.group(network.group.name))
        if built_for != found:
            warnings.warn(
                "The policy was built for another action than this env's, and keeps to its own "
                f"bounds and masks. It has {built_for}, and the env has {found}.",
                stacklevel=3,
            )


def with_init(env: EnvBase, in_keys: Collection[NestedKey]) -> EnvBase:
    """Track ``is_init`` for a single agent with memory. Groups have it already."""
    if "is_init" in in_keys and "is_init" not in env.full_observation_spec:
        return TransformedEnv(env, InitTracker(), auto_unwrap=False)
    return env
