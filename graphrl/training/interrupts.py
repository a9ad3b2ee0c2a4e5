"""Put off Ctrl-C and SIGTERM until the run is saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


def _leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and acts on one at the end. A second acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received:
            _leave(number)
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    # What the host program ignores, as nohup-like launchers do, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        _leave(received[0])
