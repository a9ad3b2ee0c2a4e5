"""Clone max-degree greedy from a rollout file, with PyG's own loader and layers."""

import tempfile
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import softmax

import graphrl as gr
from graphrl.tasks import VertexCover


def expert(step: TensorDictBase) -> TensorDictBase:
    # A node's feature is one over its degree.
    return step.set("action", torch.stack([x.argmin() for x in step["graph", "x"].to_list()]))


def main(epochs: int = 8) -> float:
    torch.manual_seed(0)
    env = VertexCover(nodes=(15, 25), num_envs=16)
    env.set_seed(0)
    model = GraphSAGE(1, 32, num_layers=2, out_channels=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "expert.safetensors")
        gr.save_rollout(path, env.rollout(40, expert, break_when_any_done=False), env)
        dataset = gr.RolloutDataset(path)
        for _ in range(epochs):
            for batch in DataLoader(dataset[:512], batch_size=32, shuffle=True):
                chances = softmax(model(batch.x, batch.edge_index), batch.batch)
                optimizer.zero_grad()
                (-chances[batch.action].log().mean()).backward()  # actions are rows of the batch
                optimizer.step()
        # Any node of the expert's degree is as good.
        hits = [g.x[model(g.x, g.edge_index).argmax()] == g.x[g.action] for g in dataset[512:]]
    agreement = torch.cat(hits).float().mean().item()
    print(f"The clone picks a node of the highest degree in {agreement:.0%} of unseen graphs.")
    return agreement


if __name__ == "__main__":
    main()
