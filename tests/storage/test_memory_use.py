"""Steps that share one large graph must cost about one graph."""

import copy
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

import graphrl as gr
from graphrl.ragged.tensor import store_and_index

NODES, STEPS = 10_000, 1000


class Still(gr.GraphEnv):
    """One graph of 0.48 MB, so a copy for each step would take 480 MB."""

    def __init__(self):
        super().__init__(gr.GraphSpec(nodes={"x": 4}), action=gr.SelectNode())
        self.graph = {"x": torch.rand(NODES, 4), "edge_index": torch.randint(NODES, (2, 2 * NODES))}

    def new_episode(self):
        pass

    def observe(self):
        return gr.Observation(self.graph)

    def act(self, action):
        return gr.Outcome(1.0)


def peak_megabytes(work):
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not finished.wait(0.002):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        finished.set()
        watcher.join()
    sizes.append(process.memory_info().rss)
    del result
    return (max(sizes) - sizes[0]) / 1e6


def measure(folder):
    env, path = Still(), folder / "steps.safetensors"
    plain = env.rollout(1)
    packed = gr.GraphBatcher(env.observation_spec).pack(plain)[[0] * STEPS]
    plain = plain.expand(STEPS)
    buffer = ReplayBuffer(storage=gr.GraphStorage(STEPS, spec=env.observation_spec))
    works = {
        "control": lambda: packed[:300]["graph", "edge_index"].concat().repeat(2, 1),
        "save": lambda: gr.save_rollout(path, packed, env),
        "save unpacked": lambda: gr.save_rollout(path, plain, env),
        "append": lambda: gr.save_rollout(path, packed, env, append=True),
        "dataset of a file": lambda: gr.RolloutDataset(path)[500],
        "dataset of steps": lambda: gr.RolloutDataset(packed, env)[500],
        "load and index": lambda: gr.load_rollout(path).steps[::2].clone(),
        "extend": lambda: buffer.extend(packed),
        "extend unpacked": lambda: buffer.extend(plain),
        "dumps and loads": lambda: (buffer.dumps(folder), buffer.loads(folder)),
        "pickle": lambda: pickle.loads(pickle.dumps(packed)),
        "deepcopy": lambda: copy.deepcopy(packed),
        "to": lambda: packed["graph", "x"].to(torch.float64),
        "compare": lambda: packed == packed.clone(),
    }
    return {name: peak_megabytes(work) for name, work in works.items()}


def test_a_thousand_steps_of_one_graph_are_never_copied_out(tmp_path):
    with ProcessPoolExecutor(1) as process:  # this one could reuse memory that other tests freed
        peaks = process.submit(measure, tmp_path).result()
    assert peaks.pop("control") > 100
    assert {name: peak for name, peak in peaks.items() if peak > 100} == {}


@pytest.mark.parametrize("keep", [lambda step: step.clone(), copy.deepcopy])
def test_a_cloned_step_does_not_keep_its_batch_alive(keep):
    values = gr.Ragged.from_list(torch.rand(100, 50, 4).unbind())
    batch = TensorDict(x=values, batch_size=[100])
    assert store_and_index(keep(batch[7])["x"])[0].values.untyped_storage().nbytes() == 50 * 4 * 4
