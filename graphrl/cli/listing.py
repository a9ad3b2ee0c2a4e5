"""``graphrl list``."""

from __future__ import annotations

from rich.console import Console

from graphrl.cli.output import table
from graphrl.runs.catalog import shipped


def run(arguments: object) -> None:
    rows = [
        [name, path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")]
        for name, path in shipped().items()
    ]
    Console().print(table(["config", "task"], rows))
