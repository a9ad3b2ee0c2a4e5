"""How the lines of a table are split into cells."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from graphrl.tasks.text import COMMENT_MARKS, DECIMAL_COMMA, Line, as_number

ATTRIBUTES = re.compile(r"\s(\{['}].*)")  # NetworkX ends an edge with a dict
SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NAME|NULL|NUM|REF|VALUE)[!?])")

_GAP = re.compile(r"[\s,;]+")
_COMMA_IN_WEIGHT = re.compile(r"[^\s,]+\s+[^\s,]+\s+-?\d+,\d+")


@dataclass(frozen=True)
class Dialect:
    """A table's separator, and what ``#`` means in it: among text labels it may be part of one."""

    path: Path
    delimiter: str
    indented: bool
    text_labels: bool = True
    has_header: bool = False

    @classmethod
    def of(cls, path: Path, sample: list[tuple[int, str]]) -> Dialect:
        """Takes the mark that most lines hold, since a label may hold another. Else a space."""
        bare = [ATTRIBUTES.sub("", line) for _, line in sample]
        bare = [re.sub(r'"[^"]*"|\s#\s.*', "x", line).strip() for line in bare]
        counts = {mark: sum(mark in line for line in bare) for mark in "\t;,"}
        mark = max(counts, key=counts.__getitem__)
        marked = [place for place, line in enumerate(bare) if mark in line]
        if mark == "," and marked and all(_COMMA_IN_WEIGHT.fullmatch(bare[i]) for i in marked):
            line = Line(path, *sample[marked[0]], [])
            raise line.error(f"the weight has a comma. {DECIMAL_COMMA}")
        indented = all(line.startswith("\t") for _, line in sample)
        return cls(path, mark if marked else " ", indented or not marked)

    def is_comment(self, number: int, text: str) -> bool:
        if not text.lstrip().startswith(COMMENT_MARKS) or SPREADSHEET_ERROR.match(text):
            return False
        could_be_row = self.delimiter in text and not re.match(r"\s*[#%/]+ ", text)
        if self.delimiter == " " or not could_be_row:
            return True
        if not self.text_labels and not self.has_header:
            return True
        if not self.text_labels and _are_numbers(text.lstrip("#%/\t")):
            return True  # an edge that was commented out
        if self.text_labels and self.has_header:
            return False
        raise Line(self.path, number, text, []).error(
            "this could be a comment or an edge. Put a space after the mark of a comment, and "
            "quote a label that starts with a mark."
        )

    def split(self, number: int, text: str) -> Line:
        line = Line(self.path, number, text, [])
        if self.indented:
            text = text.strip()
        if "{" in text:
            text = ATTRIBUTES.sub("", text)
        if "#" in text:
            text = self._without_comment(line, text)
        if self.delimiter == " " and '"' not in text:
            line.fields = text.split()
            return line
        cells = self._quoted_cells(line, text) if '"' in text else text.split(self.delimiter)
        line.fields = [cell.strip() for cell in cells]
        while line.fields and not line.fields[-1]:  # spreadsheets pad short rows
            line.fields.pop()
        if len(line.fields) == 1 and '"' not in text and _are_numbers(line.fields[0]):
            line.fields = _GAP.split(line.fields[0])  # numbers may be parted in any way
        return line

    def _quoted_cells(self, line: Line, text: str) -> list[str]:
        reader = csv.reader([text], delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            return next(reader)
        except csv.Error as error:
            raise line.error(f"{error}. Check the quotes: a cell must end on its line.") from None

    def _without_comment(self, line: Line, text: str) -> str:
        for mark in re.finditer(r"\s#", text):
            before, after = text[: mark.start()].rstrip(), text[mark.end() :]
            if before.count('"') % 2:
                continue
            if _are_numbers(before):
                return before
            spaced = not after[:1].strip()
            if self.delimiter == " ":
                if not spaced and len(before.split()) == 1:
                    raise line.error("# could start a comment or a label. Quote such a label.")
                return before
            if spaced and self.delimiter in before:
                if self.has_header:
                    raise line.error("# could start a comment. Remove it, or quote its cell.")
                return before
        return text


def _are_numbers(text: str) -> bool:
    return all(as_number(part) is not None for part in _GAP.split(text.strip()))
