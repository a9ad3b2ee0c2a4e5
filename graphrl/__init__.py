"""Graph-valued envs, PyG batches and GNN policies for TorchRL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphrl.data.actions import PerEdge, PerNode, SelectEdge, SelectNode
    from graphrl.data.batcher import GraphBatch, GraphBatcher
    from graphrl.data.dataset import RolloutDataset
    from graphrl.data.graph_spec import GraphSpec, HeteroGraphSpec
    from graphrl.data.leaf_specs import NodeIndex
    from graphrl.data.ragged import Ragged
    from graphrl.data.rollouts import Rollout, load_rollout, save_rollout
    from graphrl.data.storage import GraphStorage
    from graphrl.envs.batched import BatchedGraphEnv
    from graphrl.envs.check import check_env
    from graphrl.envs.graph_env import GraphEnv
    from graphrl.envs.protocol import Agents, Observation, Outcome
    from graphrl.envs.proximity import ProximityGraph
    from graphrl.envs.random_policy import RandomPolicy
    from graphrl.envs.returns import AgentRewardSum
    from graphrl.envs.transforms import PackGraphs
    from graphrl.envs.vector import vectorize
    from graphrl.integrations.gymnasium import from_gymnasium
    from graphrl.integrations.gymnasium_view import to_gymnasium
    from graphrl.integrations.pettingzoo import from_pettingzoo
    from graphrl.modules.actor import GraphActor
    from graphrl.modules.critic import GraphCritic
    from graphrl.modules.encoder import GraphEncoder
    from graphrl.modules.q import GraphQ
    from graphrl.plots.graphs import draw
    from graphrl.training.dqn import DQN, QMIX, VDN
    from graphrl.training.episode_stats import Evaluation
    from graphrl.training.evaluation import evaluate
    from graphrl.training.loop import train
    from graphrl.training.ppo import PPO
    from graphrl.training.runs import Run, load_run
    from graphrl.training.sac import SAC
    from graphrl.training.stock import set_keys

__version__ = "0.1.0"

# Names load on first use, so that `graphrl --help` does not wait for torch.
_EXPORTS = {
    "data.actions": ["PerEdge", "PerNode", "SelectEdge", "SelectNode"],
    "data.batcher": ["GraphBatch", "GraphBatcher"],
    "data.dataset": ["RolloutDataset"],
    "data.graph_spec": ["GraphSpec", "HeteroGraphSpec"],
    "data.leaf_specs": ["NodeIndex"],
    "data.ragged": ["Ragged"],
    "data.rollouts": ["Rollout", "load_rollout", "save_rollout"],
    "data.storage": ["GraphStorage"],
    "envs.batched": ["BatchedGraphEnv"],
    "envs.check": ["check_env"],
    "envs.graph_env": ["GraphEnv"],
    "envs.protocol": ["Agents", "Observation", "Outcome"],
    "envs.proximity": ["ProximityGraph"],
    "envs.random_policy": ["RandomPolicy"],
    "envs.returns": ["AgentRewardSum"],
    "envs.transforms": ["PackGraphs"],
    "envs.vector": ["vectorize"],
    "integrations.gymnasium": ["from_gymnasium"],
    "integrations.gymnasium_view": ["to_gymnasium"],
    "integrations.pettingzoo": ["from_pettingzoo"],
    "modules.actor": ["GraphActor"],
    "modules.critic": ["GraphCritic"],
    "modules.encoder": ["GraphEncoder"],
    "modules.q": ["GraphQ"],
    "plots.graphs": ["draw"],
    "training.dqn": ["DQN", "QMIX", "VDN"],
    "training.episode_stats": ["Evaluation"],
    "training.evaluation": ["evaluate"],
    "training.loop": ["train"],
    "training.ppo": ["PPO"],
    "training.runs": ["Run", "load_run"],
    "training.sac": ["SAC"],
    "training.stock": ["set_keys"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphrl' has no attribute {name!r}")
    home = f"graphrl.{_HOMES[name]}"
    try:
        globals()[name] = getattr(importlib.import_module(home), name)
    except ModuleNotFoundError:
        if not home.startswith(("graphrl.integrations", "graphrl.plots")):
            raise
        # A missing extra is an error at the call, so that help() and `import *` still work.
        return lambda *args, **kwargs: getattr(importlib.import_module(home), name)(*args, **kwargs)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
