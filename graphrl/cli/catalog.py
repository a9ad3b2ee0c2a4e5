"""The configs that ship with the package."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console

from graphrl.cli.output import table


def shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def run(arguments: object) -> None:
    rows = [
        [name, path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")]
        for name, path in shipped().items()
    ]
    Console().print(table(["config", "task"], rows))
