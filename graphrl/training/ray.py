"""The pool's second backend: workers on Ray."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

from graphrl.errors import InputError, needs
from graphrl.training.processes import SECONDS_TO_CLOSE, Job, Member, Pool, ProcessTree, dump_job

with needs("ray"):
    import ray
    from ray._private import node, ray_constants, worker
    from ray.exceptions import RayError

T = TypeVar("T")


@contextmanager
def running_ray(cpus: int, address: str | None = None) -> Iterator[ProcessTree]:
    """A Ray that runs already, the cluster at ``address``, or a new Ray on loopback.

    Yields the processes to end afterwards.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # else Ray warns
    with ExitStack() as cleanup:
        tree = ProcessTree()  # it stays empty on a Ray that we did not start
        cleanup.callback(tree.kill)  # Ray waits a second for its servers, and not for the rest
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            if address in (None, "local"):
                _start_local(cpus, tree)
            else:
                ray.init(address, logging_level=logging.ERROR)
        cleanup.callback(tree.find_descendants)
        yield tree


class RayPool(Pool[T]):
    """An actor with one CPU for each job."""

    def __init__(self, jobs: Sequence[Job[T]], role: str) -> None:
        super().__init__(len(jobs), role, first=0)
        self._jobs = [dump_job(job, role) for job in jobs]
        actor: Any = ray.remote(num_cpus=1, num_gpus=0)(Member)  # Ray adds its methods at run time
        self._actors = [actor.remote(name) for name in self.names]
        self._pending: list[ray.ObjectRef] = []

    def _send_jobs(self) -> None:
        pairs = zip(self._actors, self._jobs, strict=True)
        self._pending = [actor.start.remote(job) for actor, job in pairs]

    def _send_arguments(self, arguments: bytes) -> None:
        self._pending = [actor.answer.remote(arguments) for actor in self._actors]

    def _replies(self) -> Iterator[tuple[int, bytes]]:
        waiting = self._pending
        while waiting:
            (ready,), waiting = ray.wait(waiting)
            try:
                reply = ray.get(ready)
            except RayError as error:
                raise self._died() from error
            yield self._pending.index(ready), reply

    def close(self) -> None:
        """Idle actors get some time to close their envs."""
        try:
            if self.is_idle:
                closed = [actor.close.remote() for actor in self._actors]
                ray.wait(closed, num_returns=len(closed), timeout=SECONDS_TO_CLOSE)
        finally:
            for actor in self._actors:
                ray.kill(actor)


@contextmanager
def ray_pool(jobs: Sequence[Job[T]], address: str | None) -> Iterator[RayPool[T]]:
    """A pool of workers on the Ray that :func:`running_ray` gives."""
    with running_ray(len(jobs), address) as tree:
        cpus = ray.cluster_resources().get("CPU", 0)
        if cpus < len(jobs):  # Ray would wait for ever
            raise InputError(f"workers={len(jobs)} needs as many CPUs, and Ray has {cpus:g}.")
        with closing(RayPool(jobs, "worker")) as pool:
            try:
                yield pool
            finally:
                tree.find_descendants()  # while the actors live


def _start_local(cpus: int, tree: ProcessTree) -> None:
    """Start a Ray that talks to no other machine. Ray has no option for this."""
    with (
        # Outside its multi-node mode, Ray stays on loopback. Its processes read the variable,
        # and this one read it when Ray was imported.
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server only gathers usage statistics. Even if those are off, it
        # asks the cloud providers' metadata addresses where it runs.
        patch.object(node.Node, "start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray would look a TPU up at a metadata address too
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    started = worker._global_node
    assert started is not None
    for _, process in started.live_processes():
        tree.add(process.pid)
