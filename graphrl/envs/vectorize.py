"""From a function that makes an env to one batched env with packed output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torchrl.envs import ActionMask, EnvBase, StepCounter

from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import base_of, close
from graphrl.envs.hooks import HasInnerEnv
from graphrl.envs.python.env import GraphEnv
from graphrl.envs.stacked import EnvList, StackedEnv, VectorEnv
from graphrl.envs.stepper import DeclaredEnv
from graphrl.envs.transforms.pack import PackGraphs
from graphrl.settings import parameters_of
from graphrl.specs.fields import Key, as_key


def vectorize(env: Callable[..., EnvBase], num_envs: int, *, checks: bool = True) -> EnvBase:
    """One env of batch size ``[num_envs]`` whose graphs are packed.

    Args:
        env: an env class, or a function that returns a new TorchRL env with a graph. If it has a
            ``num_envs`` parameter, as a ``BatchedGraphEnv`` does, it is called once and batches
            itself.
        num_envs: how many instances to step together.
        checks: False leaves out the checks of values that a ``GraphEnv`` or ``BatchedGraphEnv``
            makes on each step. Use it for an env that passes :func:`check_env`.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> gr.vectorize(Swarm, num_envs=4).rollout(3).batch_size
        torch.Size([4, 3])
    """
    vector = _join(env, num_envs)
    for bare in bare_envs(vector):
        if isinstance(bare, DeclaredEnv) and not checks:
            bare._declared.checks = False
    return vector


def _join(env: Callable[..., EnvBase], num_envs: int) -> EnvBase:
    if isinstance(env, EnvBase) or not callable(env):
        raise TypeError(
            "Expected an env class or a function that makes a new env, such as "
            f"lambda: MyEnv(size=5); got an instance of {type(env).__name__}."
        )
    if not isinstance(num_envs, int) or num_envs < 1:
        raise ValueError(f"num_envs must be a positive int, got {num_envs!r}.")
    if batches_itself(env):
        return _packed(env(num_envs=num_envs))
    first = env()
    require_usable(first)
    if first.batch_size:
        raise ValueError(
            "This env is batched already, so its factory must take num_envs. Pass the class, "
            "a functools.partial of it, or lambda num_envs: MyEnv(num_envs=num_envs)."
        )
    envs = [first, *(env() for _ in range(num_envs - 1))]
    _require_alike_and_separate(envs)
    return VectorEnv(envs) if all(map(_has_own_steps, envs)) else StackedEnv(envs)


@contextmanager
def vectorized(env: Callable[..., EnvBase], num_envs: int) -> Iterator[EnvBase]:
    """As :func:`vectorize`, and closes the env afterwards."""
    vector = vectorize(env, num_envs)
    try:
        yield vector
    finally:
        close(vector)


def bare_envs(vector: EnvBase) -> list[EnvBase]:
    """The author's own envs in a vectorized one, without their transforms."""
    base = base_of(vector)
    if isinstance(base, EnvList):
        return [base_of(env) for env in base.envs]
    return [base]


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


def _has_own_steps(env: EnvBase) -> bool:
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
            _require_mask_in_place(*map(as_key, module.in_keys))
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


def _require_mask_in_place(action: Key, mask: Key) -> None:
    expected = tuple("action_mask" if name == "action" else name for name in action)
    if mask != expected:
        raise ValueError(
            f"Policies read the mask of {action} from {expected}, and the env has it under {mask}. "
            "Rename it, for example with TorchRL's RenameTransform."
        )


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
