"""A Flower server and its clients on this machine, on loopback."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from graphrl.data.files import read_file
from graphrl.training.signals import deferred_signals

APP = Path(__file__).with_name("app")
_HOST = "127.0.0.1"


def federate(
    config: dict[str, Any], clients: list[dict[str, Any]], rounds: int, out: Path, overwrite: bool
) -> None:
    with deferred_signals() as signals, ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        log = cleanup.enter_context((home / "log").open("w"))
        ports = _free_ports(1 + len(clients))
        link = f"{_HOST}:{ports[0]}"
        (home / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{link}"\ninsecure = true\n'
        )
        paths = [os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "FLWR_HOME": str(home),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
            "PYTHONPATH": os.pathsep.join(paths),
            "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // len(clients), 1)),
        }
        started: list[subprocess.Popen[bytes]] = []
        cleanup.callback(_end, started)

        def start(*command: str) -> None:
            options: Any = {"env": environment, "stdout": log, "stderr": log}
            started.append(subprocess.Popen(command, start_new_session=True, **options))

        def wait(ready: Any) -> None:
            while not (signals or ready() or any(p.poll() is not None for p in started)):
                time.sleep(0.2)

        def saved(name: str, settings: dict[str, Any]) -> str:
            (home / name).write_text(yaml.safe_dump(settings), encoding="utf-8")
            return str(home / name)

        start("flower-superlink", "--insecure", f"--host={_HOST}", f"--port={ports[0]}")
        wait(lambda: _listens(ports[0]))
        for number, (own, port) in enumerate(zip(clients, ports[1:], strict=True)):
            node = f"--node-config=config={json.dumps(saved(f'{number}.yaml', own))}"
            place = f"--superlink={link}", f"--host={_HOST}", f"--port={port}"
            start("flower-supernode", "--insecure", *place, node)
        run = {"config": saved("server.yaml", config), "out": str(out.absolute())}
        run |= {"overwrite": overwrite, "clients": len(clients), "rounds": rounds}  # type: ignore[dict-item]
        settings = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in run.items())
        (home / "run.toml").write_text(settings, encoding="utf-8")
        began = time.time()
        start("flwr", "run", str(APP), "--stream", f"--run-config={home / 'run.toml'}")
        wait(lambda: False)
        if not (signals or _finished(out, began)):
            print(*(home / "log").read_text().splitlines()[-40:], sep="\n", file=sys.stderr)
            raise ChildProcessError("The federated run failed. The end of Flower's log is above.")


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
        return [own.getsockname()[1] for own in sockets]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _end(started: list[subprocess.Popen[bytes]]) -> None:
    """End the processes that we started, and theirs."""
    family = []
    for process in started:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                own = psutil.Process(process.pid)
                family += [own, *own.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for process in started:
        process.wait()
