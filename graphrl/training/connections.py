"""How learners meet: on loopback if we started them, and else through torchrun's store."""

from __future__ import annotations

import atexit
import socket
import time
import uuid
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
from torch import distributed

from graphrl.algorithms.peers import Peers

# The others wait while learner 0 validates. A dead one is noticed by its closed connection.
_PATIENCE = timedelta(days=1)
# A machine that vanishes closes nothing, so the kernel gives up after two minutes of silence.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 60,
    "TCP_KEEPALIVE": 60,  # macOS's name for it
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 6,
    "TCP_USER_TIMEOUT": 120_000,  # in ms, for data that is under way
}


def connect_on_loopback(meeting: Path, rank: int, count: int) -> Peers:
    """They meet in a file, as torch's own store would listen on every interface."""
    gloo: Any = distributed.ProcessGroupGloo  # its stubs lack the options
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _PATIENCE
    return Peers(gloo(distributed.FileStore(str(meeting), count), rank, count, options))


def connect_launched(cleanup: ExitStack) -> Peers:
    """Link the processes of ``torchrun``, or those of the user's own process group."""
    if not distributed.is_initialized():
        store, rank, count = next(distributed.rendezvous("env://"))
        store = unused_part(store, rank, count)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)
        atexit.register(_leave_launched)
    before = _connections()
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    assert isinstance(group, distributed.ProcessGroup)
    cleanup.callback(distributed.destroy_process_group, group)
    for descriptor, family in _connections() - before:  # gloo has no option for this
        _keep_alive(descriptor, family)
    return cleanup.enter_context(closing(Peers(group)))


def _leave_launched() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def unused_part(store: distributed.Store, rank: int, count: int) -> distributed.Store:
    """The keys under a new prefix, as torchrun's store keeps dead learners' addresses.

    The count of restarts cannot be the prefix, as it differs between machines. So learner 0 draws
    one. Each other learner asks for it under a random key, which holds no earlier attempt's answer.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"graphrl/question/{rank}", token)
        prefix = store.get(f"graphrl/answer/{token}").decode()
        store.add(f"{prefix}/answered", 1)
        return distributed.PrefixStore(prefix, store)
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    while (answered := store.add(f"{token}/answered", 0)) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {answered + 1} of {count} learners came in {timeout}.")
        for other in range(1, count):
            question = store.get(f"graphrl/question/{other}").decode()
            store.set(f"graphrl/answer/{question}", token)
        time.sleep(0.05)
    return distributed.PrefixStore(token, store)


def _connections() -> set[tuple[int, int]]:
    """The descriptor and the address family of each TCP connection of this process."""
    found = psutil.Process().net_connections("tcp")
    return {(link.fd, link.family) for link in found if link.raddr and link.fd >= 0}


def _keep_alive(descriptor: int, family: int) -> None:
    with socket.fromfd(descriptor, family, socket.SOCK_STREAM) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
