"""The errors that our own code tells apart. Any other fault raises a built-in class."""


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed."""
