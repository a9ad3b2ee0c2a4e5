"""A GNN for Stable-Baselines3."""

from __future__ import annotations

import torch
from torch import Tensor

from graphrl.errors import needs

with needs("sb3"):
    from gymnasium import Space
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from graphrl.integrations.padded import EnvSource, PaddedNetwork
from graphrl.policy.networks import EncoderChoice


class GraphExtractor(BaseFeaturesExtractor):
    """A feature extractor for an env from ``to_gymnasium`` with ``max_nodes`` and ``max_edges``.

    The features are a summary of the graph. If the action is one selection, a score for each
    action comes before that, which is 0 where the action is illegal.

    Args:
        observation_space: Stable-Baselines3 passes it.
        env: the graph env as you train on it, or its class, or a function that makes it.
        encoder: as for :func:`train`: the settings of a ``GraphEncoder``, or a function from the
            graph's spec to a module.
        normalize: scale the features, as measured in a little random play on a copy of ``env``.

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

    def __init__(
        self,
        observation_space: Space,
        env: EnvSource,
        encoder: EncoderChoice = None,
        normalize: bool = True,
    ) -> None:
        network = PaddedNetwork(observation_space, env, None, encoder, normalize)
        if not network.options:  # Stable-Baselines3's own layers turn the summary into the action
            network.policy.heads.clear()
        super().__init__(observation_space, network.options + network.width)
        self.network = network

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        summary, scores = self.network(observations)
        return torch.cat([scores, summary], 1)
