"""The progress bar of training and of a search."""

from __future__ import annotations

import sys
from typing import Any

from rich.console import Console
from tqdm import tqdm


def progress_bar(shown: bool, **options: Any) -> tqdm[Any]:
    """From 0 to 1. It shows only in a terminal or a notebook, where tqdm's needs no widgets."""
    shown = shown and (sys.stderr.isatty() or Console().is_jupyter)
    layout = "{percentage:3.0f}%|{bar}| {remaining} left{postfix}"
    return tqdm(total=1, bar_format=layout, smoothing=0, miniters=0, disable=not shown, **options)
