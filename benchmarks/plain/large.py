"""The peak memory of a default run on graphs of 100,000 nodes."""

import resource

import numpy as np
import torch

import graphrl as gr
from benchmarks.plain.base import FLAG, only

NODES, EDGES = 100_000, 500_000


class Nearest(gr.GraphEnv):
    """Choose a node that lies near the flagged one."""

    def __init__(self) -> None:
        spec = gr.GraphSpec({"position": 2, "here": FLAG}, {"length": 1})
        super().__init__(spec, action=gr.SelectNode(), max_steps=4)

    def new_episode(self) -> None:
        self.places, self.here = self.rng.random((NODES, 2)), 0
        self.links = self.rng.integers(NODES, size=(2, EDGES))
        self.lengths = np.linalg.norm(np.subtract(*self.places[self.links]), axis=1)

    def observe(self) -> gr.Observation:
        nodes = {"position": self.places, "here": only(self.here, NODES)}
        return gr.Observation({**nodes, "edge_index": self.links, "length": self.lengths})

    def act(self, node: int) -> gr.Outcome:
        step, self.here = self.places[node] - self.places[self.here], node
        return gr.Outcome(-np.linalg.norm(step))


if __name__ == "__main__":
    torch.set_num_threads(1)
    gr.train(Nearest)
    print(f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
