"""Open W&B and TensorBoard so that a resumed run goes on with the same curves."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl.record.loggers import WandbLogger

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def open_wandb(out: Path, config: dict[str, Any]) -> WandbLogger:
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


def open_tensorboard(out: Path, frames: int) -> SummaryWriter:
    """A writer that hides the rows after ``frames``, which TorchRL's logger cannot do."""
    from torch.utils.tensorboard import SummaryWriter

    earlier = _newest(out, "metrics/**/events.out.tfevents.*")  # the run may have been renamed
    folder = out / "metrics" / out.name if earlier is None else earlier.parent
    return SummaryWriter(str(folder), purge_step=frames + 1)


def _newest(out: Path, pattern: str) -> Path | None:
    return max(out.glob(pattern), key=lambda file: file.stat().st_mtime, default=None)
