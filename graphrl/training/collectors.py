"""Collect batches in this process, or in a pool of workers."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from graphrl.algorithms.imitation import Imitation, imitates_solutions
from graphrl.envs.accounts import along_time, take_entries, with_same_entries
from graphrl.envs.base import close
from graphrl.envs.instances import InstanceSource, give_in_turn
from graphrl.envs.seeding import spawn_seeds
from graphrl.envs.vectorize import vectorize
from graphrl.envs.vectors import accounts_of, bare_envs
from graphrl.inference.evaluation import with_init
from graphrl.runs.checkpoint import Tensors
from graphrl.runs.train_config import TrainConfig
from graphrl.storage.step_table import concatenate
from graphrl.training.clock import TimedPolicy
from graphrl.training.episodes import collect_episodes, join_episodes
from graphrl.training.following import Follower, with_solutions
from graphrl.training.processes import Pool, ProcessPool
from graphrl.training.sharing import InstanceShare

Collect = Callable[[], TensorDictBase]
WorkerResult = tuple[TensorDictBase, int, float]
"""A worker's batch, how many instances it has drawn, and the seconds that its policy took."""


@dataclass(frozen=True)
class BatchPlan:
    """What one process collects for each batch.

    Attributes:
        frames: at least so many steps.
        copies: the algorithm's ``episodes_per_instance``. With 0 a batch is ``[envs, time]``, and
            otherwise it holds whole episodes.
        instances: what the episodes start from, unless the env makes them up.
        share: which of them are this process's.
        imitation: the algorithm, if it imitates their solutions. Those then decide the actions.
    """

    frames: int
    copies: int
    instances: InstanceSource | None
    share: InstanceShare
    imitation: Imitation | None = None

    @classmethod
    def of(cls, config: TrainConfig, frames: int, share: InstanceShare | None = None) -> BatchPlan:
        copies, instances = config.algorithm.episodes_per_instance, config.source("instances")
        imitation = config.algorithm if imitates_solutions(config.algorithm) else None
        return cls(frames, copies, instances, share or InstanceShare(config.seed), imitation)


@contextmanager
def local_collector(
    env: EnvBase,
    policy: TensorDictModuleBase,
    plan: BatchPlan,
    seed: int,
    device: torch.device | str,
) -> Iterator[Collect]:
    """Yields a function that returns the next batch. The policy is on ``device``."""
    stream = None if plan.instances is None else plan.share.stream(plan.instances, seed)
    if stream is not None and plan.imitation is not None and plan.imitation.solutions is not None:
        solve, each = plan.imitation.solutions, plan.imitation.episodes_per_solution
        stream, policy = with_solutions(stream, solve, each, bare_envs(env)[0], seed), Follower(env)
    if stream is not None and not plan.copies:
        give_in_turn(env, stream)
    env = with_init(env, policy.in_keys)
    env.set_seed(seed)
    device, home = torch.device(device), env.device or torch.device("cpu")
    # TorchRL and tensordict download without blocking, and then wait for the current device only.
    with torch.accelerator.device_index((home if device.type == "cpu" else device).index):
        if plan.copies:
            yield partial(collect_episodes, env, policy, plan.frames, plan.copies, stream)
            return
        devices = {"policy_device": device, "env_device": home, "storing_device": home}
        accounts, earlier_steps = accounts_of(env), []
        # A collector has no hook for each step, but it calls the policy once before each.
        hook = policy.register_forward_pre_hook(
            lambda *_: earlier_steps.append(take_entries(accounts))
        )
        collector = Collector(
            env,
            policy,
            frames_per_batch=math.ceil(plan.frames / env.numel()) * env.numel(),
            track_traj_ids=False,
            auto_register_policy_transforms=False,
            trust_policy=True,
            **({} if device == home else devices),
        )
        batches = iter(collector)

        def collect() -> TensorDictBase:
            batch = next(batches)
            steps = [*earlier_steps, take_entries(accounts)][-batch.shape[1] :]
            earlier_steps.clear()
            for key, value in along_time(steps, len(batch)).items():
                batch.set(key, value.to(home))
            return batch

        try:
            yield collect
        finally:
            hook.remove()
            collector.shutdown(close_env=False)


@contextmanager
def worker_collector(
    config: TrainConfig,
    policy: TimedPolicy,
    frames: int,
    seed: int,
    workers: int,
    share: InstanceShare | None = None,
) -> Iterator[Collect]:
    """As :func:`local_collector`, with the envs shared out. Each batch uses the current weights."""
    plan = BatchPlan.of(config, math.ceil(frames / workers), share)
    num_envs = math.ceil(config.num_envs / workers)
    make_env = partial(vectorize, config.env, num_envs, checks=config.checks)
    job = partial(_start_worker, make_env, copy.deepcopy(policy).cpu())
    plans = [replace(plan, share=part) for part in plan.share.split(workers)]
    jobs = [partial(job, *pair) for pair in zip(plans, spawn_seeds(seed, workers), strict=True)]
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.accelerator.device_index(torch.device(config.device).index))
        pool: Pool[WorkerResult]
        if config.backend == "ray":
            from graphrl.training.ray import ray_pool

            pool = cleanup.enter_context(ray_pool(jobs, config.address))
        else:
            pool = cleanup.enter_context(ProcessPool(jobs, "worker"))
        pool.start()

        def collect() -> TensorDictBase:
            pool.send({name: weight.cpu() for name, weight in policy.state_dict().items()})
            batches, drawn, seconds = zip(*pool.receive(), strict=True)
            plan.share.advance(max(drawn))
            policy.seconds += fmean(seconds)
            if plan.copies:
                return join_episodes(batches)
            return concatenate(with_same_entries(batches), 0)

        yield collect


def _start_worker(
    make_env: Callable[[], EnvBase],
    policy: TimedPolicy,
    plan: BatchPlan,
    seed: int,
    cleanup: ExitStack,
) -> Callable[[Tensors], WorkerResult]:
    warnings.simplefilter("ignore")  # each worker would repeat those of the trainer's sample env
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = make_env()
    cleanup.callback(close, env)
    collect = cleanup.enter_context(local_collector(env, policy, plan, seed, torch.device("cpu")))

    def collect_with(weights: Tensors) -> WorkerResult:
        policy.load_state_dict(weights)
        return collect(), plan.share.drawn, policy.take_seconds()

    return collect_with
