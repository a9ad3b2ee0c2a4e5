"""PPO from TorchRL's own parts, for agents that come and go."""

import numpy as np
import torch
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import graphrl as gr

STOPS = 6


class Couriers(gr.GraphEnv):
    """A courier appears on a ring road at each step, and leaves at the depot. A move costs 1."""

    def __init__(self) -> None:
        couriers = gr.Agents(gr.SelectEdge(), capacity=8)
        super().__init__(gr.GraphSpec(nodes={"is_depot": 1}), agents=couriers, max_steps=16)
        stops = np.arange(STOPS)
        self.roads = np.hstack([[stops, np.roll(stops, 1)], [stops, np.roll(stops, -1)]])

    def new_episode(self) -> None:
        self.depot = self.rng.integers(STOPS)
        self.places: dict[int, int] = {}
        self.hired = 0
        self.hire()

    def hire(self) -> None:
        self.places[self.hired] = (self.depot + self.rng.integers(1, STOPS)) % STOPS
        self.hired += 1

    def observe(self) -> gr.Observation:
        graph = {"is_depot": np.arange(STOPS) == self.depot, "edge_index": self.roads}
        return gr.Observation(graph, agents=self.places)

    def act(self, action: dict[int, int]) -> gr.Outcome:
        reached = {courier: self.roads[1, road] for courier, road in action.items()}
        self.places = {courier: stop for courier, stop in reached.items() if stop != self.depot}
        if len(action) < 8:  # a slot that was left just now is free only from the next step
            self.hire()
        return gr.Outcome(reward=dict.fromkeys(action, -1))


def main(frames: int = 4096) -> float:
    """The mean number of moves of a trained courier. Shortest paths take 1.8."""
    torch.manual_seed(0)
    env = gr.vectorize(Couriers, num_envs=16)
    env.set_seed(0)
    actor, critic = gr.GraphActor(env), gr.GraphCritic(env)
    advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    gr.set_keys(env, advantage, loss)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    collector = Collector(env, actor, frames_per_batch=256, total_frames=frames)
    for batch in collector:
        with torch.no_grad():
            advantage(batch)
        for _ in range(4):
            out = loss(batch)
            optimizer.zero_grad()
            (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
            optimizer.step()
    collector.shutdown()
    return -gr.evaluate(actor, Couriers).means()["agents/return"]


if __name__ == "__main__":
    print(f"{main():.2f} moves for each courier")
