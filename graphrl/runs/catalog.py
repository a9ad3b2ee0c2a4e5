"""The configs that ship with the package."""

from __future__ import annotations

from pathlib import Path


def shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
