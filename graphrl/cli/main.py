"""Argument parsing. It imports no torch, so that help is instant."""

from __future__ import annotations

import argparse
import csv
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from graphrl import __version__
from graphrl.errors import InputError, printable

_SELF_EXPLANATORY = (InputError, OSError, ImportError, FloatingPointError)

_HOW_TO_PLAY = "take the best action, or sample one (as the policy validated best)"


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="graphrl", description="Train and evaluate GNN policies.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        """``function`` runs the command. It is ``module:name`` in this folder."""
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(function=function)
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub

    def add_run_to_open(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("run", type=Path, metavar="DIR", help="a run folder")
        sub.add_argument("--checkpoint", choices=["best", "last"], default="best")
        sub.add_argument("--trust", action="store_true", help="import the code that is named")

    def add_run_to_play(sub: argparse.ArgumentParser) -> None:
        add_run_to_open(sub)
        sub.add_argument("--seed", type=int, default=1_000_000, help="seeds episodes and sampling")

    def add_run_to_make(sub: argparse.ArgumentParser, nargs: str) -> None:
        sub.add_argument(
            "inputs",
            nargs=nargs,
            metavar="NAME|FILE.yaml|key=value",
            help="a config (see `graphrl list`), then changes such as algorithm.lr=1e-3",
        )
        sub.add_argument("--out", type=Path, metavar="DIR", help="the run folder (runs/NAME)")
        sub.add_argument("--overwrite", action="store_true", help="replace a run that is in DIR")
        sub.add_argument("--trust", action="store_true", help="import the code that is named")

    train = command("train", "train:run", "Train a policy from a config.")
    add_run_to_make(train, "*")
    train.add_argument("--resume", type=Path, metavar="DIR", help="go on with the run in DIR")
    train.add_argument(
        "--seeds", type=_seeds, metavar="0,1,2", help="train once with each, into DIR/seed_N"
    )

    federate = command(
        "federate", "train:federated", "Train with a local Flower server and clients."
    )
    add_run_to_make(federate, "+")
    federate.add_argument(
        "--client",
        action="append",
        metavar="'key=value ...'",
        help="add a client, with its changes to the env (two unchanged clients by default)",
    )
    federate.add_argument("--rounds", type=int, default=10, help="how often weights are averaged")
    federate.add_argument(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="how long to wait for the clients to connect, and for their answers in a round",
    )

    evaluate = command("eval", "evaluate:run", "Evaluate a run, on files or on new episodes.")
    add_run_to_play(evaluate)
    evaluate.add_argument(
        "inputs",
        nargs="*",
        metavar="FILE|key=value",
        help="files or folders of instances, or changes to the env such as env_args.nodes=500",
    )
    budget = evaluate.add_mutually_exclusive_group()
    budget.add_argument("--greedy", action=argparse.BooleanOptionalAction, help=_HOW_TO_PLAY)
    budget.add_argument("--samples", type=int, metavar="K", help="also sample each file K times")
    budget.add_argument("--seconds", type=float, metavar="S", help="search each file for this long")
    budget.add_argument(
        "--beam", type=int, metavar="K", help="a beam search of width K for each file"
    )
    evaluate.add_argument(
        "--no-baseline",
        action="store_true",
        default=None,
        help="leave the env's baseline out of the search, to measure the policy alone",
    )
    evaluate.add_argument(
        "--best", type=Path, metavar="FILE.csv", help="show the gap to these best known values"
    )
    evaluate.add_argument(
        "--columns",
        type=_columns,
        metavar="FROM,TO[,WEIGHT]",
        help="the columns of a table of edges, by title or by number from 1",
    )
    evaluate.add_argument(
        "--format",
        metavar="NAME",
        help="the format of graph files, where their suffix does not name it",
    )
    evaluate.add_argument("--name", help="one instance of a file that holds several")
    evaluate.add_argument("--episodes", type=int, default=20, help="how many to play without files")
    evaluate.add_argument(
        "--max-steps",
        type=int,
        metavar="N",
        help="cut an episode off after N steps (the env's own limit, or else 10,000)",
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object a line")
    evaluate.add_argument(
        "--render",
        type=Path,
        metavar="FILE",
        help="save a GIF of an episode, or a picture of a file's solution",
    )

    collect = command("collect", "runs:collect", "Write a run's steps to a rollout file.")
    add_run_to_play(collect)
    collect.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the env")
    collect.add_argument("--out", type=Path, required=True, metavar="FILE", help="the rollout file")
    collect.add_argument("--frames", type=int, default=1000, help="how many steps, at least")
    collect.add_argument("--greedy", action="store_true", help="take the best action, not a sample")
    existing = collect.add_mutually_exclusive_group()
    existing.add_argument("--append", action="store_true", help="add to FILE")
    existing.add_argument("--overwrite", action="store_true", help="replace FILE")

    export = command("export", "runs:export_policy", "Write a run's policy as an ONNX model.")
    add_run_to_open(export)
    export.add_argument("--greedy", action=argparse.BooleanOptionalAction, help=_HOW_TO_PLAY)
    export.add_argument("--out", type=Path, metavar="FILE", help="the model (DIR/policy.onnx)")
    export.add_argument("--overwrite", action="store_true", help="replace FILE")

    plot = command("plot", "runs:plot", "Draw learning curves, with a band over seeds.")
    plot.add_argument(
        "runs", type=Path, nargs="+", metavar="DIR", help="run folders, or folders of seeds"
    )
    plot.add_argument("--metric", action="append", metavar="NAME", help="a panel (the returns)")
    plot.add_argument("--out", type=Path, default="curves.png", metavar="FILE", help="(curves.png)")

    command("list", "output:list_configs", "List the shipped configs.")
    return parser, dict(commands.choices)


def _columns(text: str) -> tuple[int | str, ...]:
    names = next(csv.reader([text], skipinitialspace=True))
    return tuple(int(name) if name.isdecimal() else name for name in names)


def _seeds(text: str) -> list[int]:
    seeds = [seed.strip() for seed in text.split(",")]
    if not all(seed.isdecimal() for seed in seeds) or len(set(map(int, seeds))) < len(seeds):
        raise argparse.ArgumentTypeError(f"expected different seeds such as 0,1,2, got {text!r}")
    return list(map(int, seeds))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help, the version or an error, and exits
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
    try:
        pkgutil.resolve_name(f"graphrl.cli.{arguments.function}")(arguments)
    except KeyboardInterrupt:
        print("graphrl: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `graphrl eval ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        # The message may hold a name from a folder, a file or a run.
        lines = f"graphrl: error: {_describe(error)}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str:
    message = str(error)
    for note in getattr(error, "__notes__", ()):
        message = f"{message.removesuffix('.')}. {note}"
    if isinstance(error, _SELF_EXPLANATORY):
        return message
    return f"{type(error).__name__}: {message} (--traceback shows more.)"
