"""Take a run folder for writing, and read its metrics."""

from __future__ import annotations

import csv
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from graphrl.errors import InputError
from graphrl.storage.files import replacing

Metrics = dict[str, list[tuple[int, float]]]

CONFIG = "config.yaml"
CONFIG_VERSION = 2
MARK = "# A graphrl run, format version "
"""How the config of a run begins."""
_LOCK = ".lock"
_RESULTS = ("last.safetensors", "best.safetensors", "metrics")


def _is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / CONFIG).read_bytes().startswith(MARK.encode())


@contextmanager
def lock_run(path: Path, *, overwrite: bool, resume: bool) -> Iterator[None]:
    """Be the only trainer of ``path``. Nothing in it changes yet."""
    if path.exists() and not _is_run(path):
        if not path.is_dir() or {*path.iterdir()} - {path / _LOCK, *_scraps(path)}:
            raise FileExistsError(f"{path} exists and is not a run. Choose another folder.")
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK)
    try:
        lock.acquire(timeout=1)  # the workers of a killed trainer hold it for a moment
    except filelock.Timeout:
        raise BlockingIOError(f"Another trainer is writing to {path}.") from None
    try:
        if _is_run(path) and not (overwrite or resume):
            raise FileExistsError(
                f"{path} already holds a run. Choose another folder, continue the run with "
                "--resume (resume=True), or replace it with --overwrite (overwrite=True)."
            )
        yield
    finally:
        lock.release()


def _scraps(path: Path) -> list[Path]:
    """What a killed save leaves."""
    return [*path.glob(".*.tmp"), *path.glob(".tmp??????"), *path.glob("metrics/**/.*.tmp")]


def begin(path: Path, config: dict[str, Any], frames: int) -> Metrics:
    """Write the config, and drop all results after ``frames``. Returns the metrics that stay."""
    remove(*_scraps(path))
    if not frames:
        remove(*(path / name for name in _RESULTS))
    write_config(path, config)
    kept = {}
    for name, rows in read_metrics(path).items():
        kept[name] = [row for row in rows if row[0] <= frames]
        with replacing(path / "metrics" / "scalars" / f"{name}.csv") as scratch:
            scratch.write_text("".join(f"{at},{value}\n" for at, value in kept[name]))
    return {name: rows for name, rows in kept.items() if rows}


def write_config(path: Path, config: dict[str, Any]) -> None:
    with replacing(path / CONFIG) as scratch:
        text = yaml.safe_dump(config, sort_keys=False)
        scratch.write_text(f"{MARK}{CONFIG_VERSION}.\n{text}", encoding="utf-8")


def remove(*entries: Path) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def require_run(path: Path) -> None:
    if not (path / CONFIG).is_file():
        raise FileNotFoundError(f"{path} is not a run folder: it has no {CONFIG}.")


def read_metrics(path: Path) -> Metrics:
    require_run(path)
    folder, metrics = path / "metrics" / "scalars", {}
    for file in sorted(folder.rglob("*.csv")):
        try:
            # A run that was killed may have left half a line.
            lines = file.read_text(encoding="utf-8").split("\n")[:-1]
            rows = [(int(frames), float(value)) for frames, value in csv.reader(lines)]
        except (ValueError, csv.Error):
            raise InputError(f"{file} is corrupt: each line must be 'frames,value'.") from None
        metrics[file.relative_to(folder).as_posix().removesuffix(".csv")] = rows
    return metrics
