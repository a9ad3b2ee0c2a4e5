"""Interleaved timing."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any
from unittest.mock import patch

import torch


def seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], repeats: int = 9) -> None:
    """Print the median of ``theirs`` over ``ours``, run in turn. Callers warm both up first."""
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(repeats)]
    a, b = (1000 * median(times) for times in zip(*pairs, strict=True))
    ratio = median(second / first for first, second in pairs)
    print(f"{name:<64}{ratio:7.2f}x  ({a:,.2f} ms, {b:,.2f} ms)", flush=True)


def times(count: int, work: Callable[[], Any]) -> Callable[[], None]:
    def repeated() -> None:
        for _ in range(count):
            work()

    return repeated


@contextmanager
def accounts(**targets: list[tuple[Any, str]]) -> Iterator[dict[str, float]]:
    """The seconds spent in some methods. Where calls nest, the inner account gets the time."""
    spent: dict[str, float] = defaultdict(float)
    stack, mark = ["rest"], [time.perf_counter()]

    def book() -> None:
        now = time.perf_counter()
        spent[stack[-1]] += now - mark[0]
        mark[0] = now

    def timed(account: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            book()
            stack.append(account)
            try:
                return function(*args, **kwargs)
            finally:
                book()
                stack.pop()

        return call

    with ExitStack() as patches:
        for account, places in targets.items():
            for owner, name in places:
                patches.enter_context(
                    patch.object(owner, name, timed(account, getattr(owner, name)))
                )
        yield spent
        book()
