"""Names from a user's file, as they are shown."""


def printable(label: object) -> str:
    """The label with its control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(label))
