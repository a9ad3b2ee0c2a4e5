"""A caller's instances, from a list, a dataset, a function or files, and how envs get them."""

from __future__ import annotations

import copy
import hashlib
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torch_geometric.data.data import BaseData
from torchrl.envs import EnvBase

from graphrl.envs.adapter import Adapter
from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.digest import digest_of_state
from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.instance_files import noting_instance, read_files_among
from graphrl.envs.protocol import Instance, Problem, Solution
from graphrl.envs.seeding import OwnGenerators, evaluation_seed, seed_host, seeded
from graphrl.envs.stepper import InstanceFeed
from graphrl.envs.vectors import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.settings import parameters_of

_MOST_TRIED = 2000
_MOST_COMPARED = 100


@dataclass
class InstanceList:
    """``argument`` is what the caller passed. ``files`` has the files of ``items``, by place."""

    argument: object
    items: Sequence[Instance]
    files: Mapping[int, Path]

    def stream(self, seed: int) -> Iterator[Instance]:
        """Instances to train on, without end."""
        rng = np.random.default_rng(seed)
        while True:
            for place in rng.permutation(len(self.items)).tolist():
                yield self.items[place]

    def sample(self, count: int, seed: int) -> InstanceList:
        """At most ``count`` instances, the same for the same seed."""
        places = np.random.default_rng(seed).permutation(len(self.items))[:count]
        return InstanceList(self.argument, [self.items[place] for place in places.tolist()], {})

    def identity(self) -> object:
        """What a run takes a digest of, to know the instances again."""
        files = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self.files.values()]
        others = (place for place in range(len(self.items)) if place not in self.files)
        compared = [self.items[place] for place in islice(others, _MOST_COMPARED)]
        return [len(self.items), files, compared]


@dataclass
class InstanceFunction:
    """A function that returns an instance, or yields some. It may have a parameter ``rng``."""

    argument: Callable[..., object]

    def stream(self, seed: int) -> Iterator[Instance]:
        return self._draws(seed, again=True)

    def sample(self, count: int, seed: int) -> InstanceList:
        drawn = islice(self._draws(evaluation_seed(seed, 0), again=False), count)
        return InstanceList(self.argument, list(drawn), {})

    def identity(self) -> object:
        return self.argument

    def _draws(self, seed: int, again: bool) -> Iterator[Instance]:
        """The function may also draw from the global generators, so it gets a state of its own."""
        rng = np.random.default_rng([seed, 1])  # not the stream of an env with this seed
        generators, calls = OwnGenerators(), self._calls(rng, again)
        with generators:
            seed_host(int(rng.integers(2**32)))
        while True:
            with generators:
                drawn = list(islice(calls, 1))
            if not drawn:
                return
            if drawn[0] is None:
                raise InputError("The function for instances gave None in place of an instance.")
            yield copy.deepcopy(drawn[0])  # the function may draw the next into the same object

    def _calls(self, rng: np.random.Generator, again: bool) -> Iterator[Instance]:
        arguments = {"rng": rng} if "rng" in parameters_of(self.argument) else {}
        try:
            inspect.signature(self.argument).bind(**arguments)
        except TypeError as error:
            raise TypeError(
                f"A function for instances takes no argument, or one named rng: {error}."
            ) from None
        while True:
            made = self.argument(**arguments)
            if not isinstance(made, Iterator):
                yield made
                continue
            yield next(made, None)
            yield from made
            if not again:
                return


@dataclass
class Split:
    """A list or a function, less the instances that are held out and all that equal one of them.

    Attributes:
        digests: those of the instances that are left out.
        held_out: those instances, unless another process has them.
    """

    whole: InstanceSource
    digests: Collection[str]
    held_out: Sequence[Instance] = ()

    @classmethod
    def of(cls, whole: InstanceSource, share: float, most: int) -> Split | None:
        """None if there is only one instance.

        The choice follows no run's seed, so all runs on the same instances hold out the same.
        """
        drawn = whole.sample(math.ceil(most / share), seed=1).items
        distinct = {digest_of_state(instance) or id(instance): instance for instance in drawn}
        if len(distinct) < 2:
            return None
        keys = list(distinct)[: min(max(int(share * len(distinct)), 1), most)]
        digests = [key for key in keys if isinstance(key, str)]
        return cls(whole, digests, [distinct[key] for key in keys])

    @property
    def argument(self) -> object:
        return self.whole.argument

    def stream(self, seed: int) -> Iterator[Instance]:
        ids = set(map(id, self.held_out))  # playing one of a list's may change its digest
        for instance in self.whole.stream(seed):
            if id(instance) not in ids and digest_of_state(instance) not in self.digests:
                yield instance

    def sample(self, count: int, seed: int) -> InstanceList:
        return InstanceList(self.argument, list(islice(self.stream(seed), count)), {})

    def identity(self) -> object:
        return self.whole.identity()


InstanceSource = InstanceList | InstanceFunction | Split
"""Instances that are ready for an env."""


def require_takes_instances(env: EnvBase) -> None:
    """Refuse a bare env that does not have the parameter for instances."""
    name = type(env).__name__
    if isinstance(env, Adapter):
        raise TypeError(
            "An adapted env takes no instances. Let the wrapped env choose among them in its "
            "reset(), or write it as a GraphEnv."
        )
    if not isinstance(env, GraphEnv | BatchedGraphEnv):
        raise TypeError(f"Only a GraphEnv or a BatchedGraphEnv takes instances, not a {name}.")
    if isinstance(env, GraphEnv) and "instance" not in parameters_of(env.new_episode):
        raise TypeError(
            f"{name} takes no instances. Define new_episode(self, instance=None), and start "
            "from the instance when there is one."
        )
    if isinstance(env, BatchedGraphEnv) and "instances" not in parameters_of(env.new_episodes):
        raise TypeError(
            f"{name} takes no instances. Define new_episodes(self, which, instances=None), "
            "which then gets one for each true entry of which."
        )


def give(vector: EnvBase, pick: Callable[[int], Instance], *, keep_actions: bool = False) -> None:
    """From now on, a new episode at place ``i`` of a vectorized env starts from ``pick(i)``."""
    for number, env in enumerate(bare_envs(vector)):
        require_takes_instances(env)
        env._instance_feed = InstanceFeed(pick, number, keep_actions)


def give_in_turn(vector: EnvBase, stream: Iterator[Instance]) -> None:
    give(vector, lambda place: next(stream))


def stop_giving(vector: EnvBase) -> None:
    for env in bare_envs(vector):
        env._instance_feed = None


def solution_followed(env: GraphEnv | BatchedGraphEnv, index: int) -> Solution:
    """That of the ``Solved`` instance from which a bare env's episode has started."""
    assert env._instance_feed is not None
    return env._instance_feed.solutions[env._instance_feed.place + index]


def actions_taken(env: GraphEnv | BatchedGraphEnv, index: int) -> list[object]:
    """Those of a bare env's latest episode, as a ``GraphEnv`` gets them. Needs ``keep_actions``."""
    assert env._instance_feed is not None
    steps, declared = env._instance_feed.actions, env._declared
    if isinstance(env, GraphEnv):
        return list(steps)
    return [
        declared.as_declared(declared.env_schema.groups[0], {key: step[key][index] for key in step})
        for step in steps[-int(env._steps_in_episodes[index]) :]
    ]


def is_function(argument: object) -> TypeGuard[Callable[..., object]]:
    """A PyG graph can be called too."""
    return callable(argument) and not isinstance(argument, BaseData)


def open_instances(argument: object, env: Callable[..., EnvBase], name: str) -> InstanceSource:
    """Read the files among ``argument``, and start an episode from each instance as a trial.

    ``name`` is that of the caller's argument.
    """
    if isinstance(argument, InstanceSource):
        return argument
    with seeded(0), vectorized(env, 1) as single:
        source = source_of(argument, bare_envs(single)[0], name)
        try_out(source if isinstance(source, InstanceList) else source.sample(1, 0), single, name)
    return source


def source_of(argument: object, env: EnvBase, name: str) -> InstanceList | InstanceFunction:
    require_takes_instances(env)
    return InstanceFunction(argument) if is_function(argument) else _listed(argument, env, name)


def try_out(instances: InstanceList, single: EnvBase, name: str) -> None:
    """Of a large dataset, only the start is tried."""
    for place in range(min(len(instances.items), max(_MOST_TRIED, len(instances.files)))):
        with noting_instance(instances.files.get(place, f"{name}[{place}]")):
            instance = instances.items[place]
            if instance is None:
                raise InputError("An instance cannot be None.")
            give_in_turn(single, repeat(instance))
            single.reset()


def _listed(argument: Any, env: EnvBase, name: str) -> InstanceList:
    is_path = isinstance(argument, str | os.PathLike)
    is_dataset = isinstance(argument, Dataset) and not isinstance(argument, IterableDataset)
    is_list = isinstance(argument, Sequence | np.ndarray | Tensor)
    # A PyG graph counts as a sequence of its fields.
    if isinstance(argument, BaseData) or not (is_path or is_dataset or is_list):
        raise TypeError(
            f"{name} must be a list, a dataset, a function, or the path of a file or folder; got "
            f"{argument!r:.60}. Put a single instance in a list. For an iterator, pass list(...) "
            "or the function that makes it."
        )
    if is_path and not isinstance(env, Problem):
        raise InputError(
            f"{type(env).__name__} reads no files, as it is no gr.Problem. Add that base class "
            f"with a method read_instance, or pass {name} as a list."
        )
    items = [argument] if is_path else argument
    if not len(items):
        raise InputError(f"{name} is empty.")
    if is_dataset or not isinstance(env, Problem):
        return InstanceList(argument, items, {})
    return InstanceList(argument, *read_files_among(items, env))
