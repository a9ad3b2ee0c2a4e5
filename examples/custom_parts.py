"""A CNN for an image field, and a Beta distribution as the head of a bounded action."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Beta
from torchrl.data import Bounded, TensorSpec

import graphrl as gr

SIDE = 8


class Sprayers(gr.GraphEnv):
    """Each drone films the next one's field, and each should spray as much as its own has weeds."""

    def __init__(self, drones: int = 4) -> None:
        spec = gr.GraphSpec(nodes={"image": Bounded(0, 255, (1, SIDE, SIDE), dtype=torch.uint8)})
        super().__init__(spec, agents=gr.Agents(Bounded(0, 1, (1,)), capacity=drones))
        self.drones = np.arange(drones)

    def new_episode(self) -> None:
        chance = self.rng.random((len(self.drones), 1, 1, 1))
        self.weeds = self.rng.random((len(self.drones), 1, SIDE, SIDE)) < chance

    def observe(self) -> gr.Observation:
        filmed = np.roll(self.drones, -1)
        graph = {"image": 255 * self.weeds[filmed], "edge_index": [self.drones, filmed]}
        return gr.Observation(graph, agents={drone: drone for drone in self.drones.tolist()})

    def act(self, action: dict[int, np.ndarray]) -> gr.Outcome:
        misses = {drone: abs(dose[0] - self.weeds[drone].mean()) for drone, dose in action.items()}
        return gr.Outcome({drone: -miss for drone, miss in misses.items()}, terminated=True)


class Camera(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.conv = nn.Conv2d(spec.shape[0], 8, kernel_size=3)

    def forward(self, images: Tensor) -> Tensor:
        return self.conv(images / 255).relu().mean((2, 3))


class BetaHead(nn.Module):
    def __init__(self, spec: TensorSpec, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, 2 * spec.shape[0])

    def forward(self, agents: Tensor) -> Beta:
        return Beta(*(1 + self.out(agents).exp()).chunk(2, -1))


PARTS = {
    "encoder": {"hidden": 16, "depth": 1, "fields": {"image": Camera}},
    "heads": {"action": BetaHead},
}
ALGORITHM = gr.PPO(frames_per_batch=256, minibatch_size=64, lr=5e-3)

if __name__ == "__main__":
    gr.train(Sprayers, ALGORITHM, frames=4096, out="runs/sprayers", resume=True, **PARTS)
    policy = gr.load_run("runs/sprayers", **PARTS).policy  # a run holds no code
    print(f"A dose is off by {-gr.evaluate(policy, Sprayers).means()['agents/return']:.3f}")
