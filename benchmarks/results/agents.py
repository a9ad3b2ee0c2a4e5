"""The tasks with many agents, against tuned rules."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

import graphrl as gr
from benchmarks.results.experiment import SEED, Experiment, Table, Trial
from benchmarks.results.rules import Assignment, Steering, planned_delay
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.traffic import Traffic
from graphrl.integrations.vmas import navigation
from graphrl.tasks import Routing, Swarm, VertexCover
from graphrl.tasks.swarm.reference import Repulsion

Figures = dict[str, float]
Policy = Callable[[TensorDictBase], TensorDictBase]
MakeEnv = Callable[..., EnvBase]


def means(policy: Policy, env: MakeEnv, episodes: int, seed: int = SEED) -> Figures:
    return gr.evaluate(policy, env, episodes=episodes, seed=seed).means()


def swarm(policy: Policy) -> Figures:
    # The config's length was first chosen on the episodes of SEED.
    found = means(policy, partial(Swarm, 100, egocentric=True), 20, seed=2 * SEED)
    return {
        "arrived, %": 100 * found["arrived"],
        "collisions in 100 trips": 100 * found["collisions"],
        "steps": found["length"],
        "return": found["return"],
    }


def swarm_others(data: Path) -> Table:
    return {
        "steering with repulsion": swarm(Swarm.baseline),
        "steering straight": swarm(Repulsion(strength=0)),
    }


def routing(policy: Policy, link_state: bool = True) -> Figures:
    found = means(policy, partial(Routing, 50, link_state=link_state), 100)
    return {"ticks a packet": found["delay"]}


def routing_others(data: Path) -> Table:
    networks = {}

    class Planned(Routing):
        def new_episode(self) -> None:
            super().new_episode()
            networks.setdefault(self, self._network)  # only each env's first episode counts

    env = partial(Planned, 50, link_state=False)
    gr.evaluate(Routing.baseline, env, episodes=100, seed=SEED, num_envs=100)
    assert len(networks) == 100
    return {
        "the tuned rule, on the same features": routing(Routing.baseline),
        "the tuned rule, without `link_state`": routing(Routing.baseline, link_state=False),
        "a central planner": {"ticks a packet": fmean(map(planned_delay, networks.values()))},
    }


def returns(policy: Policy, env: MakeEnv, agents: int) -> Figures:
    """With that many agents, and with twice as many."""
    return {
        f"{count} agents": means(policy, partial(env, count), 100)["agents/return"]
        for count in (agents, 2 * agents)
    }


def with_and_without_edges(
    config: str,
    env: MakeEnv,
    agents: int,
    trial: Trial,
    raw_settings: Sequence[str] = (),
) -> Table:
    """``raw_settings`` override the config for the network without edges."""
    name = "the network on raw observations"
    alone = trial.train(config, "env_args.edges=false", *raw_settings, name=name).policy
    return {
        "policy": returns(trial.train(config).policy, env, agents),
        "raw observations, no edges": returns(alone, partial(env, edges=False), agents),
    }


def traffic(policy: Policy, **options: bool) -> Figures:
    return {
        name: means(policy, partial(Traffic, name, **options), 5)["delay"]
        for name in ("cologne8", "ingolstadt7")
    }


def traffic_policies(trial: Trial) -> Table:
    varied = ["env_args.scenario=[cologne1,cologne3,cologne8]", "env_args.demand=[0.8,1.6]"]
    on_three = trial.train("traffic", *varied, "frames=90000", name="three networks")
    return {
        "trained on cologne8": traffic(trial.train("traffic").policy),
        "trained on three networks, with varied demand": traffic(on_three.policy),
    }


def traffic_others(data: Path) -> Table:
    return {
        "max-pressure": traffic(Traffic.baseline),
        "the network's fixed plans": traffic(Traffic.baseline, fixed_time=True),
    }


def federated(trial: Trial) -> Table:
    settings = ["vertex_cover", "frames=122880", "validations=6"]
    clients = ["--rounds=6", "--client=env_args.family=ba", "--client=env_args.family=er"]
    runs = {
        "central": trial.train(*settings, name="central training"),
        "federated": trial.train(*settings, *clients, command="federate", name="Flower"),
    }
    families = {"Barabási-Albert": "ba", "Erdős-Rényi": "er"}
    return {
        name: {
            title: means(run.policy, partial(VertexCover, 100, family), 256)["cover"]
            for title, family in families.items()
        }
        for name, run in runs.items()
    }


spread = partial(simple_spread, landmarks=True)
# On raw observations, these do better than the settings that suit the graph.
RAW_SPREAD = [
    *("num_envs=64", "validations=5", "encoder.hidden=64"),
    *("algorithm.frames_per_batch=1600", "algorithm.minibatch_size=200", "algorithm.epochs=5"),
    *("algorithm.lr=0.002", "algorithm.gamma=0.95", "algorithm.lmbda=0.8"),
]

ALONE = ["encoder={whole: null, derived: []}"]  # else an agent would see the others all the same

EXPERIMENTS = {
    "swarm": Experiment(lambda trial: {"policy": swarm(trial.train("swarm").policy)}, swarm_others),
    "routing": Experiment(
        lambda trial: {"policy": routing(trial.train("routing").policy)}, routing_others, digits=3
    ),
    "simple_spread": Experiment(
        partial(with_and_without_edges, "simple_spread", spread, 3, raw_settings=RAW_SPREAD),
        lambda data: {"assignment and steering": returns(Assignment(), spread, 3)},
        digits=2,
    ),
    "navigation": Experiment(
        partial(with_and_without_edges, "navigation", navigation, 4, raw_settings=ALONE),
        lambda data: {"steering with repulsion": returns(Steering(), navigation, 4)},
        digits=2,
    ),
    "traffic": Experiment(traffic_policies, traffic_others),
    "federated": Experiment(federated, digits=2),
}
