"""Collection on Ray."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from graphrl.extras import needs


@contextmanager
def ray_collector(
    envs: list[Any], address: str | None, options: dict[str, Any], inner: dict[str, Any]
) -> Iterator[Any]:
    """A ``RayCollector`` on the cluster at ``address``, on a running Ray, or on a new local one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # else Ray warns
    if address is None:  # despite its name, this keeps Ray on loopback on any system
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with needs("ray"):
        import ray
    from torchrl.collectors.distributed import RayCollector

    with ExitStack() as cleanup:
        if not ray.is_initialized():
            local: dict[str, Any] = {"num_cpus": len(envs), "include_dashboard": False}
            ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
            cleanup.callback(ray.shutdown)
        cpus = ray.cluster_resources().get("CPU", 0)
        if cpus < len(envs):  # Ray would wait for ever
            raise ValueError(f"workers={len(envs)} needs as many CPUs, and Ray has {cpus:g}.")
        collector = RayCollector(
            envs,
            sync=True,
            collector_kwargs=[dict(inner) for _ in envs],
            remote_configs={"num_cpus": 1, "scheduling_strategy": "SPREAD"},
            ray_init_config={},
            **options,
        )
        cleanup.callback(collector.shutdown)
        yield collector
