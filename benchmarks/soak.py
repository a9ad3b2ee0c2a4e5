"""Train a shipped config for some minutes, and print the resident memory of each minute.

python -m benchmarks.soak max_cut 20 [key=value ...]
"""

import sys
import tempfile
import time

import psutil

import graphrl as gr
from graphrl.runs.config import override, read_config, train_arguments

if __name__ == "__main__":
    name, minutes, *changes = sys.argv[1:]
    config = override(read_config(name), ["frames=1e12", *changes])
    started, peaks = time.monotonic(), {}

    def note(frames: int, metrics: dict[str, float], policy: object) -> None:
        minute = int(time.monotonic() - started) // 60
        if minute >= int(minutes):
            print(f"{frames} frames. The most resident MB in each minute: {[*peaks.values()]}")
            sys.exit()
        peaks[minute] = max(peaks.get(minute, 0), psutil.Process().memory_info().rss // 10**6)

    with tempfile.TemporaryDirectory() as folder:
        gr.train(**train_arguments(config), out=folder, callback=note)
