"""``graphrl plot``."""

from __future__ import annotations

from argparse import Namespace

from graphrl.errors import InputError
from graphrl.plots.charts import curves, picture_path
from graphrl.runs.folder import read_metrics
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
    curves(runs, names).savefig(out)
    print(f"Wrote {out}.")
