"""A Flower server and its clients on this machine, on loopback."""

from __future__ import annotations

import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import yaml

from graphrl.storage.files import read_file
from graphrl.training.processes import ProcessTree, deferred_signals

APP = Path(__file__).with_name("app")
_HOST = "127.0.0.1"


def federate(
    config: dict[str, object],
    clients: list[dict[str, object]],
    rounds: int,
    out: Path,
    overwrite: bool,
    timeout: float,
) -> None:
    out = out.expanduser()
    with deferred_signals() as interrupts, ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        log = cleanup.enter_context((home / "log").open("w"))
        ports = _free_ports(1 + len(clients))
        link = f"{_HOST}:{ports[0]}"
        (home / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{link}"\ninsecure = true\n'
        )
        environment = _environment(home, len(clients))
        started: list[subprocess.Popen[bytes]] = []
        tree = ProcessTree()

        def start(name: str, *arguments: str) -> None:
            command = [str(_program(name)), *arguments]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            started.append(cleanup.enter_context(process))
            tree.add(process.pid)
            cleanup.callback(tree.kill)  # before the process is waited for

        def wait(ready: Callable[[], bool]) -> None:
            while not (interrupts or ready() or any(p.poll() is not None for p in started)):
                tree.find_descendants()
                time.sleep(0.5)

        def saved(name: str, settings: dict[str, object]) -> str:
            (home / name).write_text(yaml.safe_dump(settings), encoding="utf-8")
            return str(home / name)

        start("flower-superlink", "--insecure", f"--host={_HOST}", f"--port={ports[0]}")
        wait(lambda: _listens(ports[0]))
        for number, (client, port) in enumerate(zip(clients, ports[1:], strict=True)):
            file = saved(f"{number}.yaml", client)
            alike = [other.get("instances") == client.get("instances") for other in clients]
            share = f"share={sum(alike[:number])} shares={sum(alike)}"
            node = f"--node-config=config={json.dumps(file)} partition-id={number} {share}"
            place = f"--superlink={link}", f"--host={_HOST}", f"--port={port}"
            start("flower-supernode", "--insecure", *place, node)
        run = {
            "config": saved("server.yaml", config),
            "out": str(out.absolute()),
            "overwrite": overwrite,
            "clients": len(clients),
            "rounds": rounds,
            "timeout": timeout,
        }
        settings = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in run.items())
        (home / "run.toml").write_text(settings, encoding="utf-8")
        began = time.time()
        start("flwr", "run", str(APP), "--stream", f"--run-config={home / 'run.toml'}")
        wait(lambda: False)
        if not (interrupts or _finished(out, began)):
            print(*(home / "log").read_text().splitlines()[-40:], sep="\n", file=sys.stderr)
            raise ChildProcessError("The federated run failed. The end of Flower's log is above.")


def _environment(home: Path, clients: int) -> dict[str, str]:
    """The variables of Flower's processes."""
    paths = [os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])]
    # HTTP and gRPC clients would send even loopback traffic to a proxy. An env may still need it.
    direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    direct = direct if direct == "*" else ",".join(filter(None, [direct, _HOST, "localhost"]))
    return os.environ | {
        **dict.fromkeys(("no_proxy", "NO_PROXY", "no_grpc_proxy"), direct),
        "FLWR_HOME": str(home),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        # Flower starts its own helpers by name.
        "PATH": os.pathsep.join([str(_program("flwr").parent), os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // clients, 1)),
    }


def _program(name: str) -> Path:
    """Where the Flower that we import was installed with its program ``name``."""
    for file in importlib.metadata.files("flwr") or ():
        if file.name in (name, f"{name}.exe"):
            return Path(file.locate()).resolve()
    raise FileNotFoundError(f"The flwr package has no program {name}. Install it again.")


def _finished(out: Path, began: float) -> bool:
    """``flwr run`` exits with 0 even when its app fails."""
    last = out / "last.safetensors"
    if not last.is_file() or last.stat().st_mtime < began:
        return False
    header, _ = read_file(last, "checkpoint")
    return bool(header["frames"] >= header["config"]["frames"])


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
