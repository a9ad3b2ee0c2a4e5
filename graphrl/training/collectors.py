"""Collect batches in this process, in worker processes or on Ray."""

from __future__ import annotations

import copy
import math
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import EnvBase

from graphrl.envs.base import base_of, close
from graphrl.envs.instance_sources import InstanceSource
from graphrl.envs.instances import give_in_turn
from graphrl.envs.seeding import spawn_seeds
from graphrl.envs.vectorize import vectorize
from graphrl.inference.play import with_init
from graphrl.runs.train_config import TrainConfig
from graphrl.storage.step_table import concatenate
from graphrl.training.episodes import collect_episodes, join_episodes
from graphrl.training.processes import (
    SECONDS_TO_CLOSE,
    Family,
    dump_error,
    follow_parent,
    raise_again,
)

Collect = Callable[[], TensorDictBase]
_OPTIONS = {"auto_register_policy_transforms": False, "trust_policy": True}
_INSTANCES: dict[EnvBase, Iterator[Any]] = {}
"""In a worker: the instances of its env. TorchRL makes the env and the collector apart."""


def _size(frames: int, num_envs: int) -> int:
    return math.ceil(frames / num_envs) * num_envs


@contextmanager
def local_collector(
    env: EnvBase, policy: TensorDictModuleBase, frames: int, seed: int, device: torch.device | str
) -> Iterator[Collect]:
    """Yields a function that returns the next ``[envs, time]`` batch of about ``frames`` steps."""
    env = with_init(env, policy.in_keys)
    env.set_seed(seed)
    home = env.device or torch.device("cpu")
    devices = {"policy_device": device, "env_device": home, "storing_device": home}
    if device == home:
        devices = {}
    collector = Collector(
        env,
        policy,
        frames_per_batch=_size(frames, env.numel()),
        track_traj_ids=False,
        **_OPTIONS,
        **devices,
    )
    try:
        yield iter(collector).__next__
    finally:
        collector.shutdown(close_env=False)


class Worker(Collector):
    """Answers with plain bytes, error or batch.

    Iterating TorchRL's multi-process collectors would lose a worker's exception, and can hang
    on a shared queue when a worker is killed in the middle of a write.
    """

    def collect(self, weights: bytes, frames: int, copies: int) -> bytes:
        """``copies`` is the algorithm's ``episodes_per_instance``, and ``frames`` goes with it."""
        try:
            self.policy.load_state_dict(pickle.loads(weights))
            if copies:
                stream = _INSTANCES.get(base_of(self.env))
                return pickle.dumps(collect_episodes(self.env, self.policy, frames, copies, stream))
            return pickle.dumps(self.next())
        except Exception as error:
            error.add_note(f"In worker {self.worker_idx}.")
            return dump_error(error)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """TorchRL leaves an env open if its ``is_closed`` is true, as it is from the start."""
        if not self.closed:
            env = self.env
            super().shutdown(close_env=False)
            close(env)


class ProcessPool(MultiSyncCollector):
    """Leaves no process behind.

    TorchRL's shutdown stops waiting for the workers that it kills, and misses the processes that
    their envs started. Ctrl-C while the workers start leaves them running.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.procs: list[multiprocessing.Process] = []
        self._family, self._idle = Family(), False
        try:
            super().__init__(*args, **kwargs)
        except BaseException:
            self.shutdown()
            raise
        self._find_family()
        self._idle = True

    def _running(self) -> list[BaseProcess]:
        return [worker for worker in multiprocessing.active_children() if worker in self.procs]

    def _find_family(self) -> None:
        for worker in self._running():
            assert worker.pid is not None
            self._family.add(worker.pid)
        self._family.find_descendants()

    def map_fn(self, *args: Any, **kwargs: Any) -> list[Any]:
        self._idle = False
        answers: list[Any] = super().map_fn(*args, **kwargs)
        self._idle = True
        return answers

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """Let the workers close their envs, unless they are in the middle of something."""
        try:
            self._find_family()
            if self._idle:
                super().shutdown(timeout=SECONDS_TO_CLOSE)
        finally:
            self._family.end()
            for worker in self._running():
                worker.join()
            super().shutdown(raise_on_error=False)


def _worker_env(
    make_vector: Callable[[], EnvBase],
    instances: InstanceSource | None,
    in_keys: list[NestedKey],
    seed: int,
) -> EnvBase:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = with_init(make_vector(), in_keys)
    env.set_seed(seed)
    if instances is not None:
        _INSTANCES[base_of(env)] = stream = instances.stream(seed)
        give_in_turn(env, stream)
    return env


@contextmanager
def worker_collector(
    config: TrainConfig, policy: TensorDictModuleBase, frames: int, seed: int, workers: int
) -> Iterator[Collect]:
    """As :func:`local_collector`, with the envs shared out. Each batch uses the current weights."""
    count = math.ceil(config.num_envs / workers)
    seeds = spawn_seeds(seed, workers)
    make_vector = partial(vectorize, config.env, count, checks=config.checks)
    make_env = partial(_worker_env, make_vector, config.instances, list(policy.in_keys))
    envs = [partial(make_env, own) for own in seeds]
    options = {
        "policy_factory": partial(pickle.loads, cloudpickle.dumps(copy.deepcopy(policy).cpu())),
        "frames_per_batch": _size(frames, count * workers),
        "collector_class": Worker,
        "weight_sync_schemes": {},
    }
    with ExitStack() as cleanup:
        if config.backend == "ray":
            from graphrl.training.ray import ray_collector

            pool = cleanup.enter_context(ray_collector(envs, config.address, options, _OPTIONS))
        else:
            threads = torch.get_num_threads()
            cleanup.callback(torch.set_num_threads, threads)
            pool = ProcessPool(
                envs,
                use_buffers=False,
                num_threads=threads,  # the trainer and its workers take turns
                init_fn=follow_parent,
                **options,
                **_OPTIONS,
            )
            cleanup.callback(pool.shutdown)
        copies = config.algorithm.episodes_per_instance
        yield partial(_gather, pool, workers, policy, math.ceil(frames / workers), copies)


def _gather(
    pool: Any, workers: int, policy: TensorDictModuleBase, frames: int, copies: int
) -> TensorDictBase:
    weights = pickle.dumps({name: value.cpu() for name, value in policy.state_dict().items()})
    try:
        answers = pool.map_fn("collect", [(weights, frames, copies)] * workers)
    except Exception as error:
        raise ChildProcessError(
            "A worker died, as when it is killed or runs out of memory. Resume the run from its "
            f"last checkpoint. ({type(error).__name__}: {str(error).strip()[:300]})"
        ) from error
    batches = [pickle.loads(answer) for answer in answers]
    for batch in batches:
        if isinstance(batch, tuple):
            raise_again(batch, "worker")
    return join_episodes(batches) if copies else concatenate(batches, 0)
