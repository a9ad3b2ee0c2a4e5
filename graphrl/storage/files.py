"""The container of every stored format: a safetensors file with a versioned JSON header."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from graphrl.errors import InputError

StrPath = str | os.PathLike[str]

VERSIONS = {"checkpoint": 7, "rollout": 2, "buffer": 1}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces ``path`` in one step, and only if all went well.

    A link is followed, and the file keeps its permissions.
    """
    path = path.resolve()
    # Not the process id, which threads have in common, and often containers too.
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: Path, kind: str, header: object, tensors: Mapping[str, Tensor]) -> None:
    plain: dict[str, Tensor] = {}
    seen = set()
    for name, tensor in tensors.items():
        plain[name] = tensor.detach().cpu().contiguous()
        if (memory := plain[name].untyped_storage().data_ptr()) in seen:
            plain[name] = plain[name].clone()  # safetensors refuses tensors that share memory
        seen.add(memory)
    text = json.dumps(header)
    metadata = {
        "format": f"graphrl.{kind}",
        "version": str(VERSIONS[kind]),
        "header": text,
        "crc32": _checksum(text, plain),
    }
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(plain, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        scratch.chmod(mode)  # safetensors ignores the umask


def read_file(
    path: Path, kind: str, *, mapped: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors. Writing to them leaves the file alone.

    With ``mapped`` they are memory-mapped, and Windows cannot replace the file while one lives.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or is no {kind} file: {error}") from None
    if metadata.get("format") != f"graphrl.{kind}":
        raise InputError(f"{path} is no graphrl {kind}: its format is {metadata.get('format')!r}.")
    version = metadata.get("version", "")
    if version not in map(str, range(1, VERSIONS[kind] + 1)):
        raise InputError(
            f"{path} has {kind} format version {version}, and this graphrl reads up to "
            f"{VERSIONS[kind]}. Upgrade graphrl."
        )
    if metadata.get("crc32") != _checksum(metadata.get("header", ""), tensors):
        raise InputError(f"{path} is corrupt: its checksum does not match its content.")
    if not mapped:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return json.loads(metadata["header"]), tensors


@contextmanager
def malformed(source: object) -> Iterator[None]:
    """Report errors as a fault of the file: a valid checksum does not make its header sensible."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source} is malformed: {type(error).__name__}: {error}") from None


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def version_of(path: Path) -> int:
    """The format version of a file that :func:`read_file` has accepted."""
    with safe_open(path, "pt") as file:
        return int(file.metadata()["version"])
