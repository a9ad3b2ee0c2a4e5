"""The forms in which a caller gives instances: a list, a dataset, a function or files."""

from __future__ import annotations

import abc
import glob
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torch_geometric.data.data import BaseData
from torchrl.envs import EnvBase

from graphrl.envs.hooks import Problem
from graphrl.envs.instances import give_in_turn, require_takes_instances
from graphrl.envs.seeding import OwnGenerators, evaluation_seed, seed_host, seeded
from graphrl.envs.vectorize import bare_envs, vectorized
from graphrl.errors import InputError
from graphrl.factories import parameters_of

_MOST_TRIED = 2000
_MOST_COMPARED = 100


class InstanceSource(abc.ABC):
    """Instances that are ready for an env.

    Attributes:
        given: the caller's argument.
    """

    given: Any

    @abc.abstractmethod
    def stream(self, seed: int) -> Iterator[Any]:
        """Instances to train on, without end."""

    @abc.abstractmethod
    def sample(self, count: int, seed: int) -> InstanceList:
        """At most ``count`` instances, the same for the same seed."""

    @abc.abstractmethod
    def identity(self) -> Any:
        """What a run takes a digest of, to know the instances again."""


@dataclass
class InstanceList(InstanceSource):
    """``files`` has the file of each item that was read from one, by its place."""

    given: Any
    items: Sequence[Any]
    files: Mapping[int, Path]

    def stream(self, seed: int) -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        while True:
            for place in rng.permutation(len(self.items)).tolist():
                yield self.items[place]

    def sample(self, count: int, seed: int) -> InstanceList:
        places = np.sort(np.random.default_rng(seed).permutation(len(self.items))[:count])
        return InstanceList(self.given, [self.items[place] for place in places.tolist()], {})

    def identity(self) -> Any:
        files = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self.files.values()]
        others = (place for place in range(len(self.items)) if place not in self.files)
        compared = [self.items[place] for place in islice(others, _MOST_COMPARED)]
        return [len(self.items), files, compared]


@dataclass
class InstanceFunction(InstanceSource):
    """A function that returns an instance, or yields some. It may have a parameter ``rng``."""

    given: Callable[..., Any]

    def stream(self, seed: int) -> Iterator[Any]:
        return self._draws(seed, again=True)

    def sample(self, count: int, seed: int) -> InstanceList:
        drawn = islice(self._draws(evaluation_seed(seed, 0), again=False), count)
        return InstanceList(self.given, list(drawn), {})

    def identity(self) -> Any:
        return self.given

    def _draws(self, seed: int, again: bool) -> Iterator[Any]:
        """The function may also draw from the global generators, so it gets a state of its own."""
        rng = np.random.default_rng([seed, 1])  # not the stream of an env with this seed
        generators, calls = OwnGenerators(), self._calls(rng, again)
        with generators.active():
            seed_host(int(rng.integers(2**32)))
        while True:
            with generators.active():
                drawn = list(islice(calls, 1))
            if not drawn:
                return
            if drawn[0] is None:
                raise InputError("The function for instances gave None in place of an instance.")
            yield drawn[0]

    def _calls(self, rng: np.random.Generator, again: bool) -> Iterator[Any]:
        arguments = {"rng": rng} if "rng" in parameters_of(self.given) else {}
        try:
            inspect.signature(self.given).bind(**arguments)
        except TypeError as error:
            raise TypeError(
                f"A function for instances takes no argument, or one named rng: {error}."
            ) from None
        while True:
            made = self.given(**arguments)
            if not isinstance(made, Iterator):
                yield made
                continue
            yield next(made, None)
            yield from made
            if not again:
                return


def is_function(given: object) -> TypeGuard[Callable[..., object]]:
    """A PyG graph can be called too."""
    return callable(given) and not isinstance(given, BaseData)


def open_instances(given: Any, env: Callable[..., EnvBase], name: str) -> InstanceSource:
    """Read the files among ``given``, and start an episode from each instance as a trial.

    ``name`` is that of the caller's argument.
    """
    if isinstance(given, InstanceSource):
        return given
    with seeded(0), vectorized(env, 1) as single:
        bare = bare_envs(single)[0]
        require_takes_instances(bare)
        source = InstanceFunction(given) if is_function(given) else _listed(given, bare, name)
        try_out(source if isinstance(source, InstanceList) else source.sample(1, 0), single, name)
    return source


def try_out(instances: InstanceList, single: EnvBase, name: str) -> None:
    """Of a large dataset, only the start is tried."""
    for place in range(min(len(instances.items), max(_MOST_TRIED, len(instances.files)))):
        with noting_instance(instances.files.get(place, f"{name}[{place}]")):
            instance = instances.items[place]
            if instance is None:
                raise InputError("An instance cannot be None.")
            give_in_turn(single, repeat(instance))
            single.reset()


def _listed(given: Any, env: EnvBase, name: str) -> InstanceList:
    is_path = isinstance(given, str | os.PathLike)
    is_dataset = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
    # A PyG graph counts as a sequence of its fields.
    is_list = isinstance(given, Sequence | np.ndarray | Tensor) and not isinstance(given, BaseData)
    if not (is_path or is_dataset or is_list):
        raise TypeError(
            f"{name} must be a list, a dataset, a function, or the path of a file or folder; got "
            f"{given!r:.60}. Put a single instance in a list. For an iterator, pass list(...) or "
            "the function that makes it."
        )
    if is_path and not isinstance(env, Problem):
        raise InputError(
            f"{type(env).__name__} reads no files, as it is no gr.Problem. Add that base class "
            f"with a method read_instance, or pass {name} as a list."
        )
    items = [given] if is_path else given
    if not len(items):
        raise InputError(f"{name} is empty.")
    if is_dataset or not isinstance(env, Problem):
        return InstanceList(given, items, {})
    read, files = [], {}
    for item in items:
        if not isinstance(item, str | os.PathLike):
            read.append(item)
            continue
        for file in list_files([item]):
            files[len(read)] = file
            read.append(read_file_instance(env, file))
    return InstanceList(given, read, files)


def read_file_instance(problem: Problem, file: Path, **options: Any) -> Any:
    with noting_instance(file):
        return problem.read_instance(file, **options)


def list_files(names: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files as they are, and those of a folder or a pattern such as ``*.txt`` in name order."""
    files = []
    for path in (Path(name).expanduser() for name in names):
        if path.exists() and not path.is_dir():
            files.append(path)
            continue
        pattern = os.path.join(glob.escape(str(path)), "*") if path.is_dir() else str(path)
        found = [Path(name) for name in sorted(glob.glob(pattern)) if not os.path.isdir(name)]
        if not found:
            raise FileNotFoundError(f"There is no file {'in ' if path.is_dir() else ''}{path}.")
        files += found
    return files


@contextmanager
def noting_instance(name: object) -> Iterator[None]:
    """Say which instance an error is about, unless it says so itself."""
    try:
        yield
    except Exception as error:
        if str(name) not in str(error):
            error.add_note(f"The instance is {name}.")
        raise
