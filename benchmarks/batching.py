"""Batching, and how it and the encoder grow."""

from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile
from torch_geometric.data import Batch
from torchrl.data import Categorical

import graphrl as gr
from benchmarks.encoder import both_ways
from benchmarks.graphs import BATCHER, SPEC, random_steps, require_equal, stock_batch, stock_data
from benchmarks.timing import race, seconds, times


def batching(device: str) -> None:
    steps = random_steps(4096, device=device)
    require_equal(BATCHER(steps).data, stock_batch(steps))
    race("lazy stack of 4,096 to a batch", lambda: BATCHER(steps), lambda: stock_batch(steps))
    packed, ready, index = BATCHER.pack(steps), stock_data(steps), torch.randperm(4096)[:256]
    require_equal(BATCHER(packed[index]).data, stock_batch(steps[index]))
    ours = times(10, lambda: BATCHER(packed[index]))
    race("10 minibatches of 256, against stock", ours, times(10, lambda: stock_batch(steps[index])))
    collate = times(10, lambda: Batch.from_data_list([ready[i] for i in index.tolist()]))
    race("10 minibatches of 256, against ready Data objects", ours, collate)
    race(
        "100 single steps",
        times(100, lambda: BATCHER(steps[0])),
        times(100, lambda: stock_batch(steps[:1])),
    )


def _peak_megabytes(work: partial) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        work()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return changes.cumsum(0).max().item() / 1e6


class _Crowd(gr.GraphEnv):
    def __init__(self, agents: int) -> None:
        super().__init__(SPEC, agents=gr.Agents(Categorical(4), agents))
        self.graph, self.nodes = random_steps(1, agents)[0]["graph"].to_dict(), range(agents)

    def new_episode(self) -> None:
        pass

    def observe(self) -> gr.Observation:
        return gr.Observation(self.graph, {node: node for node in self.nodes})

    def act(self, action: dict[int, int]) -> gr.Outcome:
        return gr.Outcome(dict.fromkeys(action, 1.0))


def growth(device: str) -> None:
    network = gr.GraphEncoder(SPEC, hidden=32).to(device)

    def learn(count: int, nodes: int, degree: int = 4) -> partial:
        steps = random_steps(count, nodes, degree, device)
        return partial(lambda: both_ways(network, BATCHER(BATCHER.pack(steps)).data))

    def act(agents: int) -> partial:
        env = _Crowd(agents)
        return partial(env.rollout, 3, gr.GraphActor(env).requires_grad_(False))

    for name, small, large in [
        ("256 to 2,560 graphs", learn(256, 30), learn(2560, 30)),
        ("30 to 300 nodes", learn(256, 30), learn(256, 300)),
        ("one graph, 100,000 to 1,000,000 edges", learn(1, 25_000), learn(1, 250_000)),
        ("4 to 40 edges a node", learn(256, 30), learn(256, 30, 40)),
        ("1,000 to 10,000 agents", act(1000), act(10_000)),
    ]:
        seconds(small), seconds(large)
        race(f"growth in time: {name}", small, large, repeats=5)
        if device == "cpu":
            before, after = _peak_megabytes(small), _peak_megabytes(large)
            print(f"growth in memory {after / before:7.2f}x  ({before:,.1f} MB, {after:,.1f} MB)")
