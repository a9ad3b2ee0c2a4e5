"""A2C as a graphrl algorithm, for one agent or for groups of agents that come and go.

graphrl train vertex_cover 'algorithm={name: examples.a2c:A2C}' --trust
"""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torchrl.objectives.value import GAE

import graphrl as gr
from graphrl.tasks import VertexCover


@dataclass(frozen=True, kw_only=True)
class A2C(gr.Algorithm):
    action_kinds = ("categorical", "continuous", "selection", "per_row")

    frames_per_batch: int = 128
    lmbda: float = 0.9
    entropy_coeff: float = 0.01

    def make_learner(self, networks: gr.Networks, actors: list) -> gr.Learner:
        return A2CLearner(self, networks, actors)


class A2CLearner(gr.Learner):
    def __init__(self, algorithm: A2C, networks: gr.Networks, actors: list) -> None:
        super().__init__(algorithm, actors)
        self.groups, self.actors = networks.groups, actors
        self.critics = torch.nn.ModuleList(networks.critic(group) for group in self.groups)
        self.estimators = torch.nn.ModuleList()
        for group, critic in zip(self.groups, self.critics, strict=True):
            discounts = {"gamma": algorithm.gamma, "lmbda": algorithm.lmbda}
            gae = GAE(**discounts, value_network=critic)
            gr.set_keys(networks.env_schema, gae, group=group.name)  # a death ends a return
            self.estimators.append(gae)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        trained = (self.policy, self.critics)
        return [torch.optim.Adam(network.parameters(), self.algorithm.lr) for network in trained]

    def update(self, batch: TensorDictBase, progress: float) -> None:
        actor_optimizer, critic_optimizer = self.optimizers
        members = zip(self.groups, self.actors, self.critics, self.estimators, strict=True)
        for group, actor, critic, gae in members:
            counted = group.counts_in_loss(batch)  # false in the empty slots
            if not counted.any():
                continue
            with torch.no_grad():
                steps = gae(batch.copy())
            advantage = steps[group.key("advantage")][counted].squeeze(-1)
            dist = actor.get_dist(steps)
            log_prob = dist.log_prob(steps[group.key("action")])[counted]
            entropy = dist.entropy()[counted].mean()
            objective = (advantage * log_prob).mean() + self.algorithm.entropy_coeff * entropy
            self.descend(-objective, actor_optimizer)
            error = critic(steps)[group.key("state_value")] - steps[group.key("value_target")]
            loss_critic = error[counted].square().mean()
            self.descend(loss_critic, critic_optimizer)
            self.report(group, loss_critic=loss_critic, entropy=entropy)


if __name__ == "__main__":
    run = gr.train(VertexCover, A2C(), frames=20_000, validations=4)
    print(run.metrics["validation/cover"])
