"""RLlib's own PPO trains a GNN on a graph env with agents. Needs the extra "rllib"."""

from collections.abc import Callable

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env
from torchrl.data import Categorical

import graphrl as gr
from graphrl.integrations.rllib import GraphRLModule
from graphrl.training.ray import running_ray


class Ring(gr.GraphEnv):
    """Five lights earn 1 for naming the bit of the light before them. Their rows are shuffled."""

    def __init__(self) -> None:
        lights = gr.Agents(Categorical(2), capacity=5, private=True)
        super().__init__(gr.GraphSpec(nodes={"x": 1}), agents=lights, max_steps=8)

    def new_episode(self) -> None:
        self.bits, self.rows = self.rng.integers(2, size=5), self.rng.permutation(5)

    def observe(self) -> gr.Observation:
        edges = [np.roll(self.rows, 1), self.rows]
        graph = {"x": self.bits[self.rows.argsort()], "edge_index": edges}
        return gr.Observation(graph, agents=dict(enumerate(self.rows)))

    def act(self, action: dict[int, int]) -> gr.Outcome:
        reward = {light: float(bit == self.bits[light - 1]) for light, bit in action.items()}
        self.new_episode()
        return gr.Outcome(reward)


def main(make_env: Callable[..., gr.GraphEnv] = Ring, nodes: int = 5, iterations: int = 6) -> float:
    """Train, and return the mean reward of a light in the last iteration."""
    limits = {"max_nodes": nodes, "max_edges": nodes}
    register_env("ring", lambda _: ParallelPettingZooEnv(gr.to_pettingzoo(make_env(), **limits)))
    network = {"env": make_env, "encoder": {"hidden": 16, "depth": 1}}
    config = (
        PPOConfig()
        .environment("ring")
        .env_runners(num_env_runners=0)
        .multi_agent(policies={"lights"}, policy_mapping_fn=lambda *_, **__: "lights")
        .rl_module(rl_module_spec=RLModuleSpec(GraphRLModule, model_config=network))
        .training(train_batch_size_per_learner=128, num_epochs=4, lr=0.01, gamma=0.0)
        .reporting(metrics_num_episodes_for_smoothing=16)
        .debugging(seed=0)
    )
    algorithm = config.build_algo()
    for _ in range(iterations):
        played = algorithm.train()["env_runners"]
    algorithm.stop()
    return played["episode_return_mean"] / played["episode_len_mean"] / nodes


if __name__ == "__main__":
    with running_ray(cpus=1):  # RLlib's own start of Ray would listen on the network
        print(f"A light is right {main():.0%} of the time.")
