"""Read a user's text file, up to a limit on its size."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

from graphrl.errors import InputError

MAX_BYTES = 2**28
"""This stops a small gzip file from asking for all memory."""


def read_bytes(path: Path) -> bytes:
    """The content of a file, unzipped if its name ends in ``.gz``."""
    path, content = path.expanduser(), bytearray()
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            while len(content) <= MAX_BYTES and (chunk := file.read(2**20)):
                content += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes.")
    return bytes(content)


def suffix_of(file: Path) -> str:
    """In lower case, and under any ``.gz``. The end of a name such as ``DSJC125.1`` is none."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix[1:2].isalpha() else ""


def decode(path: Path, content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return text


def read_text(path: Path) -> str:
    return decode(path, read_bytes(path))
