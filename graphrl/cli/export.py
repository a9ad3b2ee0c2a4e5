"""``graphrl export``."""

from __future__ import annotations

from argparse import Namespace

from graphrl.cli.runs import run_loader
from graphrl.inference.onnx.export import export


def run(arguments: Namespace) -> None:
    out = arguments.out or arguments.run / "policy.onnx"
    if out.exists() and not arguments.overwrite:
        raise FileExistsError(f"{out} exists. Pass --overwrite.")
    export(run_loader(arguments)().policy, out)
    print(f"Wrote {out}.")
