"""Several envs as one batched env, and what a vector of envs must be like."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torchrl.data import Categorical
from torchrl.envs import ActionMask, EnvBase, StepCounter

from graphrl.agents.schema import EnvSchema
from graphrl.envs.accounts import Account
from graphrl.envs.base import SchemaEnv, base_of, close, following_state
from graphrl.envs.episode import name_of
from graphrl.envs.graph_env import GraphEnv, gather, gather_rewards, scatter_actions
from graphrl.envs.protocol import HasInnerEnv
from graphrl.envs.seeding import SEED_LIMIT, spawn_seeds
from graphrl.envs.stepper import Actions, DeclaredEnv, Observed, Rewards
from graphrl.envs.transforms.pack import PackGraphs
from graphrl.envs.transforms.returns import with_team_reward_copied
from graphrl.settings import parameters_of
from graphrl.specs.fields import as_key
from graphrl.specs.leaves import AgentId


def join_envs(env: Callable[..., EnvBase], num_envs: int) -> EnvBase:
    if isinstance(env, EnvBase) or not callable(env):
        raise TypeError(
            "Expected an env class or a function that makes a new env, such as "
            f"lambda: MyEnv(size=5); got an instance of {type(env).__name__}."
        )
    if not isinstance(num_envs, int) or num_envs < 1:
        raise ValueError(f"num_envs must be a positive int, got {num_envs!r}.")
    if batches_itself(env):
        return with_team_reward_copied(_packed(env(num_envs=num_envs)))
    first = env()
    require_usable(first)
    if first.batch_size:
        raise ValueError(
            "This env is batched already, so its factory must take num_envs. Pass the class, "
            "a functools.partial of it, or lambda num_envs: MyEnv(num_envs=num_envs)."
        )
    envs = [first, *(env() for _ in range(num_envs - 1))]
    _require_alike_and_separate(envs)
    if all(map(_is_plain_graph_env, envs)):
        return VectorEnv(envs)
    return StackedEnv(list(map(with_team_reward_copied, envs)))


@contextmanager
def vectorized(env: Callable[..., EnvBase], num_envs: int) -> Iterator[EnvBase]:
    """A batched env that is closed afterwards."""
    vector = join_envs(env, num_envs)
    try:
        yield vector
    finally:
        close(vector)


def bare_envs(vector: EnvBase) -> list[EnvBase]:
    """The author's own envs in a vectorized one, without their transforms."""
    base = base_of(vector)
    return [base_of(env) for env in base.envs] if isinstance(base, EnvList) else [base]


def accounts_of(vector: EnvBase) -> list[Account]:
    return [env._account_of_steps for env in bare_envs(vector) if isinstance(env, DeclaredEnv)]


def episode_places(vector: EnvBase) -> list[tuple[EnvBase, int]]:
    """For each episode of the batch, the author's env that plays it and its index there."""
    return [(env, index) for env in bare_envs(vector) for index in range(env.numel())]


def copy_of(env: GraphEnv) -> GraphEnv:
    """In the middle of its episode. It shares the specs, which take most of the time to copy."""
    declared, feed = env._declared, env._instance_feed
    shared = [declared, env._schema_of_env, env._random_policy, env.input_spec, env.output_spec]
    for slots in env._episode_reader.slots.values():
        shared += [slots.group, slots.formats]
    shared += [] if feed is None else feed.actions
    try:
        return copy.deepcopy(env, {id(value): value for value in shared})
    except Exception as error:
        raise TypeError(
            f"beam needs copies of a {type(env).__name__}, and copy.deepcopy failed: {error}. Give "
            "the env a __deepcopy__, or use samples or seconds."
        ) from error


def step_limit(env: EnvBase) -> int | None:
    """The steps after which the env or one of its transforms truncates an episode."""
    limits = []
    for module in env.modules():
        if isinstance(module, StepCounter):
            limits.append(module.max_steps)
        elif isinstance(module, DeclaredEnv):
            limits.append(module._declared.max_steps)
        elif isinstance(module, StackedEnv):
            limits.append(step_limit(module.envs[0]))
    return min((limit for limit in limits if limit), default=None)


def batches_itself(env: Callable[..., EnvBase]) -> bool:
    return "num_envs" in parameters_of(env)


def _is_plain_graph_env(env: EnvBase) -> bool:
    """Whether ``new_episode``, ``observe`` and ``act`` are all that happens in this env."""
    methods = ("step", "_step", "reset", "_reset")
    return isinstance(env, GraphEnv) and all(
        getattr(type(env), name) is getattr(GraphEnv, name) for name in methods
    )


def _packed(env: EnvBase) -> EnvBase:
    env_schema = require_usable(env)
    if len(env.batch_size) != 1:
        raise ValueError(
            "A factory with a num_envs parameter must return an env of batch size [num_envs], "
            f"and this one's is {list(env.batch_size)}."
        )
    if env_schema.spec[env_schema.graph.fields[0].key].packed:
        return env
    return env.append_transform(PackGraphs(env_schema.spec, env_schema.key))


def require_usable(env: EnvBase) -> EnvSchema:
    """The layout of an env that has all that training reads."""
    env_schema = EnvSchema.of(env)
    if "done" not in env.full_done_spec.keys():
        raise ValueError("The env's done_spec needs a 'done' at the root, to end its episodes.")
    for module in env.modules():
        if isinstance(module, ActionMask):
            action, mask = map(as_key, module.in_keys)
            expected = tuple("action_mask" if name == "action" else name for name in action)
            if mask != expected:
                raise ValueError(
                    f"Policies read the mask of {action} from {expected}, and the env has it under "
                    f"{mask}. Rename it, for example with TorchRL's RenameTransform."
                )
    rewards = env.full_reward_spec
    for group in env_schema.groups:
        key = group.key("reward") if group.key("reward") in rewards.keys(True) else "reward"
        axes = env.ndim if key == "reward" else env.ndim + 1
        if key not in rewards.keys(True) or rewards[key].shape[axes:] != (1,):
            raise ValueError(
                f"{group.label} needs one number a step under {group.key('reward')!r}, with a last "
                f"axis of size 1. The env's reward_spec is {rewards}."
            )
    return env_schema


def _require_alike_and_separate(envs: Sequence[EnvBase]) -> None:
    bases = map(base_of, envs)
    inner = [base.inner_env() if isinstance(base, HasInnerEnv) else base for base in bases]
    if len(set(map(id, inner))) < len(envs):
        raise ValueError("The env factory must make a new env on each call, the wrapped one too.")
    for env in envs[1:]:
        if (
            env.full_observation_spec != envs[0].full_observation_spec
            or env.full_action_spec != envs[0].full_action_spec
        ):
            raise ValueError("All the envs that the factory returns must have the same specs.")


def require_observed_masks(env: EnvBase, env_schema: EnvSchema) -> None:
    """Refuse an env that has put a mask on its action spec, where no policy can see it."""
    for group in env_schema.groups:
        for part in group.parts:
            spec = env.full_action_spec[group.key("action", *part.path)]
            if isinstance(spec, Categorical) and spec.mask is not None and not part.masked:
                raise ValueError(
                    f"The env masks its action spec. Policies read masks from the step, so also "
                    f"observe it, as {group.key('action_mask', *part.path)!r}."
                )


class EnvList(SchemaEnv):
    """A batched env that is made of unbatched ones."""

    envs: Sequence[EnvBase]

    def agent_name(self, id: int | torch.Tensor) -> AgentId:
        """The id that the env used for the number found under ``"id"``."""
        bases = map(base_of, self.envs)
        return name_of(int(id), (env._episode_reader for env in bases if isinstance(env, GraphEnv)))

    def _for_each(
        self, chosen: np.ndarray, work: Callable[[int], None], when: Callable[[int], str]
    ) -> None:
        """Name an env in its errors, and keep a seeded one's global draws apart from all others."""
        shared = nullcontext()
        for number in np.flatnonzero(chosen).tolist():
            try:
                with self._generators.get(number, shared):
                    work(number)
            except Exception as error:
                error.add_note(f"In env {number}, {when(number)}.")
                raise

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self.envs:
            close(env)
        super().close(raise_if_closed=raise_if_closed)


class VectorEnv(DeclaredEnv, EnvList):
    """Plays ``GraphEnv`` instances in turn, and checks and packs what they show all at once."""

    envs: list[GraphEnv]

    def __init__(self, envs: Sequence[GraphEnv]) -> None:
        super().__init__(envs[0]._declared, len(envs), envs[0].device)
        self.envs = list(envs)
        self._readers = [env._episode_reader for env in envs]

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs))
        for env, env_seed in zip(self.envs, seeds.tolist(), strict=True):
            # An env with its own _set_seed may hand the number to a simulator.
            is_ours = type(env)._set_seed is GraphEnv._set_seed
            env.set_seed(env_seed if is_ours else env_seed % SEED_LIMIT)

    def branch(self, parents: Sequence[int]) -> None:
        """Env ``i`` goes on from where env ``parents[i]`` is."""
        heir = {parent: place for place, parent in enumerate(parents)}  # it needs no copy
        for number in set(range(len(self.envs))) - heir.keys():
            close(self.envs[number])
        self.envs = [
            self.envs[parent] if heir[parent] == place else copy_of(self.envs[parent])
            for place, parent in enumerate(parents)
        ]
        self._readers = [env._episode_reader for env in self.envs]
        self._steps_in_episodes = self._steps_in_episodes[list(parents)]
        self._last_observed = gather(self._readers, self.batch_size)

    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        def restart(number: int) -> None:
            self._seed_episode(number, self.envs[number])
            self.envs[number]._start_own_episode()

        self._for_each(which, restart, lambda number: "on reset")
        return gather(self._readers, self.batch_size, self._last_observed)

    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        of_envs = scatter_actions(self._readers, observed, actions)
        steps = self._steps_in_episodes.tolist()

        def play(number: int) -> None:
            self.envs[number]._play_own_step(of_envs[number], steps[number])

        self._for_each(stepping, play, lambda number: f"at step {steps[number]}")
        rewards = gather_rewards(self._readers, stepping, self.batch_size)
        return gather(self._readers, self.batch_size, observed), rewards


class StackedEnv(EnvList):
    """Steps each env through its own ``step``, so that its transforms and overrides all run.

    Each env gets its own last output back, in the form in which it gave it. ``SerialEnv`` would
    skip the envs' hooks, hand out seeds above 2^31, and could not seed each episode.
    """

    def __init__(self, envs: Sequence[EnvBase]) -> None:
        first, batch_size = envs[0], (len(envs),)
        env_schema = EnvSchema.of(first)
        super().__init__(env_schema, len(envs), first.device)
        self.envs = list(envs)
        self._packer = PackGraphs(env_schema.spec, env_schema.key)
        observed = self._packer.transform_observation_spec(first.full_observation_spec.clone())
        self.full_observation_spec = observed.expand(batch_size)
        self.full_action_spec = first.full_action_spec.expand(batch_size)
        self.full_reward_spec = first.full_reward_spec.expand(batch_size)
        self.full_done_spec = first.full_done_spec.expand(batch_size)
        self._no_rewards = dict(self.full_reward_spec.zero().items(True, True))
        self._shown_keys = [*self.observation_keys, *self.done_keys]
        self._states: dict[int, TensorDictBase] = {}
        self._shown: dict[int, TensorDictBase] = {}

    def _set_seed(self, seed: int | None) -> None:
        for env, env_seed in zip(self.envs, spawn_seeds(seed, len(self.envs)), strict=True):
            env.set_seed(env_seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        def restart(number: int) -> None:
            self._seed_episode(number, self.envs[number])
            self._states[number] = state = self.envs[number].reset()
            self._shown[number] = state.select(*self._shown_keys)
            require_observed_masks(self.envs[number], self._schema_of_env)

        is_new = [number not in self._states for number in range(len(self.envs))]
        which = self._chosen(tensordict, "_reset") | is_new
        self._for_each(which, restart, lambda number: "on reset")
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._states:
            raise RuntimeError("Call reset() before step().")
        actions = tensordict.select(*self.action_keys).unbind(0)
        rewards = {key: zeros.clone() for key, zeros in self._no_rewards.items()}

        def play(number: int) -> None:
            env = self.envs[number]
            action = actions[number] if env.device is None else actions[number].to(env.device)
            step = env.step(self._states[number].update(action))
            outcome = step.get("next")
            self._shown[number] = outcome.select(*self._shown_keys)
            self._states[number] = following_state(env, step)
            for key, column in rewards.items():
                column[number] = outcome.get(key)

        self._for_each(self._chosen(tensordict, "_step"), play, lambda number: "on a step")
        return self._current().update(rewards)

    def _current(self) -> TensorDict:
        if not self._shown:
            raise RuntimeError("Call reset() first.")
        packed = self._packer._call(lazy_stack(list(self._shown.values())))
        return packed.clear_device_() if self.device is None else packed.to(self.device)
