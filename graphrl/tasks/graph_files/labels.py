"""A table's labels: ints or text, unless one shows that the file was misread."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Hashable

from graphrl.tasks.graph_files.dialect import SPREADSHEET_ERROR
from graphrl.tasks.text import as_number

_WHOLE = re.compile(r"(0|[1-9][0-9]{0,17})(\.0)?")
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
_NO_NODE = {"na", "n/a", "nan", "null", "none", "inf", "-", "total", "sum"}
_SYNTAX = {
    "several numbers": re.compile(r"-?[\d.]+([\s|;,]+-?[\d.]+)+"),
    "a separator": re.compile(r"[-<>|=:\N{RIGHTWARDS ARROW}]+"),
    "a key, as in YAML or an adjacency list": re.compile(r".*:|\S+ ?: .*"),
    "a label and a comment": re.compile(r".*\s#\D.*"),
    "half of a bracket": re.compile(r"[(\[{][^)\]}]*|[^(\[{]*[)\]}]"),
}

Blame = Callable[[str, str], ValueError]
"""Makes the error for a label and its fault, with the line where the label first appears."""


def convert(cells: list[str], has_header: bool, blame: Blame) -> list[Hashable]:
    """Ints if every label is one as written, so that '007' and '7' stay two nodes. Else text."""
    words = [cell for cell in cells if not _WHOLE.fullmatch(cell)]
    if not words:
        return [int(cell.removesuffix(".0")) for cell in cells]
    if len(words) < len(cells) and all(word.lower().rstrip(":") in _NO_NODE for word in words):
        raise blame(words[0], "stands among numbers, so it looks like a gap or a total")
    for word in words:
        if SPREADSHEET_ERROR.fullmatch(word):
            raise blame(word, "is a spreadsheet's error")
        if _ROUNDED.fullmatch(word):
            raise blame(word, "is an id that a spreadsheet has rounded. Export the ids as text")
    if not has_header:
        for word in words:
            for meaning, pattern in _SYNTAX.items():
                if pattern.fullmatch(word):
                    raise blame(
                        word,
                        f"looks like {meaning}. Write two labels a line, parted by a space, a tab, "
                        "a comma or a semicolon. If it is a label, add a header 'source,target'",
                    )
    _refuse_two_spellings(cells, blame)
    return list(cells)


def _refuse_two_spellings(cells: list[str], blame: Blame) -> None:
    """Such as 2 and 2.0, or an accent as part of a letter and after it."""
    seen: dict[float | str, str] = {}
    for cell in cells:
        value = as_number(cell)
        if value is not None and value.is_integer():
            other = seen.setdefault(value, cell)
            alike = not re.fullmatch(r"[0-9eE-]+", other + cell)  # 007 and 1e3 may be codes
        else:
            other, alike = seen.setdefault(unicodedata.normalize("NFC", cell), cell), True
        if alike and other != cell:
            raise blame(cell, f"and {other!r} could be one node or two. Spell them alike")
