"""Write a run's metrics, so that a resumed run goes on with the same curves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl.record.loggers import CSVLogger, WandbLogger

from graphrl.runs.folder import Metrics

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Log:
    """Metrics in memory and, for a run folder, in TorchRL's CSV logger and one other.

    ``earlier`` are the rows up to the checkpoint that a resumed run goes on from.
    """

    def __init__(
        self, name: str, out: Path | None, config: dict[str, Any], earlier: Metrics
    ) -> None:
        self.metrics = earlier
        self._csv = None if out is None else CSVLogger("metrics", str(out))
        self._wandb = self._tensorboard = None
        if out is not None and name == "wandb":
            self._wandb = _open_wandb(out, config)
        if out is not None and name == "tensorboard":
            frames = max((rows[-1][0] for rows in earlier.values()), default=0)
            self._tensorboard = _open_tensorboard(out, frames)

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


def _open_wandb(out: Path, config: dict[str, Any]) -> WandbLogger:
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


def _open_tensorboard(out: Path, frames: int) -> SummaryWriter:
    """A writer that hides the rows after ``frames``, which TorchRL's logger cannot do."""
    from torch.utils.tensorboard import SummaryWriter

    earlier = _newest(out, "metrics/**/events.out.tfevents.*")  # the run may have been renamed
    folder = out / "metrics" / out.name if earlier is None else earlier.parent
    return SummaryWriter(str(folder), purge_step=frames + 1)


def _newest(out: Path, pattern: str) -> Path | None:
    return max(out.glob(pattern), key=lambda file: file.stat().st_mtime, default=None)
