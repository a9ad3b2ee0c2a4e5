"""``graphrl train``."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from graphrl.cli.output import table
from graphrl.cli.runs import require_trust, require_trusted_algorithm
from graphrl.errors import InputError
from graphrl.runs.config import override, read_config, train_arguments
from graphrl.runs.folder import CONFIG, require_run
from graphrl.runs.loading import Run
from graphrl.runs.names import CUSTOM
from graphrl.training.train import train


def run(arguments: Namespace) -> None:
    if (out := arguments.resume) is not None:
        if arguments.out is not None:
            raise InputError("--resume names the run folder, so it does not go with --out.")
        require_run(out)
        saved = read_config(str(out / CONFIG))
        saved.pop("address", None)  # a cluster can run code here, so only the user names one
        if CUSTOM in [saved.get(key) for key in ("encoder", "heads", "readout", "validation_args")]:
            raise InputError(
                "This run has a custom encoder, head, readout or validation env. Resume it in "
                "Python, with train(resume=True)."
            )
        config = override(saved, arguments.inputs)
        require_trust(config, arguments.trust)
    elif arguments.inputs and (
        "=" not in arguments.inputs[0] or Path(arguments.inputs[0]).exists()
    ):
        name, *overrides = arguments.inputs
        config, out = override(read_config(name), overrides), arguments.out or default_folder(name)
    else:
        raise InputError(
            "Name a config (see `graphrl list`) or a YAML file first, or a run with --resume DIR."
        )
    require_trusted_algorithm(config.get("algorithm"), arguments.trust)
    settings = train_arguments(config)
    settings["resume"] = arguments.resume is not None
    summarize(train(**settings, out=out, overwrite=arguments.overwrite, callback=_log_validation))


def _log_validation(frames: int, metrics: dict[str, float], policy: object) -> None:
    """For a log file, which gets no progress bar."""
    if "validation/return" in metrics and not sys.stderr.isatty():
        print(f"{frames} frames: validation {metrics['validation/return']:.4g}", file=sys.stderr)


def default_folder(config: str) -> Path:
    return Path("runs", Path(config).stem)


def summarize(result: Run) -> None:
    names = sorted(name for name in result.metrics if name.startswith("validation/"))
    names.sort(key=lambda name: name != "validation/return")
    values = [dict(result.metrics[name]) for name in (*names, "seconds")]
    rows = [[frames, *(column.get(frames, "") for column in values)] for frames in values[0]]
    titles = ["frames", *(name.removeprefix("validation/") for name in names), "seconds"]
    console = Console(markup=False, highlight=False)
    if names:
        console.print("Validation:")
    console.print(table(titles, rows if names else rows[-1:]))
    console.print(f"Saved in {result.path}. The best weights are from frame {result.frames}.")
