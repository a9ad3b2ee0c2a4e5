"""Whole PPO runs on one tensorised vertex cover env: width 32, depth 3, 2 epochs, 64 envs."""

import time
from functools import partial
from statistics import median
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.nn import DenseSAGEConv, SAGEConv
from torch_geometric.utils import degree, scatter, to_dense_adj, to_dense_batch
from torchrl.objectives.value.functional import generalized_advantage_estimate

import graphrl as gr
from benchmarks import covers
from benchmarks.graphs import BARE
from benchmarks.timing import accounts, race
from graphrl.algorithms.ppo import PPOLearner
from graphrl.batching.graphs import Graphs
from graphrl.tasks import VertexCover

BATCH, MINIBATCH, WIDTH = 2048, 256, 32
BATCHER = gr.GraphBatcher(gr.GraphSpec(nodes={"x": 1}))


class Network(nn.Module):
    """Our default network, from PyG's layers. The actor and the critic share the encoder."""

    def __init__(self, conv: type[nn.Module]) -> None:
        super().__init__()
        self.input = nn.Linear(2, WIDTH)
        self.convs = nn.ModuleList(conv(WIDTH, WIDTH) for _ in range(3))
        self.updates = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(4))
        self.pooled, self.rows = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.value = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def encode(self, x: Tensor, degrees: Tensor, edges: Any) -> Tensor:
        x = self.input(torch.cat([x, degrees.log1p().unsqueeze(-1)], -1))
        for conv, update, norm in zip(self.convs, self.updates, self.norms, strict=False):
            x = x + update(conv(norm(x), edges).relu_())
        return self.norms[-1](x)


class ReadyData(Network):
    """Keeps a ``Data`` for each step, and joins them with ``from_data_list``."""

    def __init__(self, sparse: bool) -> None:
        super().__init__(SAGEConv)
        self.sparse = sparse

    def convert(self, step: TensorDictBase) -> list[Data]:
        return list(map(Data, step["graph", "x"].to_list(), step["graph", "edge_index"].to_list()))

    def join(self, converted: list[list[Data]]) -> list[Data]:
        return [graph for graphs in converted for graph in graphs]

    def pick(self, graphs: list[Data], index: Tensor) -> list[Data]:
        return [graphs[number] for number in index.tolist()]

    def forward(self, graphs: list[Data]) -> tuple[Categorical, Tensor]:
        data = Batch.from_data_list(graphs)
        edges, size = data.edge_index, len(data.x)
        if self.sparse:  # the env's edges are sorted, and go both ways
            edges = EdgeIndex(edges, sparse_size=(size, size), sort_order="col", is_undirected=True)
        nodes = self.encode(data.x, degree(data.edge_index[1], size), edges)
        state = self.pooled(scatter(nodes, data.batch, 0, len(graphs), "mean")).relu()
        scores = self.score((self.rows(nodes) + state.index_select(0, data.batch)).relu_())
        logits, _ = to_dense_batch(scores[:, 0], data.batch, -1e9, batch_size=len(graphs))
        return Categorical(logits=logits, validate_args=False), self.value(state)


class Padded(Network):
    """Keeps 50 rows and a 50 by 50 matrix for each step."""

    def __init__(self) -> None:
        super().__init__(DenseSAGEConv)

    def convert(self, step: TensorDictBase) -> list[Tensor]:
        data = BATCHER(step).data
        size = {"max_num_nodes": 50, "batch_size": data.num_graphs}
        x, real = to_dense_batch(data.x, data.batch, **size)
        return [x, real, to_dense_adj(data.edge_index, data.batch, **size)]

    def join(self, converted: list[list[Tensor]]) -> list[Tensor]:
        return [torch.cat(own) for own in zip(*converted, strict=True)]

    def pick(self, graphs: list[Tensor], index: Tensor) -> list[Tensor]:
        return [own.index_select(0, index) for own in graphs]

    def forward(self, graphs: list[Tensor]) -> tuple[Categorical, Tensor]:
        x, real, adjacency = graphs
        nodes = self.encode(x, adjacency.sum(-1), adjacency)
        shares = real / real.sum(1, keepdim=True)
        state = self.pooled((shares.unsqueeze(1) @ nodes).squeeze(1)).relu()
        scores = self.score((self.rows(nodes) + state.unsqueeze(1)).relu_()).squeeze(-1)
        return Categorical(logits=scores.where(real, -1e9), validate_args=False), self.value(state)


def theirs(make_network: Any, frames: int) -> None:
    """PPO as a careful user writes it: each graph is converted once, and valued once."""
    env, network = covers.Tensorised(num_envs=64), make_network()
    optimizer, state = torch.optim.Adam(network.parameters(), 1e-3, fused=True), env.reset()
    for _ in range(frames // BATCH):
        converted, rows = [], []
        with torch.no_grad():
            for _ in range(BATCH // 64):
                converted.append(network.convert(state))
                dist, value = network(converted[-1])
                action = dist.sample()
                step, state = env.step_and_maybe_reset(state.set("action", action))
                outcome = step["next", "reward"], step["next", "done"]
                rows.append((action, dist.log_prob(action), value, *outcome))
            action, log_prob, value, reward, done = map(torch.stack, zip(*rows, strict=True))
            following = torch.cat([value[1:], network(network.convert(state))[1][None]])
            estimates = generalized_advantage_estimate(
                0.99, 0.95, value, following, reward, done, time_dim=0
            )
            action, log_prob, advantage, target = (
                t.flatten() for t in (action, log_prob, *estimates)
            )
            advantage = (advantage - advantage.mean()) / advantage.std()
        graphs = network.join(converted)
        for index in torch.cat([torch.randperm(BATCH) for _ in range(2)]).split(MINIBATCH):
            dist, value = network(network.pick(graphs, index))
            ratio = (dist.log_prob(action[index]) - log_prob[index]).exp()
            gain = torch.min(ratio * advantage[index], ratio.clamp(0.8, 1.2) * advantage[index])
            loss = 0.5 * (value[:, 0] - target[index]) ** 2 - gain - 0.01 * dist.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()


def ours(frames: int, device: str) -> Any:
    """Without scaling, as the other side has none."""
    settings = gr.PPO(frames_per_batch=BATCH, minibatch_size=MINIBATCH, epochs=2)
    encoder = BARE | {"hidden": WIDTH}
    options = {"num_envs": 64, "encoder": encoder, "validations": 0, "device": device}
    return gr.train(covers.Tensorised, settings, frames=frames, normalize=False, **options)


def ppo(device: str) -> None:
    ours(BATCH, device)
    for name, network in [
        ("ready Data", partial(ReadyData, sparse=False)),
        ("ready Data and spmm", partial(ReadyData, sparse=True)),
        ("dense padding", Padded),
    ]:
        theirs(network, BATCH)
        runs = partial(ours, 5 * BATCH, device), partial(theirs, network, 5 * BATCH)
        race(f"PPO, 10,240 frames, against {name}", *runs, repeats=5)


def learners(device: str) -> None:
    """Two learners on two cores against one on one, from the call to its return."""
    env = partial(VertexCover, 100)
    algorithm = gr.PPO(frames_per_batch=4096, minibatch_size=512, epochs=4, lr=1e-3, lmbda=0.95)
    options = {"frames": 24 * 4096, "num_envs": 128, "validations": 0, "device": device}
    options["encoder"] = BARE
    ratios = []
    for seed in range(2):
        spent = {}
        for count in (2, 1):
            started = time.perf_counter()
            run = gr.train(env, algorithm, seed=seed, learners=count, **options)
            spent[count] = time.perf_counter() - started
            score = gr.evaluate(run.policy, env, episodes=256, seed=100).mean_return
            print(f"seed {seed}, {count} learners: {spent[count]:.0f} s, return {score:.2f}")
        ratios.append(spent[1] / spent[2])
    print(f"{'two learners against one':<64}{median(ratios):7.2f}x", flush=True)


def share(device: str) -> None:
    ours(BATCH, device)
    task = covers.Tensorised
    with accounts(
        network=[
            (gr.GraphActor, "write"),
            (gr.GraphCritic, "write"),
            (PPOLearner, "loss"),
            (gr.Learner, "descend"),
        ],
        task=[(task, "new_episodes"), (task, "observe"), (task, "act")],
        env=[(task, "step_and_maybe_reset")],
        batching=[(Graphs, "from_steps")],
    ) as spent:
        ours(20 * BATCH, device)
    parts = {name: f"{seconds / sum(spent.values()):.1%}" for name, seconds in spent.items()}
    print(f"shares of a PPO run ('env' is the env's step outside the task's own code): {parts}")
