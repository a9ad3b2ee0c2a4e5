"""What version 4 was asked to write into ``algorithms``, ``saved`` and ``modules``.

Each folder of ``algorithms`` is a run of 16 frames, with these beside it:

- ``greedy.safetensors``: what its policy wrote in :func:`greedy_rollout`;
- ``batch.safetensors``: a batch from which the resumed run then learned twice;
- ``metrics.json`` and ``resumed.safetensors``: the losses of these updates, and the policy's
  outputs after them.
"""

from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch_geometric.nn.aggr import SoftmaxAggregation
from torchrl.data import Bounded, Categorical
from torchrl.objectives import DQNLoss, SoftUpdate

import graphrl as gr
from graphrl import tasks
from graphrl.integrations.mpe import simple_spread
from tests.formats.cases import SMALL, OwnEncoder, module_of, small_encoder
from tests.formats.envs import Duel, EveryPart, Everything, Fleet, HalfOpen

REPLAY = {"frames_per_batch": 8, "warmup_frames": 0, "updates": 2, "buffer_size": 64, "lr": 0.01}
BATCH = {"frames_per_batch": 8, "lr": 0.01}


class Teams(gr.GraphEnv):
    """Two groups act at once. A fox is truncated on the first step, and a hen then terminated."""

    def __init__(self, continuous=False):
        hens = Bounded(-1, 1, (2,)) if continuous else Categorical(3)
        spec = gr.GraphSpec(nodes={"x": 2}, edges={"length": 1}, context={"secret": 1})
        agents = {
            "hens": gr.Agents(hens, 3, observation=2),
            "foxes": gr.Agents(gr.SelectNode(), 2, observation={"speed": 1}),
        }
        super().__init__(spec, agents=agents, max_steps=3)

    def new_episode(self):
        self.time = 0

    def observe(self):
        rng = self.rng
        graph = {"x": 50 + 20 * rng.normal(size=(5, 2)), "edge_index": rng.integers(5, size=(2, 8))}
        graph |= {"length": rng.random(8), "secret": rng.random()}
        hens, foxes = ({0: 0, 1: 1}, {0: 2, 1: 3}) if self.time < 2 else ({0: 0}, {0: 2})
        features = {
            "hens": {hen: 9 * rng.random(2) for hen in hens},
            "foxes": {fox: {"speed": rng.random()} for fox in foxes},
        }
        return gr.Observation(graph, {"hens": hens, "foxes": foxes}, features=features)

    def act(self, action):
        self.time += 1
        rewards = {
            name: {agent: self.rng.normal() + np.sum(value) for agent, value in by_id.items()}
            for name, by_id in action.items()
        }
        truncated = {"foxes": {1}} if self.time == 1 else False
        terminated = {"hens": {1}} if self.time == 2 else False
        return gr.Outcome(rewards, terminated, truncated)


class SlowAndWorn(Everything):
    def act(self, action):
        return replace(super().act(action), costs={"wear": 1.0}, duration=0.5)


def field_module(spec):
    return torch.nn.Linear(spec.shape[0], 3)


def head(spec, width):
    return torch.nn.Linear(width, 1)


def readout(width):
    return SoftmaxAggregation(learn=True, channels=width)


def first_node(steps):
    return steps.set("action", torch.zeros(steps.shape, dtype=torch.int64))


@dataclass(frozen=True, kw_only=True)
class StockDQN(gr.Algorithm):
    """A user's learner, with a TorchRL loss that keeps copies of our weights as its target."""

    action_kinds = ("selection",)

    def make_actor(self, networks, group):
        return networks.q(group, share="policy").policy()

    def make_learner(self, networks, actors):
        return StockDQNLearner(self, actors)


class StockDQNLearner(gr.Learner):
    def __init__(self, algorithm, actors):
        super().__init__(algorithm, actors)
        self.loss = DQNLoss(actors[0].q, action_space="categorical")
        self.loss.make_value_estimator(gamma=algorithm.gamma)
        self.updater = SoftUpdate(self.loss, tau=0.5)

    def update(self, batch, progress):
        loss = self.loss(batch.reshape(-1))["loss"]
        self.descend(loss)
        self.updater.step()
        self.report(loss=loss)


class Wrapped(TensorDictModuleBase):
    """An actor of the user's, around ours."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.in_keys, self.out_keys = inner, inner.in_keys, inner.out_keys

    def forward(self, tensordict):
        return self.inner(tensordict)


@dataclass(frozen=True, kw_only=True)
class OwnActors(gr.Algorithm):
    """A user's actors, with a critic and an optimiser for each group."""

    action_kinds = ("selection", "categorical")

    def make_actor(self, networks, group):
        return Wrapped(networks.actor(group))

    def make_learner(self, networks, actors):
        return OwnActorsLearner(self, networks, actors)


class OwnActorsLearner(gr.Learner):
    def __init__(self, algorithm, networks, actors):
        super().__init__(algorithm, actors)
        self.critics = torch.nn.ModuleList(networks.critic(group) for group in networks.groups)
        self.members = list(zip(networks.groups, actors, self.critics, strict=True))

    def make_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.policy, self.critics)]

    def update(self, batch, progress):
        for group, actor, critic in self.members:
            counted = group.counts_in_loss(batch)
            value = critic(batch.copy())[group.key("state_value")]
            error = (batch["next", group.key("reward")] - value)[counted].squeeze(-1)
            log_prob = actor.inner.get_dist(batch).log_prob(batch[group.key("action")])[counted]
            losses = -(error.detach() * log_prob).mean(), error.square().mean()
            for loss, optimizer in zip(losses, self.optimizers, strict=True):
                self.descend(loss, optimizer)
            self.report(group, loss_actor=losses[0], loss_critic=losses[1])


PPO = partial(gr.PPO, **BATCH)
PARTS = {"heads": {"action": head}, "readout": readout}
# Each run's env, algorithm, and further arguments of train.
RUNS = {
    "ppo_parts": (EveryPart, PPO(memory=True, pooling="sum"), {}),
    "ppo_teams": (Teams, PPO(), {}),
    "ppo_apart": (Teams, PPO(shared_groups=False, shared_critic=False, centralized=False), {}),
    "ppo_turns": (Duel, PPO(critic_only=["secret"], memory=True), {}),
    "ppo_static": (Everything, PPO(), {"encoder": SMALL | {"static": ["x", "edge_x"]}}),
    "ppo_code": (Everything, PPO(), {"encoder": SMALL | {"fields": {"x": field_module}}, **PARTS}),
    "ppo_encoder": (Everything, PPO(), {"encoder": OwnEncoder, "normalize": True}),
    "ppo_fixed": (Teams, PPO(), {"fixed": {"hens": "random"}}),
    "dqn": (Everything, gr.DQN(**REPLAY, prioritized=True), {}),
    "dqn_teams": (Teams, gr.DQN(**REPLAY), {}),
    "dqn_turns": (partial(Duel, dependent=False), gr.DQN(**REPLAY), {"normalize": False}),
    "vdn": (Fleet, gr.VDN(**REPLAY), {}),
    "qmix": (Fleet, gr.QMIX(**REPLAY, prioritized=True), {}),
    "sac_continuous": (HalfOpen, gr.SAC(**REPLAY, prioritized=True), {}),
    "sac_discrete": (Everything, gr.SAC(**REPLAY, n_steps=2), {}),
    "sac_teams": (partial(Teams, continuous=True), gr.SAC(**REPLAY, critic_only=["secret"]), {}),
    "reinforce": (Teams, gr.REINFORCE(**BATCH, samples=2, memory=True, entropy_coeff=0.1), {}),
    "imitation_expert": (Everything, gr.Imitation(**BATCH, expert=first_node), {}),
    "imitation_samples": (partial(Teams, continuous=True), gr.Imitation(**BATCH, samples=2), {}),
    "stock_loss": (Everything, StockDQN(**BATCH), {}),
    "own_actors": (Teams, OwnActors(**BATCH), {}),
    "job_shop": (partial(tasks.JobShop, jobs=5, machines=4, bounds=False), PPO(), {}),
    "swarm": (partial(tasks.Swarm, robots=3, egocentric=False), PPO(), {}),
    "routing": (partial(tasks.Routing, routers=6, ticks=3, link_state=False), PPO(), {}),
    "simple_spread": (partial(simple_spread, landmarks=False), PPO(), {}),
}
RUNS_OF_VERSION_7 = {
    "self_play": (partial(Duel, dependent=False), PPO(), {"self_play": True, "num_envs": 4}),
    "limits": (SlowAndWorn, PPO(limits={"wear": 100}), {}),
    "vdn_idle": (Fleet, gr.VDN(**REPLAY), {}),
}
COMMON = {"encoder": SMALL, "num_envs": 2, "validations": 0}


def for_both_teams(env):
    shared = small_encoder(env)
    hens = gr.GraphActor(env, group="hens", encoder=shared, memory=True)
    return [hens, gr.GraphQ(env, group="foxes", encoder=shared)]


# What was given to save_run.
SAVED = {"teams": (Teams, for_both_teams), "q": (Everything, module_of(gr.GraphQ))}
# The modules of a user's own loop.
MODULES = {
    "actor_dependent": (Duel, module_of(gr.GraphActor, group="red")),
    "actor_code": (Everything, module_of(gr.GraphActor, **PARTS)),
    "critic_truncated": (Teams, module_of(gr.GraphCritic, group="foxes")),
    "critic_waiting": (Duel, module_of(gr.GraphCritic, group="red")),
}


def resume_on(batch, name, folder, frames):
    """Resume a run with two updates, both from ``batch`` and with the same draws."""
    env, algorithm, arguments = RUNS[name]

    def stored_batch(self, frames):
        torch.manual_seed(0)
        np.random.seed(0)
        return batch.clone()

    mask = batch.get(("collector", "mask"), None)
    frames += 2 * (batch.numel() if mask is None else int(mask.sum()))
    learners = [gr.Learner, *_subclasses(gr.Learner)]
    patches = [patch.object(kind, "stored_batch", stored_batch) for kind in learners]
    try:
        for each in patches:
            each.start()
        return gr.train(
            env, algorithm, frames=frames, out=folder, resume=True, **COMMON | arguments
        )
    finally:
        patch.stopall()


def _subclasses(kind):
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]
