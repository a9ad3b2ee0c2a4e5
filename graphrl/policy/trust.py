"""Skip the checks of steps that have passed them before. On a GPU, each waits for the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_trusted = ContextVar("trusted", default=False)


@contextmanager
def trusted_steps() -> Iterator[None]:
    """Within this block, networks get only steps that one of them has read before."""
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


def must_check() -> bool:
    return not _trusted.get()
