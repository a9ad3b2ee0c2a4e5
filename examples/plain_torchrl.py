"""PPO from TorchRL's own parts. Only the env and the two networks come from graphrl."""

from functools import partial

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import graphrl as gr
from graphrl.tasks import VertexCover


def main(frames: int = 8192, frames_per_batch: int = 1024) -> list[float]:
    torch.manual_seed(0)
    env = gr.vectorize(partial(VertexCover, nodes=(15, 25)), num_envs=32)
    env.set_seed(0)
    spec = env.observation_spec["graph"]
    actor = gr.GraphActor(env, encoder=gr.GraphEncoder(spec, hidden=32, depth=2))
    critic = gr.GraphCritic(env, encoder=gr.GraphEncoder(spec, hidden=32, depth=2), pooling="sum")

    collector = Collector(env, actor, frames_per_batch=frames_per_batch, total_frames=frames)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(frames_per_batch),
        sampler=SamplerWithoutReplacement(),
        batch_size=128,
    )
    advantage = GAE(gamma=1.0, lmbda=0.8, value_network=critic)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    covers = []
    for batch in collector:
        with torch.no_grad():
            buffer.extend(advantage(batch).reshape(-1))
        for _ in range(2):
            for minibatch in buffer:
                out = loss(minibatch)
                optimizer.zero_grad()
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                optimizer.step()
        covers.append(batch["next", "cover"][batch["next", "done"]].mean().item())
        print(f"mean cover {covers[-1]:.2f}")
    collector.shutdown()
    return covers


if __name__ == "__main__":
    main()
