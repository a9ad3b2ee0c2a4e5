"""The replay storage: speed against size, and memory."""

import gc
from functools import partial

import psutil
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyStackStorage, ReplayBuffer

import graphrl as gr
from benchmarks.graphs import BATCHER, random_steps, require_equal, stock_batch
from benchmarks.timing import race, times


def _episodes(count: int, length: int, device: str) -> list[TensorDictBase]:
    """Each has ``length`` steps over one more graph. The storage sees no two as equal."""
    chains = [BATCHER.pack(random_steps(length + 1, device=device))["graph"] for _ in range(count)]
    return [TensorDict({"graph": c[:-1], ("next", "graph"): c[1:]}, [length]) for c in chains]


def _add(buffer: ReplayBuffer, episodes: list[TensorDictBase], steps: int) -> None:
    for number in range(steps // len(episodes[0])):
        buffer.extend(episodes[number % len(episodes)])


def replay(device: str) -> None:
    episodes = _episodes(8, 250, device)
    small, large = (
        ReplayBuffer(storage=gr.GraphStorage(size, device=device), batch_size=256)
        for size in (10_000, 1_000_000)
    )
    _add(small, episodes, 20_000), _add(large, episodes, 1_250_000)
    # Long enough that both sides pay for their compactions.
    adding = (partial(_add, buffer, episodes, 200_000) for buffer in (small, large))
    race("cost of adding at 1,000,000 steps over 10,000", *adding, 3)
    sampling = [times(50, lambda b=buffer: BATCHER(b.sample())) for buffer in (small, large)]
    race("cost of sampling at 1,000,000 steps over 10,000", *sampling)

    stock = ReplayBuffer(storage=LazyStackStorage(10_000), batch_size=256)
    small.empty(), _add(small, episodes, 10_000)
    stock.extend(BATCHER.unpack(small[:]))
    index = torch.randint(10_000, (256,))
    require_equal(BATCHER(small[index]).data, stock_batch(stock[index]))

    def sample(buffer: ReplayBuffer, collate: object) -> None:
        steps = buffer.sample()
        collate(steps), collate(steps["next"])

    ours, theirs = (
        times(5, partial(sample, small, BATCHER)),
        times(5, partial(sample, stock, stock_batch)),
    )
    race("5 samples of 256 to batches, against LazyStackStorage", ours, theirs)


def wraps(device: str) -> None:
    episodes, size, process = _episodes(8, 250, "cpu"), 100_000, psutil.Process()
    leaves = [
        leaf
        for e in episodes
        for part in (e["graph"], e["next", "graph"][-1:])
        for leaf in part.values()
    ]
    distinct = sum(leaf.concat().nbytes for leaf in leaves) * size / 2000
    _add(ReplayBuffer(storage=gr.GraphStorage(1000)), episodes, 4000)
    gc.collect()
    start, buffer, resident = (
        process.memory_info().rss,
        ReplayBuffer(storage=gr.GraphStorage(size)),
        [],
    )
    for _ in range(21):
        _add(buffer, episodes, size)
        resident.append((process.memory_info().rss - start) / distinct)
    print(
        f"memory over the distinct graphs' {distinct / 1e6:.0f} MB, in 20 wraps: allocated "
        f"{buffer.storage.nbytes / distinct:.2f}, resident {min(resident[1:]):.2f} to "
        f"{max(resident[1:]):.2f}, last {resident[-1]:.2f}"
    )
