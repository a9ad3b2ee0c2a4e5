"""Workers on Ray."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from graphrl.errors import InputError
from graphrl.extras import needs
from graphrl.training.processes import SECONDS_TO_CLOSE, Family

with needs("ray"):
    import ray
    from ray._private import node, ray_constants, worker
from torchrl.collectors.distributed import RayCollector


@contextmanager
def running_ray(cpus: int, address: str | None = None) -> Iterator[Family]:
    """A Ray that runs already, the cluster at ``address``, or a new Ray on loopback.

    Yields the processes to end afterwards.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # else Ray warns
    with ExitStack() as cleanup:
        family = Family()  # it stays empty on a Ray that we did not start
        cleanup.callback(family.end)  # Ray waits a second for its servers, and not for the rest
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            if address in (None, "local"):
                _start_local(cpus, family)
            else:
                ray.init(address, logging_level=logging.ERROR)
        cleanup.callback(family.find_descendants)
        yield family


@contextmanager
def ray_collector(
    envs: list[Any], address: str | None, options: dict[str, Any], inner: dict[str, Any]
) -> Iterator[Any]:
    """A ``RayCollector`` with a worker for each of ``envs``."""
    with running_ray(len(envs), address) as family, ExitStack() as cleanup:
        cpus = ray.cluster_resources().get("CPU", 0)
        if cpus < len(envs):  # Ray would wait for ever
            raise InputError(f"workers={len(envs)} needs as many CPUs, and Ray has {cpus:g}.")
        collector = RayCollector(
            envs,
            sync=True,
            collector_kwargs=[dict(inner) for _ in envs],
            remote_configs={"num_cpus": 1, "num_gpus": 0},
            ray_init_config={},
            **options,
        )
        cleanup.callback(collector.shutdown)  # which kills the workers with their envs open
        cleanup.callback(family.find_descendants)
        yield collector
        closed = [own.shutdown.remote() for own in collector.remote_collectors]
        ray.wait(closed, num_returns=len(closed), timeout=SECONDS_TO_CLOSE)


def _start_local(cpus: int, family: Family) -> None:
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
    started: Any = worker._global_node
    for _, process in started.live_processes():
        family.add(process.pid)
