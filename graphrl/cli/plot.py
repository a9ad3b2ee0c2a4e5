"""``graphrl plot``."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path

from graphrl.errors import InputError
from graphrl.plots.charts import curves, picture_path
from graphrl.runs.folder import Metrics, read_metrics
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import CUSTOM
from graphrl.runs.train_config import INSTANCE_KEYS
from graphrl.settings import require_known


def run(arguments: Namespace) -> None:
    out = picture_path(arguments.out)
    runs = {str(path): read_metrics(path) for path in arguments.runs}
    known = sorted({name for metrics in runs.values() for name in metrics})
    names = arguments.metric or [n for n in ("train/return", "validation/return") if n in known]
    if not names:
        raise InputError(f"No episode has ended yet. Choose a --metric from {known}.")
    for name in names:
        require_known(name, known, "metric")
    curves(_seeds_together(runs), names).savefig(out)
    print(f"Wrote {out}.")


def _seeds_together(runs: dict[str, Metrics]) -> dict[str, list[Metrics]]:
    """The runs that differ only in their seeds, under the name of the first."""
    seeds_by_settings: dict[str, dict[str, int | None]] = {}
    for name in runs:
        settings, seed = _settings_and_seed(Path(name))
        seeds_by_settings.setdefault(settings, {})[name] = seed
    grouped = {}
    for seeds in seeds_by_settings.values():
        # Two runs with one seed must differ in something unrecorded, such as a lambda.
        if 1 < len(seeds) == len(set(seeds.values())):
            grouped[f"{next(iter(seeds))} ({len(seeds)} seeds)"] = [runs[name] for name in seeds]
        else:
            grouped |= {name: [runs[name]] for name in seeds}
    return grouped


def _settings_and_seed(path: Path) -> tuple[str, int | None]:
    """A text that is equal for runs with equal settings, and the seed."""
    if not (path / "best.safetensors").exists():
        return str(path), None
    header = read_checkpoint(path / "best.safetensors", mapped=True).header
    config = dict(header["config"])
    if config.get("init") == CUSTOM:  # nothing says which weights those were
        return str(path), None
    seed = config.pop("seed", None)
    for key in ("progress", *INSTANCE_KEYS):  # the fingerprints stand for the instances
        config.pop(key, None)
    return json.dumps([config, header["schema"], header["fingerprints"]], sort_keys=True), seed
