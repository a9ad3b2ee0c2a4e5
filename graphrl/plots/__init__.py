"""Pictures, with Matplotlib."""

from graphrl.errors import needs, printable

with needs("plot"):
    import matplotlib  # noqa: F401


def as_text(label: object) -> str:
    """A label that Matplotlib shows as it is: no formula, and not hidden from a legend."""
    text = printable(label)
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
