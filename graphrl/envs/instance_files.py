"""The files that a caller names, and the instances in them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from graphrl.envs.protocol import Instance, Problem
from graphrl.errors import InputError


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
            for instance in read_file_instances(problem, file).values():
                files[len(read)] = file
                read.append(instance)
    return read, files


def read_file_instances(problem: Problem, file: Path, **options: object) -> Mapping[str, Instance]:
    with noting_instance(file):
        if not (instances := problem.read_instances(file, **options)):
            raise InputError(f"{file} holds no instance.")
    return instances


def list_files(names: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files as they are, and those in a folder or a pattern such as ``**/*.txt`` in name order."""
    files: list[Path] = []
    for path in (Path(name).expanduser() for name in names):
        pattern = os.path.join(glob.escape(str(path)), "*") if path.is_dir() else str(path)
        is_file = path.exists() and not path.is_dir()
        matches = {pattern} if is_file else set(glob.glob(pattern, recursive=True))
        if not (found := sorted(match for match in matches if not os.path.isdir(match))):
            raise FileNotFoundError(f"There is no file {'in ' if path.is_dir() else ''}{path}.")
        files += map(Path, found)
    return files


def short_names(files: Sequence[Path]) -> list[str]:
    """The names without their suffixes, or with them, or the paths: the first that all differ."""
    names = [file.name for file in files]
    stems = [re.sub(r"(?<=.)(\.[a-z]\w*?)?(\.gz)?$", "", name, flags=re.I) for name in names]
    distinct = (choice for choice in (stems, names) if len(set(choice)) == len(set(files)))
    return next(distinct, list(map(str, files)))


@contextmanager
def noting_instance(name: object) -> Iterator[None]:
    """Say which instance an error is about, unless it says so itself."""
    try:
        yield
    except Exception as error:
        if str(name) not in str(error):
            error.add_note(f"The instance is {name}.")
        raise
