"""The files that a caller names, and the instances in them."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphrl.envs.protocol import Instance, Problem


def read_files_among(
    items: Iterable[Instance], problem: Problem
) -> tuple[list[Instance], dict[int, Path]]:
    """``items`` with each path replaced by its instances, and the files of those by place."""
    read: list[Instance] = []
    files = {}
    for item in items:
        if not isinstance(item, str | os.PathLike):
            read.append(item)
            continue
        for file in list_files([item]):
            files[len(read)] = file
            read.append(read_file_instance(problem, file))
    return read, files


def read_file_instance(problem: Problem, file: Path, **options: object) -> Instance:
    with noting_instance(file):
        return problem.read_instance(file, **options)


def list_files(names: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files as they are, and those of a folder or a pattern such as ``*.txt`` in name order."""
    files = []
    for path in (Path(name).expanduser() for name in names):
        if path.exists() and not path.is_dir():
            files.append(path)
            continue
        pattern = os.path.join(glob.escape(str(path)), "*") if path.is_dir() else str(path)
        found = [Path(name) for name in sorted(glob.glob(pattern)) if not os.path.isdir(name)]
        if not found:
            raise FileNotFoundError(f"There is no file {'in ' if path.is_dir() else ''}{path}.")
        files += found
    return files


@contextmanager
def noting_instance(name: object) -> Iterator[None]:
    """Say which instance an error is about, unless it says so itself."""
    try:
        yield
    except Exception as error:
        if str(name) not in str(error):
            error.add_note(f"The instance is {name}.")
        raise
