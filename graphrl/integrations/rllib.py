"""A GNN for RLlib."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from graphrl.errors import needs

with needs("rllib"):
    from gymnasium import spaces
    from ray.rllib.core.columns import Columns
    from ray.rllib.core.learner.utils import make_target_network
    from ray.rllib.core.rl_module.apis import (
        TARGET_NETWORK_ACTION_DIST_INPUTS,
        TargetNetworkAPI,
        ValueFunctionAPI,
    )
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.core.rl_module.torch import TorchRLModule

from graphrl.integrations.padded import PaddedNetwork
from graphrl.integrations.spaces import MASK
from graphrl.policy.actor import ILLEGAL
from graphrl.policy.fields import output_layer
from graphrl.settings import require_known

_KEYS = ("env", "group", "encoder", "normalize")
# RLlib adds these to every module's config.
_OF_RLLIB = {field.name for field in dataclasses.fields(DefaultModelConfig)}
# And one of these if the algorithm learns action values, as DQN and SAC do.
_OF_Q_LEARNING = ("double_q", "twin_q")


class GraphRLModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    """A policy and a value for an env from ``to_gymnasium`` or ``to_pettingzoo``, with masks.

    It trains with PPO, APPO and IMPALA. The action is one selection, one categorical value or one
    vector of floats. The keys of ``model_config`` are:

    - ``env``: the graph env as you train on it, or its class, or a function that makes it.
    - ``group``: the group to act for, if the env has several.
    - ``encoder``: as for :func:`train`: the settings of a ``GraphEncoder``, or a function from the
      graph's spec to a module.
    - ``normalize``: unless it is False, the features are scaled, as measured in a little random
      play on a copy of ``env``.

    Examples:
        >>> from ray.rllib.core.rl_module import RLModuleSpec
        >>> from graphrl.tasks import VertexCover
        >>> spec = RLModuleSpec(GraphRLModule, model_config={"env": VertexCover})
    """

    def setup(self) -> None:
        config, space = self.model_config or {}, self.action_space
        if any(key in config for key in _OF_Q_LEARNING):
            raise ValueError(
                "GraphRLModule has no action values, so of RLlib's algorithms it trains with PPO, "
                "APPO and IMPALA. For DQN or SAC, use gr.train with gr.DQN or gr.SAC."
            )
        for key in config.keys() - _OF_RLLIB:
            require_known(key, _KEYS, "key of model_config:")
        if "env" not in config:
            raise ValueError("GraphRLModule needs model_config={'env': ...}, for the env's specs.")
        self.network = PaddedNetwork(
            self.observation_space,
            config["env"],
            config.get("group"),
            config.get("encoder"),
            config.get("normalize", True),
        )
        is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        part, width = self.network.policy.group.parts[0], self.network.width
        # RLlib reads a vector's outputs as the means and the logarithms of the deviations.
        if not (isinstance(space, spaces.Discrete) or (is_vector and part.kind == "continuous")):
            raise ValueError(
                "GraphRLModule takes one selection, one categorical value or one vector of "
                f"floats, and the action is {space}."
            )
        self.value = nn.Sequential(nn.Linear(width, width), nn.ReLU(), output_layer(width, 1))

    def _forward(self, batch: dict[str, Any], **kwargs: object) -> dict[str, Tensor]:
        return {Columns.ACTION_DIST_INPUTS: self._forward_train(batch)[Columns.ACTION_DIST_INPUTS]}

    def _forward_train(self, batch: dict[str, Any], **kwargs: object) -> dict[str, Tensor]:
        embeddings, outputs = _run(self.network, batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: outputs, Columns.EMBEDDINGS: embeddings}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            embeddings, _ = self.network(batch[Columns.OBS])
        return self.value(embeddings).squeeze(-1)

    def make_target_networks(self) -> None:
        self.target = make_target_network(self.network)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.network, self.target)]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: _run(self.target, batch[Columns.OBS])[1]}


def _run(network: nn.Module, observations: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The embeddings, and the inputs of a distribution that obeys the mask."""
    embeddings, outputs = network(observations)
    if MASK in observations:
        outputs = outputs.masked_fill(observations[MASK] == 0, ILLEGAL)
    return embeddings, outputs
