"""Vertex cover on the same graphs, written three ways."""

from functools import cache

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv

import graphrl as gr
from graphrl.tasks import VertexCover
from graphrl.tasks.vertex_cover.env import Instance


@cache
def _instances() -> list[np.ndarray]:
    """Made once, so that no side is timed on the generator."""
    sizes = [10 + 17 * i % 41 for i in range(1600)]
    return [np.array(nx.gnm_random_graph(n, 2 * n, seed).edges).T for seed, n in enumerate(sizes)]


def instance(env: int, episode: int) -> np.ndarray:
    return _instances()[env + 64 * (episode % 25)]


class Tensorised(VertexCover):
    def __init__(self, num_envs: int = 1) -> None:
        super().__init__(50, num_envs=num_envs)
        self.episodes = [0] * num_envs

    def new_episodes(self, which: torch.Tensor, instances: None = None) -> None:
        self.starting = iter(which.nonzero()[:, 0].tolist())
        super().new_episodes(which)

    def _draw(self) -> Instance:
        number = next(self.starting)
        self.episodes[number] += 1
        return Instance(instance(number, self.episodes[number]), range(50), [])


class Cover:
    """The dynamics in NumPy, for the two envs below."""

    def __init__(self, number: int) -> None:
        self.number, self.episodes = number, 0

    def start(self) -> None:
        self.episodes += 1
        edges = instance(self.number, self.episodes)
        edges = np.hstack([edges, edges[::-1]])
        self.keep(edges[:, edges[1].argsort(kind="stable")])

    def keep(self, edges: np.ndarray) -> None:
        degree = np.bincount(edges[0])
        self.edges, self.x = (np.cumsum(degree > 0) - 1)[edges], 1 / degree[degree > 0, None]

    def pick(self, node: int) -> tuple[float, bool]:
        before = len(self.x)
        self.keep(self.edges[:, (self.edges != node).all(0)])
        return before - len(self.x) - 1.0, not len(self.x)


class Python(gr.GraphEnv):
    def __init__(self, number: int) -> None:
        super().__init__(gr.GraphSpec(nodes={"x": 1}), action=gr.SelectNode())
        self.cover = Cover(number)

    def new_episode(self) -> None:
        self.cover.start()

    def observe(self) -> gr.Observation:
        return gr.Observation({"x": self.cover.x, "edge_index": self.cover.edges})

    def act(self, action: int) -> gr.Outcome:
        return gr.Outcome(*self.cover.pick(action))


class Stock(EnvBase):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.cover = Cover(number)
        graph = Composite(x=Unbounded((-1, 1)), edge_index=Unbounded((2, -1), dtype=torch.int64))
        self.observation_spec = Composite(graph=graph)
        self.action_spec = Unbounded((), dtype=torch.int64)

    def emit(self, done: bool) -> TensorDict:
        x, edges = torch.from_numpy(self.cover.x).float(), torch.from_numpy(self.cover.edges)
        flag = torch.tensor([done])
        return TensorDict(graph={"x": x, "edge_index": edges}, done=flag, terminated=flag.clone())

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDict:
        self.cover.start()
        return self.emit(False)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        reward, done = self.cover.pick(int(tensordict["action"]))
        return self.emit(done).set("reward", torch.tensor([reward]))

    def _set_seed(self, seed: int | None) -> None:
        pass


def stock_env() -> SerialEnv:
    return SerialEnv(
        64, Stock, create_env_kwargs=[{"number": i} for i in range(64)], use_buffers=False
    )
