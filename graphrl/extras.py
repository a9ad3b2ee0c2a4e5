"""Import an optional package, or say how to install it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrl.errors import MissingExtraError


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}. In the graphrl checkout, run: "
            f"pip install '.[{extra}]'",
            name=error.name,
        ) from None
