"""A real Ray runs on loopback, from a process of its own."""

import ipaddress
import multiprocessing
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from graphrl.training.processes import ProcessPool
from tests.training.jobs import divide, wait_until

ROOT = str(Path(__file__).parents[2])
MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def environment_for(folder):
    # Ray's API server asks the cloud providers' metadata addresses where it runs. No test starts
    # that server, and this file would keep it from asking if a fault did.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "PYTHONPATH": ROOT,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's 15, the other tests starve a worker for minutes
    }


def is_loopback(text):
    host = ipaddress.ip_address(text)
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def local_ray(folder):
    os.environ.update(environment_for(folder))
    os.environ.pop(MULTI_NODE, None)
    import ray
    from ray._private import ray_constants, services, worker

    from tests.faulty import alive, train_stubborn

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

    train_stubborn(folder, backend="ray", workers=1, num_envs=1, callback=inspect)
    assert not any(alive(process.pid) for process in started)
    assert [alive(file.stem) for file in folder.glob("*.pid")] == [False] * 2  # worker and helper
    assert len(list(folder.glob("*.closed"))) == 1
    assert listening
    assert all(map(is_loopback, listening))
    # A later run may join a cluster, which must be able to reach this machine.
    assert (ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(MULTI_NODE)) == (multi_node, None)


def two_nodes():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    from graphrl.training.ray import ray_pool

    small = {"num_cpus": 1, "object_store_memory": 10**8}
    with patch.object(Node, "start_api_server"):  # which would also report that statistics are off
        cluster = Cluster(initialize_head=True, head_node_args=small)
    try:
        second = cluster.add_node(**small)
        jobs = [partial(divide, 6), partial(divide, 8)]
        with pytest.raises(ValueError, match="workers=4 needs as many CPUs, and Ray has 2"):
            ExitStack().enter_context(ray_pool(jobs * 2, cluster.address))
        with ray_pool(jobs, cluster.address) as pool:
            pool.start()
            pool.send(0)
            with pytest.raises(ZeroDivisionError, match="In worker 0"):
                pool.receive()
            pool.send(2)
            quotients, nodes = zip(*pool.receive(), strict=True)
            assert (quotients, len(set(nodes))) == ((3, 4), 2)
            cluster.remove_node(second, allow_graceful=False)
            with pytest.raises(ChildProcessError, match="A worker died"):
                wait_until(lambda: pool.send(2) or not pool.receive())  # it outlives its node a bit
    finally:
        cluster.shutdown()


def test_a_ray_that_was_imported_before_stays_on_loopback_and_leaves_no_process(tmp_path):
    process = multiprocessing.Process(target=local_ray, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_pool_spans_two_nodes_and_notices_the_loss_of_one(tmp_path):
    """Ray reads the variable that keeps it on loopback when it is imported."""
    environment = os.environ | environment_for(tmp_path) | {MULTI_NODE: "0"}
    code = f"from {__name__} import two_nodes; two_nodes()"
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


def test_train_hands_its_address_to_the_pool(monkeypatch):
    from tests.faulty import train

    addresses = []

    def local_pool(jobs, address):
        addresses.append(address)
        return ProcessPool(jobs, "worker", method="fork")

    monkeypatch.setattr("graphrl.training.ray.ray_pool", local_pool)
    assert train(frames=128, backend="ray", address="local").frames == 128
    assert addresses == ["local"]
