"""A GNN for Stable-Baselines3."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from graphrl.extras import needs

with needs("sb3"):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from graphrl.integrations.padded_network import PaddedNetwork


class GraphExtractor(BaseFeaturesExtractor):
    """A feature extractor for an env from ``to_gymnasium`` with ``max_nodes`` and ``max_edges``.

    The features are a summary of the graph. If the action is one selection, a score for each
    action comes before that, which is 0 where the action is illegal.

    Args:
        observation_space: Stable-Baselines3 passes it.
        env: the graph env, or its class, or a function that makes it. Only its specs are read.
        encoder: as for :func:`train`: the settings of a ``GraphEncoder``, or a function from the
            graph's spec to a module.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> from graphrl.tasks import VertexCover
        >>> env = gr.to_gymnasium(VertexCover(10), max_nodes=10, max_edges=100)
        >>> policy = {
        ...     "features_extractor_class": GraphExtractor,
        ...     "features_extractor_kwargs": {"env": VertexCover},
        ... }
        >>> model = PPO("MultiInputPolicy", env, policy_kwargs=policy)
    """

    def __init__(self, observation_space: Any, env: Any, encoder: Any = None) -> None:
        network = PaddedNetwork(observation_space, env, None, encoder)
        super().__init__(observation_space, network.options + network.width)
        self.network = network

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        summary, scores = self.network(observations)
        return torch.cat([scores, summary], 1)
