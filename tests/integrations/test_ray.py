"""Each test runs a real Ray on loopback, from a process of its own."""

import ipaddress
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import graphrl as gr
from tests.faulty import noted, train

ROOT = str(Path(__file__).parents[2])
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def in_own_process(function, folder):
    code = f"import sys, pathlib, {__name__} as t; t.{function.__name__}(pathlib.Path(sys.argv[1]))"
    settings = os.environ | QUIET | {"PYTHONPATH": ROOT}
    subprocess.run([sys.executable, "-c", code, folder], check=True, env=settings, timeout=240)


def local_ray(folder):
    started = set()

    def inspect(*_):
        started.update(psutil.Process().children(recursive=True))
        for socket in (c for p in started if p.is_running() for c in p.net_connections()):
            host = ipaddress.ip_address(socket.laddr.ip)
            assert (
                socket.status != "LISTEN"
                or (getattr(host, "ipv4_mapped", None) or host).is_loopback
            )

    run = train(notes=folder / "notes", workers=2, backend="ray", callback=inspect)
    assert run.metrics["train/return"][-1][1] > 0.9
    assert len({draw for *_, draw in noted(folder / "notes")}) == 8
    deadline = time.monotonic() + 20
    while any(p.is_running() and p.status() != "zombie" for p in started):
        assert time.monotonic() < deadline
        time.sleep(0.2)


def two_nodes(folder):
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        second = cluster.add_node(**small)
        options = {"out": folder / "run", "backend": "ray", "address": cluster.address}

        def kill(frames, metrics):
            if frames == 384:
                cluster.remove_node(second, allow_graceful=False)

        with pytest.raises(ChildProcessError, match="A worker died"):
            train(notes=folder / "notes", workers=2, callback=kill, **options)
        assert len({parent for _, parent, _ in noted(folder / "notes")}) == 2
        assert gr.load_run(folder / "run", checkpoint="last").frames >= 128
        run = train(workers=1, resume=True, **options)
        assert [frames for frames, _ in run.metrics["seconds"]] == list(range(128, 1025, 128))
    finally:
        cluster.shutdown()


def test_a_local_ray_learns_on_loopback_and_leaves_no_process(tmp_path):
    in_own_process(local_ray, tmp_path)


def test_two_nodes_collect_and_losing_one_loses_no_checkpoint(tmp_path):
    in_own_process(two_nodes, tmp_path)
