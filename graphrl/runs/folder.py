"""A run folder: its lock, its config, and metrics whose curves go on when the run is resumed."""

from __future__ import annotations

import csv
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock
import yaml
from torchrl.record.loggers import CSVLogger, WandbLogger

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


def write_config(path: Path, config: dict[str, object]) -> None:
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


class Log:
    """Metrics in memory and, for a run folder, in TorchRL's CSV logger and one other.

    Opening it writes the run's config, and drops all results after ``frames``.
    """

    def __init__(
        self, logger: str, out: Path | None, config: dict[str, object], frames: int
    ) -> None:
        self.metrics = {} if out is None else _rewind(out, config, frames)
        self._csv = None if out is None else CSVLogger("metrics", str(out))
        self._wandb = _open_wandb(out, config) if out and logger == "wandb" else None
        self._tensorboard = None
        if out and logger == "tensorboard":
            # TorchRL's logger cannot hide the rows after the checkpoint.
            from torch.utils.tensorboard import SummaryWriter

            earlier = _newest(out, "metrics/**/events.out.tfevents.*")  # the run may be renamed
            folder = out / "metrics" / out.name if earlier is None else earlier.parent
            self._tensorboard = SummaryWriter(str(folder), purge_step=frames + 1)

    def write(self, frames: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.metrics.setdefault(name, []).append((frames, value))
        for logger in (self._csv, self._wandb):
            if logger is not None:
                logger.log_metrics(dict(values), step=frames)
        if self._tensorboard is not None:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, frames)
            self._tensorboard.flush()  # else a killed run lacks rows that its checkpoint has

    def close(self) -> None:
        if self._csv is not None:
            for file in self._csv.experiment.files.values():
                file.close()
        if self._wandb is not None:
            self._wandb.experiment.finish()
        if self._tensorboard is not None:
            self._tensorboard.close()


def _rewind(path: Path, config: dict[str, object], frames: int) -> Metrics:
    """Returns the metrics that stay."""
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


def _open_wandb(out: Path, config: dict[str, object]) -> WandbLogger:
    """The W&B run whose files are in the run folder, or a new one if there are none."""
    earlier = _newest(out, "metrics/wandb/*run-*/run-*.wandb")
    return WandbLogger(
        out.name,
        save_dir=out / "metrics",
        id=None if earlier is None else earlier.stem.removeprefix("run-"),
        resume="allow",
        config=config,
        log_env_packages=False,  # these would replace the config's own "env"
    )


def _newest(out: Path, pattern: str) -> Path | None:
    return max(out.glob(pattern), key=lambda file: file.stat().st_mtime, default=None)
