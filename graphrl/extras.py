"""Import an optional package, or say how to install it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the package {error.name!r}. In the graphrl checkout, run: "
            f"pip install '.[{extra}]'",
            name=error.name,
        ) from None
