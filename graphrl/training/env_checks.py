"""Before training starts, find the envs that it would go wrong on."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import base_of
from graphrl.envs.stacked import StackedEnv
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError

_CALLER_OF_TRAIN = 5


def check_env_fits(vector: EnvBase, env_schema: EnvSchema, device: torch.device) -> None:
    _warn_of_running_statistics(vector)
    _require_dtypes(vector, device)
    _warn_of_unread_observation(vector, env_schema)


def _warn_of_running_statistics(vector: EnvBase) -> None:
    base = base_of(vector)
    env = base.envs[0] if isinstance(base, StackedEnv) else vector
    for module in env.modules():
        if isinstance(module, VecNorm | VecNormV2):
            warnings.warn(
                f"Each env keeps its own {type(module).__name__} statistics, and a run stores "
                "none. So the policy will see other values in validation and later use. Leave "
                "it out, as train scales the features itself.",
                stacklevel=_CALLER_OF_TRAIN,
            )


def _warn_of_unread_observation(vector: EnvBase, env_schema: EnvSchema) -> None:
    """Any other name at the root is an extra, but this is where TorchRL's policies look."""
    if "observation" in vector.full_observation_spec.keys() and env_schema.key[0] != "observation":
        warnings.warn(
            "The policy reads the graph, and will not see the 'observation' beside it. Move that "
            "into the graph, and declare it in GraphSpec(context=...).",
            stacklevel=_CALLER_OF_TRAIN,
        )


def _require_dtypes(vector: EnvBase, device: torch.device) -> None:
    """Apple's mps has no float64."""
    for key, spec in vector.specs.items(True, True):
        if spec is not None and spec.dtype == torch.float64:
            try:
                torch.zeros(1, dtype=torch.float64).to(device)
            except TypeError:
                raise InputError(
                    f"The env's {key[2:]} is float64, which {device} cannot hold. Declare it as "
                    "float32, or append TorchRL's DoubleToFloat to the env."
                ) from None


def require_same_schema(env_schema: EnvSchema, validation: Callable[..., EnvBase]) -> None:
    with vectorized(validation, 1) as env:
        if dump_env_schema(EnvSchema.of(env)) != dump_env_schema(env_schema):
            raise InputError("The validation env must have the same fields and actions as the env.")
