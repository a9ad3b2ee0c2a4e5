"""Graph-valued envs, PyG batches and GNN policies for TorchRL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphrl.algorithms.dqn import DQN, QMIX, VDN
    from graphrl.algorithms.ppo import PPO
    from graphrl.algorithms.sac import SAC
    from graphrl.algorithms.stock import set_keys
    from graphrl.batching.batcher import GraphBatch, GraphBatcher
    from graphrl.envs.batched.env import BatchedGraphEnv
    from graphrl.envs.check import check_env
    from graphrl.envs.protocol import Agents, Observation, Outcome
    from graphrl.envs.python.env import GraphEnv
    from graphrl.envs.random_policy import RandomPolicy
    from graphrl.envs.transforms.pack import PackGraphs
    from graphrl.envs.transforms.proximity import ProximityGraph
    from graphrl.envs.transforms.returns import AgentRewardSum
    from graphrl.envs.vector import vectorize
    from graphrl.inference.episode_stats import Evaluation
    from graphrl.inference.evaluation import evaluate
    from graphrl.integrations.gymnasium import from_gymnasium
    from graphrl.integrations.gymnasium_view import to_gymnasium
    from graphrl.integrations.pettingzoo import from_pettingzoo
    from graphrl.modules.actor import GraphActor
    from graphrl.modules.critic import GraphCritic
    from graphrl.modules.encoding import Embeddings
    from graphrl.modules.gnn.encoder import GraphEncoder
    from graphrl.modules.q import GraphQ
    from graphrl.plots.graphs import draw
    from graphrl.ragged.tensor import Ragged
    from graphrl.runs.loading import Run, load_run
    from graphrl.specs.actions import PerEdge, PerNode, SelectEdge, SelectNode
    from graphrl.specs.graph import GraphSpec, HeteroGraphSpec
    from graphrl.specs.leaves import NodeIndex
    from graphrl.storage.dataset import RolloutDataset
    from graphrl.storage.replay import GraphStorage
    from graphrl.storage.rollouts import Rollout, load_rollout, save_rollout
    from graphrl.training.trainer import train

__version__ = "0.1.0"

# Names load on first use, so that `graphrl --help` does not wait for torch.
_EXPORTS = {
    "specs.actions": ["PerEdge", "PerNode", "SelectEdge", "SelectNode"],
    "batching.batcher": ["GraphBatch", "GraphBatcher"],
    "storage.dataset": ["RolloutDataset"],
    "specs.graph": ["GraphSpec", "HeteroGraphSpec"],
    "specs.leaves": ["NodeIndex"],
    "ragged.tensor": ["Ragged"],
    "storage.rollouts": ["Rollout", "load_rollout", "save_rollout"],
    "storage.replay": ["GraphStorage"],
    "envs.batched.env": ["BatchedGraphEnv"],
    "envs.check": ["check_env"],
    "envs.python.env": ["GraphEnv"],
    "envs.protocol": ["Agents", "Observation", "Outcome"],
    "envs.transforms.proximity": ["ProximityGraph"],
    "envs.random_policy": ["RandomPolicy"],
    "envs.transforms.returns": ["AgentRewardSum"],
    "envs.transforms.pack": ["PackGraphs"],
    "envs.vector": ["vectorize"],
    "integrations.gymnasium": ["from_gymnasium"],
    "integrations.gymnasium_view": ["to_gymnasium"],
    "integrations.pettingzoo": ["from_pettingzoo"],
    "modules.actor": ["GraphActor"],
    "modules.critic": ["GraphCritic"],
    "modules.gnn.encoder": ["GraphEncoder"],
    "modules.encoding": ["Embeddings"],
    "modules.q": ["GraphQ"],
    "plots.graphs": ["draw"],
    "algorithms.dqn": ["DQN", "QMIX", "VDN"],
    "inference.episode_stats": ["Evaluation"],
    "inference.evaluation": ["evaluate"],
    "training.trainer": ["train"],
    "algorithms.ppo": ["PPO"],
    "runs.loading": ["Run", "load_run"],
    "algorithms.sac": ["SAC"],
    "algorithms.stock": ["set_keys"],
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
