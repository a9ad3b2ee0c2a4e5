"""Each test runs a real Ray on loopback, from a process of its own."""

import ipaddress
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

import graphrl as gr
from tests.faulty import alive, noted, survivors, train, train_stubborn

ROOT = str(Path(__file__).parents[2])
MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def in_own_process(function, folder, **settings):
    code = f"import sys, pathlib, {__name__} as t; t.{function.__name__}(pathlib.Path(sys.argv[1]))"
    # Ray's API server asks the cloud providers' metadata addresses where it runs. No test starts
    # that server, and this file would keep it from asking if a fault did.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings |= {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": ROOT}
    inherited = {name: value for name, value in os.environ.items() if name != MULTI_NODE}
    subprocess.run([sys.executable, "-c", code, folder], check=True, env=inherited | settings)


def is_loopback(text):
    host = ipaddress.ip_address(text)
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def local_ray(folder):
    import ray
    from ray._private import ray_constants, services, worker

    def refuse(address):
        raise AssertionError("Ray would listen on the machine's network address.")

    services.node_ip_address_from_perspective = refuse  # before any server starts
    multi_node, started, listening = ray_constants.ENABLE_RAY_CLUSTER, set(), set()

    def inspect(frames, metrics, policy):
        started.update(psutil.Process().children(recursive=True))
        for process in [psutil.Process(), *started]:
            with suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                listening.update(own.laddr.ip for own in sockets if own.status == "LISTEN")
        assert all(is_loopback(node["NodeManagerAddress"]) for node in ray.nodes())
        servers = set(worker._global_node.all_processes)
        assert ray_constants.PROCESS_TYPE_RAYLET in servers
        assert ray_constants.PROCESS_TYPE_DASHBOARD not in servers  # the API server

    train_stubborn(folder, backend="ray", callback=inspect)
    assert not any(alive(process.pid) for process in started)
    assert survivors(folder) == []
    assert len(list(folder.glob("*.closed"))) == 2
    assert listening
    assert all(map(is_loopback, listening))
    # A later run may join a cluster, which must be able to reach this machine.
    assert (ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(MULTI_NODE)) == (multi_node, None)


def two_nodes(folder):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 10**8}
    with patch.object(Node, "start_api_server"):  # which would also report that statistics are off
        cluster = Cluster(initialize_head=True, head_node_args=small)
    try:
        second = cluster.add_node(**small)
        options = {"out": folder / "run", "backend": "ray", "address": cluster.address}

        def kill(frames, metrics, policy):
            if frames == 384:
                cluster.remove_node(second, allow_graceful=False)

        with pytest.raises(ChildProcessError, match="A worker died"):
            train(notes=folder / "notes", workers=2, callback=kill, **options)
        assert len({parent for _, parent, _ in noted(folder / "notes")}) == 2
        assert len({draw for *_, draw in noted(folder / "notes")}) == 8
        assert gr.load_run(folder / "run", checkpoint="last").frames >= 128
        run = train(workers=1, resume=True, **options)
        assert [frames for frames, _ in run.metrics["seconds"]] == list(range(128, 1025, 128))
        assert run.metrics["train/return"][-1][1] > 0.9
    finally:
        cluster.shutdown()


def test_a_ray_that_was_imported_before_stays_on_loopback_and_leaves_no_process(tmp_path):
    in_own_process(local_ray, tmp_path)


def test_two_nodes_learn_and_losing_one_loses_no_checkpoint(tmp_path):
    in_own_process(two_nodes, tmp_path, **{MULTI_NODE: "0"})
