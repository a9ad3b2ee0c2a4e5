"""The errors that our own code tells apart, and their wording. Others are built-in classes."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A flag, a setting or a file is wrong. The message says all, so the CLI shows only that."""


class MissingFieldError(ValueError):
    """A step lacks an entry or a graph field that was asked for."""


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed."""


class LearnerLostError(ChildProcessError):
    """The connection to another learner of a data-parallel run has broken."""


class EndlessEpisodeError(InputError):
    """An episode of an env without a step limit did not end."""


class InfeasibleError(InputError):
    """No episode gave a feasible solution."""


class NotLearnedWarning(UserWarning):
    """A run has ended with a policy that is no better than random play, or exceeds its limits."""


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around the import of an optional package, to say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}. In the graphrl checkout, run: "
            f"pip install '.[{extra}]'",
            name=error.name,
        ) from None


def printable(label: object) -> str:
    """A name from a user's file, with its control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(label))
