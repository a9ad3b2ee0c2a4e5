"""From a function that makes an env to one batched env with packed output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count

from torchrl.envs import EnvBase

from graphrl.envs.instances import InstanceList, InstanceSource, give_in_turn, open_instances
from graphrl.envs.protocol import Instance
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.stepper import DeclaredEnv
from graphrl.envs.vectors import bare_envs, join_envs


def vectorize(
    env: Callable[..., EnvBase], num_envs: int, *, checks: bool = True, instances: object = None
) -> EnvBase:
    """One env of batch size ``[num_envs]`` whose graphs are packed.

    Args:
        env: an env class, or a function that returns a new TorchRL env with a graph. If it has a
            ``num_envs`` parameter, as a ``BatchedGraphEnv`` does, it is called once and batches
            itself.
        num_envs: how many instances to step together.
        checks: False leaves out the checks of values that a ``GraphEnv`` or ``BatchedGraphEnv``
            makes on each step. Use it for an env that passes :func:`check_env`.
        instances: what the episodes start from, as for :func:`train`. Each new episode takes the
            next of a list, a dataset or files, and after the last comes the first. A function's
            draws follow the seed that the env has at its first reset.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> gr.vectorize(Swarm, num_envs=4).rollout(3).batch_size
        torch.Size([4, 3])
    """
    source = None if instances is None else open_instances(instances, env, "instances")
    vector = join_envs(env, num_envs)
    for bare in bare_envs(vector):
        if isinstance(bare, DeclaredEnv) and not checks:
            bare._declared.checks = False
    if source is not None:
        give_in_turn(vector, _in_order(source, bare_envs(vector)[0]))
    return vector


def _in_order(source: InstanceSource, first: DeclaredEnv) -> Iterator[Instance]:
    if not isinstance(source, InstanceList):
        yield from source.stream(int(first.rng.integers(SEED_LIMIT)))
    else:
        yield from (source.items[drawn % len(source.items)] for drawn in count())
