"""Pictures, with Matplotlib."""

from graphrl.extras import needs

with needs("plot"):
    import matplotlib  # noqa: F401


def as_text(label: object) -> str:
    """A label that Matplotlib shows as it is: no formula, and not hidden from a legend."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(label))
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
