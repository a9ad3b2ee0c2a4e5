"""Collection, in one process and in workers."""

import time
from contextlib import ExitStack

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector

import graphrl as gr
from benchmarks import covers
from benchmarks.graphs import BARE
from benchmarks.timing import race
from graphrl.runs.train_config import TrainConfig
from graphrl.training.clock import TimedPolicy
from graphrl.training.collectors import worker_collector


def _first_node(step: TensorDictBase) -> TensorDictBase:
    return step.set("action", torch.zeros(step.batch_size, dtype=torch.int64))


def collection(device: str) -> None:
    numbers = iter(range(64))
    batcher = gr.GraphBatcher(gr.GraphSpec(nodes={"x": 1}))
    for name, env in [
        ("a tensorised task", covers.Tensorised(num_envs=64)),
        ("a Python GraphEnv", gr.vectorize(lambda: covers.Python(next(numbers)), 64)),
    ]:
        ours, theirs = (
            iter(Collector(own, _first_node, frames_per_batch=2048, trust_policy=True))
            for own in (env, covers.stock_env())
        )
        for _ in range(2):
            a, b = (batcher(next(side)["next"]).data for side in (ours, theirs))
            torch.testing.assert_close([a.x, a.edge_index], [b.x, b.edge_index])
        race(f"collect 2,048 frames in 64 envs, {name}", ours.__next__, theirs.__next__, 5)


class _Burner(covers.Python):
    def __init__(self) -> None:
        super().__init__(0)

    def act(self, action: int) -> gr.Outcome:
        until = time.process_time() + 0.002
        while time.process_time() < until:
            pass
        return super().act(action)


def workers(device: str) -> None:
    env = _Burner()
    actor = gr.GraphActor(env, encoder=gr.GraphEncoder(env.observation_spec["graph"], **BARE))
    algorithm = gr.PPO(frames_per_batch=1024)
    config = TrainConfig(env=_Burner, algorithm=algorithm, frames=1024, num_envs=32)
    with ExitStack() as cleanup:
        two, one = (
            cleanup.enter_context(
                worker_collector(config, TimedPolicy(actor), 1024, seed=0, workers=count)
            )
            for count in (2, 1)
        )
        assert two().batch_size == one().batch_size
        race("two workers against one, 2 ms a step", two, one, 5)
