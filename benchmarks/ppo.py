"""Whole PPO runs on vertex cover: width 32, depth 3, 2 epochs, 64 envs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import to_dense_batch
from torchrl.envs import EnvBase
from torchrl.objectives.value.functional import generalized_advantage_estimate

import graphrl as gr
from benchmarks import covers
from benchmarks.graphs import stock_data
from benchmarks.timing import accounts, race
from graphrl.batching.collate import Graphs

BATCH, MINIBATCH, WIDTH = 2048, 256, 32
SPEC = gr.GraphSpec(nodes={"x": 1})


class Network(nn.Module):
    """Our default network, from PyG's layers. The actor and the critic share the encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = gr.GraphEncoder(SPEC, hidden=WIDTH, conv=SAGEConv)
        self.pooled, self.rows = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.value = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, data: Batch) -> tuple[Categorical, Tensor]:
        nodes, real = self.encoder(data), (data.x > 0).float()
        sums = nodes.new_zeros(data.num_graphs, WIDTH + 1)
        sums = sums.index_add(0, data.batch, torch.cat([nodes * real, real], 1))
        state = self.pooled(sums[:, :-1] / sums[:, -1:]).relu()
        scores = self.score((self.rows(nodes) + state[data.batch]).relu()) - 1e9 * (1 - real)
        logits, _ = to_dense_batch(scores[:, 0], data.batch, -1e9, batch_size=data.num_graphs)
        return Categorical(logits=logits, validate_args=False), self.value(state)


def _ready_data(step: TensorDictBase) -> list[Data]:
    return list(map(Data, step["graph", "x"].to_list(), step["graph", "edge_index"].to_list()))


def _padded_data(step: TensorDictBase) -> list[Data]:
    """Nodes are padded to the largest graph. Edges are not, which favours this baseline."""
    pairs = zip(step["graph", "x"].to_list(), step["graph", "edge_index"].to_list(), strict=True)
    return [Data(nn.functional.pad(x, (0, 0, 0, 1000 - len(x))), edges) for x, edges in pairs]


def theirs(env: EnvBase, to_data: Callable[[TensorDictBase], list[Data]], frames: int) -> None:
    """PPO as a careful user writes it: each graph is converted once, and valued once."""
    network, state = Network(), env.reset()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in range(frames // BATCH):
        graphs, rows = [], []
        with torch.no_grad():
            for _ in range(BATCH // 64):
                graphs += to_data(state)
                dist, value = network(Batch.from_data_list(graphs[-64:]))
                action = dist.sample()
                step, state = env.step_and_maybe_reset(state.set("action", action))
                outcome = step["next", "reward"], step["next", "done"]
                rows.append((action, dist.log_prob(action), value, *outcome))
            action, log_prob, value, reward, done = map(torch.stack, zip(*rows, strict=True))
            following = torch.cat(
                [value[1:], network(Batch.from_data_list(to_data(state)))[1][None]]
            )
            estimates = generalized_advantage_estimate(
                0.99, 0.95, value, following, reward, done, time_dim=0
            )
            action, log_prob, advantage, target = (
                t.flatten() for t in (action, log_prob, *estimates)
            )
            advantage = (advantage - advantage.mean()) / advantage.std()
        for index in torch.cat([torch.randperm(BATCH) for _ in range(2)]).split(MINIBATCH):
            dist, value = network(Batch.from_data_list([graphs[i] for i in index.tolist()]))
            ratio = (dist.log_prob(action[index]) - log_prob[index]).exp()
            gain = torch.min(ratio * advantage[index], ratio.clamp(0.8, 1.2) * advantage[index])
            loss = 0.5 * (value[:, 0] - target[index]) ** 2 - gain - 0.01 * dist.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()


def ours(giants: bool, frames: int, device: str) -> Any:
    settings = gr.PPO(frames_per_batch=BATCH, minibatch_size=MINIBATCH, epochs=2)
    options = {"num_envs": 64, "encoder": {"hidden": WIDTH}, "validations": 0, "device": device}
    return gr.train(partial(covers.Tensorised, giants), settings, frames=frames, **options)


def ppo(device: str) -> None:
    frames = 5 * BATCH
    ours(False, frames, device), ours(True, BATCH, device)
    stock = lambda: theirs(covers.stock_env(), stock_data, frames)  # noqa: E731
    race("PPO, 10,240 frames, against stock", partial(ours, False, frames, device), stock, 3)
    same_env = lambda: theirs(covers.Tensorised(False, 64), _ready_data, frames)  # noqa: E731
    race("the same, both on the tensorised env", partial(ours, False, frames, device), same_env, 3)
    padded = lambda: theirs(covers.Tensorised(True, 64), _padded_data, BATCH)  # noqa: E731
    race("PPO, 2,048 frames, against padding", partial(ours, True, BATCH, device), padded, 3)


def share(device: str) -> None:
    ours(False, BATCH, device)
    task = covers.Tensorised
    with accounts(
        network=[
            (gr.GraphActor, "forward"),
            (gr.GraphActor, "get_dist"),
            (gr.GraphCritic, "forward"),
            (gr.Learner, "descend"),
        ],
        task=[(task, "new_episodes"), (task, "observe"), (task, "act")],
        env=[(task, "step_and_maybe_reset")],
        batching=[(Graphs, "__init__"), (vars(Graphs)["data"], "func")],
    ) as spent:
        ours(False, 20 * BATCH, device)
    parts = {name: f"{seconds / sum(spent.values()):.1%}" for name, seconds in spent.items()}
    print(f"shares of a PPO run ('env' is the env's step outside the task's own code): {parts}")
