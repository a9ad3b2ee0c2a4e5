"""The errors that our own code tells apart. Any other fault raises a built-in class."""


class InputError(ValueError):
    """A flag, a setting or a file is wrong. The message says all, so the CLI shows only that."""


class MissingFieldError(ValueError):
    """A step lacks an entry or a graph field that was asked for."""


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed."""


class LearnerLostError(ChildProcessError):
    """The connection to another learner of a data-parallel run has broken."""
