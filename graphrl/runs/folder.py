"""A run folder: its lock, its config, and metrics whose curves go on when the run is resumed."""

from __future__ import annotations

import csv
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import filelock
import yaml
from torchrl.record.loggers import CSVLogger, WandbLogger

from graphrl.errors import InputError
from graphrl.storage.files import replacing

Metrics = dict[str, list[tuple[int, float]]]

CONFIG = "config.yaml"
CONFIG_VERSION = 4
MARK = "# A graphrl run, format version "
"""How the config of a run begins."""
_LOCK = ".lock"
EXPORTED = "policy.onnx"
"""Where ``graphrl export`` puts a run's model by default."""
_SCALARS = Path("metrics", "scalars")
_QUOTED = "quoted/"
_UNFIT_FOR_A_PATH = re.compile(r'(^|/)\.{0,2}(/|$)|\.csv/|[\x00-\x1f\\<>:"|?*]')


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


def has_checkpoint(path: Path) -> bool:
    return (path / "last.safetensors").exists() or (path / "best.safetensors").exists()


def begin_run(path: Path, config: dict[str, object]) -> None:
    """Write a new run's config, and delete what came from an earlier run's weights."""
    _remove(path / "metrics", path / EXPORTED)
    write_config(path, config)


def _remove(*entries: Path) -> None:
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def require_run(path: Path) -> None:
    if not (path / CONFIG).is_file():
        inside = min(path.glob(f"*/{CONFIG}"), default=None)
        hint = "" if inside is None else f" Name one of the runs in it, such as {inside.parent}."
        raise FileNotFoundError(f"{path} is not a run folder: it has no {CONFIG}.{hint}")


def _file_stem(name: str) -> str:
    """A metric may have any name. One that is no plain relative path is quoted as in a URL."""
    return _QUOTED + quote(name, safe="") if _UNFIT_FOR_A_PATH.search(name) else name


def _metric_files(path: Path) -> dict[str, Path]:
    files = {}
    for file in sorted((path / _SCALARS).rglob("*.csv")):
        stem = file.relative_to(path / _SCALARS).as_posix().removesuffix(".csv")
        files[unquote(stem.removeprefix(_QUOTED)) if stem.startswith(_QUOTED) else stem] = file
    return files


def read_metrics(path: Path) -> Metrics:
    require_run(path)
    metrics = {}
    for name, file in _metric_files(path).items():
        try:
            # A run that was killed may have left half a line.
            lines = file.read_text(encoding="utf-8").split("\n")[:-1]
            metrics[name] = [(int(frames), float(value)) for frames, value in csv.reader(lines)]
        except (ValueError, csv.Error):
            raise InputError(f"{file} is corrupt: each line must be 'frames,value'.") from None
    return metrics


class Log:
    """Metrics in memory and, for a run folder, in TorchRL's CSV logger and one other.

    Opening it writes the run's config, and drops all results after ``frames``. A new run in the
    folder of an earlier one changes nothing there until :meth:`take_over_folder`.
    """

    def __init__(
        self, logger: str, out: Path | None, config: dict[str, object], frames: int
    ) -> None:
        self.metrics: Metrics = {}
        self._logger, self._config, self._frames = logger, config, frames
        self._csv: CSVLogger | None = None
        self._wandb: WandbLogger | None = None
        self._tensorboard: Any = None
        self._unopened = out
        self._unwritten: list[tuple[int, Mapping[str, float]]] = []
        if out is not None and (frames or not has_checkpoint(out)):
            self.take_over_folder()

    @property
    def is_waiting(self) -> bool:
        """Whether the folder still holds an earlier run."""
        return self._unopened is not None

    def take_over_folder(self) -> None:
        """Call this once the folder has a checkpoint of this run. Further calls do nothing."""
        out, self._unopened = self._unopened, None
        if out is None:
            return
        _remove(*_scraps(out))
        if self._frames:
            write_config(out, self._config)
            self.metrics |= _rewind(out, self._frames)
        else:
            begin_run(out, self._config)
        self._csv = CSVLogger("metrics", str(out))
        if self._logger == "wandb":
            self._wandb = _open_wandb(out, self._config)
        if self._logger == "tensorboard":
            # TorchRL's logger cannot hide the rows after the checkpoint.
            from torch.utils.tensorboard import SummaryWriter

            earlier = _newest(out, "metrics/**/events.out.tfevents.*")  # the run may be renamed
            folder = out / "metrics" / out.name if earlier is None else earlier.parent
            self._tensorboard = SummaryWriter(str(folder), purge_step=self._frames + 1)
        for row in self._unwritten:
            self._send(*row)

    def write(self, frames: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.metrics.setdefault(name, []).append((frames, value))
        if self.is_waiting:
            self._unwritten.append((frames, values))
        else:
            self._send(frames, values)

    def _send(self, frames: int, values: Mapping[str, float]) -> None:
        if self._csv is not None:
            self._csv.log_metrics({_file_stem(name): values[name] for name in values}, step=frames)
        if self._wandb is not None:
            self._wandb.log_metrics(dict(values), step=frames)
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


def _rewind(path: Path, frames: int) -> Metrics:
    """Drop the rows after ``frames``, and return the metrics that stay."""
    kept, files = {}, _metric_files(path)
    for name, rows in read_metrics(path).items():
        kept[name] = [row for row in rows if row[0] <= frames]
        with replacing(files[name]) as scratch:
            scratch.write_text("".join(f"{at},{value}\n" for at, value in kept[name]))
        os.renames(files[name], path / _SCALARS / f"{_file_stem(name)}.csv")  # where it goes on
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
