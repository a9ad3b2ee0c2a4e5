"""Describe graphrl's own actors as plain values, and build them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.agents.groups import AgentGroup
from graphrl.algorithms.networks import Networks
from graphrl.policy.actor import GraphActor
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.q import GraphQ
from graphrl.policy.scaling import is_statistics
from graphrl.policy.trunk import Trunk


def describe_actor(network: GraphActor | GraphQ) -> dict[str, Any]:
    if isinstance(network, GraphQ):
        return {"network": "q"}
    described = {"network": "actor", "memory": network.memory is not None}
    hidden = sorted(network.trunk.env_schema.hidden)
    return described | {"critic_only": hidden} if hidden else described


def build_actor(
    described: Mapping[str, Any], networks: Networks, group: AgentGroup
) -> TensorDictModuleBase:
    if described["network"] == "q":
        return networks.q(group, share="policy").policy()
    hidden = described.get("critic_only", ())
    return networks.actor(group, memory=described["memory"], critic_only=hidden)


def describe_encoders(trunks: Sequence[Trunk]) -> dict[str, Any] | None:
    """The ``encoder`` argument that makes them; None if one has a user's code."""
    by_group = {}
    for trunk in trunks:
        if type(trunk.encoder) is not GraphEncoder or trunk.encoder._plain_arguments is None:
            return None
        by_group[str(trunk.group.name)] = trunk.encoder._plain_arguments
    first = next(iter(by_group.values()))
    return first | {name: own for name, own in by_group.items() if own != first}


def form_of(policy: nn.Module) -> dict[str, str]:
    """The class and settings of each module, and the shape of each weight."""
    form = {
        name: f"{type(module).__name__}({module.extra_repr()})"
        for name, module in policy.named_modules(remove_duplicate=False)
    }
    weights = {name: own for name, own in policy.state_dict().items() if not is_statistics(name)}
    return form | {name: str(list(value.shape)) for name, value in weights.items()}
