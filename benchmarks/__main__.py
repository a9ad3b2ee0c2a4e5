"""Run the speed benchmarks, with one thread on each side. Keep the machine idle."""

import argparse
import os

import torch

from benchmarks import (
    batching,
    collection,
    encoder,
    everyday,
    ppo,
    release,
    replay,
    streaming,
    versus_benchmarl,
)

ALL = {
    run.__name__: run
    for run in (
        replay.wraps,  # first, while the heap is small
        batching.batching,
        encoder.encoder,
        encoder.static,
        encoder.products,
        collection.collection,
        ppo.ppo,
        ppo.share,
        batching.growth,
        replay.replay,
        streaming.streaming,
        collection.workers,
        everyday.stepping,
        everyday.control,
        everyday.shares,
        everyday.cart_pole,
        release.release,
        release.defaults,
        ppo.learners,
        versus_benchmarl.benchmarl,
    )
}
ON_GPU = ("batching", "encoder", "static", "growth", "replay")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(ALL)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler is chatty
    torch.set_num_threads(1)
    for name in parser.parse_args().names or ALL:
        for device in ["cpu"] + ["cuda"] * (torch.cuda.is_available() and name in ON_GPU):
            print(f"[{name}, {device}]", flush=True)
            torch.manual_seed(0)
            ALL[name](device)
