"""What each version was asked to write into its ``runs`` and ``modules``."""

from functools import partial

import torch
from torch_geometric.nn import GCNConv, GraphConv, TransformerConv
from torchrl.envs import ExplorationType, InitTracker, set_exploration_type

import graphrl as gr
from graphrl import tasks
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.traffic import Traffic
from graphrl.integrations.vmas import navigation
from tests.formats.envs import Duel, EveryPart, Everything, Fleet, HalfOpen

OLD_SPREAD = partial(simple_spread, landmarks=False)
SMALL = {"hidden": 4, "depth": 1}
PLAIN = {"conv": "sage", "reverse": False, "whole": None, "derived": ()}  # the defaults they had
REPLAY = {"frames_per_batch": 8, "warmup_frames": 0, "updates": 2, "buffer_size": 16, "lr": 0.05}
PPO = partial(gr.PPO, frames_per_batch=8, lr=0.05)


def transformer(inputs, outputs, edge_dim):
    return TransformerConv(inputs, outputs, edge_dim=edge_dim)


class OwnEncoder(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.conv = GCNConv(2, 4)

    def forward(self, data):
        return self.conv(data.x, data.edge_index)


RUNS = {
    "sage": (Everything, PPO(), SMALL | {"reverse": True}),
    "gin": (Everything, PPO(shared_critic=False, pooling="sum"), SMALL | {"conv": "gin"}),
    "gatv2": (Everything, gr.DQN(**REPLAY), SMALL | {"conv": "gatv2", "reverse": True}),
    "gcn": (Everything, gr.SAC(**REPLAY), SMALL | {"conv": "gcn"}),
    "layer_class": (Everything, PPO(), SMALL | {"conv": GraphConv}),
    "layer_function": (Everything, PPO(), SMALL | {"conv": transformer}),
    "own_encoder": (Everything, PPO(), OwnEncoder),
    "memory": (EveryPart, PPO(memory=True), SMALL),
    "half_open_ppo": (HalfOpen, PPO(), SMALL),
    "half_open_sac": (HalfOpen, gr.SAC(**REPLAY), SMALL),
    "fleet_ppo": (Fleet, PPO(memory=True), SMALL | {"conv": "gatv2", "reverse": True}),
    "fleet_vdn": (Fleet, gr.VDN(**REPLAY), SMALL | {"conv": "gin"}),
    "fleet_qmix": (Fleet, gr.QMIX(**REPLAY), SMALL),
    "vertex_cover": (partial(tasks.VertexCover, nodes=12), PPO(pooling="sum"), SMALL),
    "max_cut": (partial(tasks.MaxCut, nodes=8), gr.DQN(**REPLAY), SMALL),
    "job_shop": (partial(tasks.JobShop, jobs=5, machines=4, bounds=False), PPO(), SMALL),
    "swarm": (partial(tasks.Swarm, robots=3, egocentric=False), PPO(), SMALL),
    "routing": (
        partial(tasks.Routing, routers=6, ticks=3, link_state=False),
        PPO(),
        SMALL | {"reverse": True},
    ),
    "traffic": (partial(Traffic, "cologne1", seconds=60), PPO(), SMALL),
    "simple_spread": (OLD_SPREAD, PPO(), SMALL),
    "navigation": (navigation, PPO(), SMALL),
}
# These have the weights that version 2 added.
RUNS_OF_VERSION_2 = ["layer_class", "half_open_sac", "fleet_ppo", "gatv2"]
# These have the statistics of features and rewards that version 3 added.
RUNS_OF_VERSION_3 = ["own_encoder", "half_open_sac", "fleet_ppo", "gatv2"]
# Version 4 added passing, dependent parts, turns, hidden fields and an encoder for each group.
LATER_RUNS = {
    "duel_ppo": (Duel, PPO(critic_only=["secret"]), SMALL | {"blue": {"conv": "gin"}}),
    "duel_dqn": (partial(Duel, dependent=False), gr.DQN(**REPLAY), SMALL),
}
RUNS_OF_VERSION_4 = ["duel_ppo", "duel_dqn"]


def small_encoder(env, **options):
    return gr.GraphEncoder(env.observation_spec["graph"], **PLAIN | SMALL | options)


def module_of(kind, **options):
    return lambda env, **more: kind(env, encoder=small_encoder(env), **options, **more)


ENCODERS = {
    conv: partial(small_encoder, conv=conv, reverse=True)
    for conv in ("sage", "gin", "gatv2", "gcn")
}
MODULES = {
    "actor": (EveryPart, module_of(gr.GraphActor)),
    "actor_half_open": (HalfOpen, module_of(gr.GraphActor)),
    "actor_memory": (Fleet, module_of(gr.GraphActor, memory=True)),
    "critic": (Everything, module_of(gr.GraphCritic, pooling="sum")),
    "critic_group": (Fleet, module_of(gr.GraphCritic)),
    "q": (Everything, module_of(gr.GraphQ)),
    "q_group": (Fleet, module_of(gr.GraphQ)),
}


def greedy_rollout(module, make_env, actions=None):
    """Three steps with all that ``module`` writes. The env takes ``actions``, if there are any."""
    env = gr.vectorize(make_env, 2)
    action_keys, module = env.action_keys, getattr(module, "q", module)
    if "is_init" in module.in_keys:
        env = env.append_transform(InitTracker())
    env.set_seed(0)
    steps, state = [], env.reset()
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        for time in range(3):
            state = module(env.rand_action(state))
            steps.append(state.clone())
            if actions is not None:
                state.update(actions[:, time].select(*action_keys))
            state = env.step_mdp(env.step(state))
    env.close()
    return torch.stack(steps, 1), env
