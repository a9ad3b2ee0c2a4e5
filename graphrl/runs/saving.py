"""Save a policy from a user's own loop as a run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.networks import EncoderChoice, NetworkOptions, join_actors
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import vectorized
from graphrl.errors import InputError
from graphrl.inference.fixed import FixedActor
from graphrl.policy.actor import GraphActor
from graphrl.policy.heads import HeadFactory
from graphrl.policy.pooling import ReadoutFactory
from graphrl.policy.probing import evaluating
from graphrl.policy.q import EpsilonGreedy, GraphQ
from graphrl.policy.trunk import normalization_of, trunks_of
from graphrl.runs.actors import describe_actor, describe_encoders, form_of
from graphrl.runs.algorithm_section import OWN_LOOP
from graphrl.runs.folder import lock_run, remove, write_config
from graphrl.runs.loading import make_policy
from graphrl.runs.record import Record, describe_env, describe_networks
from graphrl.runs.state import add_prefix
from graphrl.storage.files import StrPath

Network = GraphActor | GraphQ


def save_run(
    path: StrPath,
    policy: TensorDictModuleBase | Sequence[TensorDictModuleBase],
    env: Callable[..., EnvBase],
    *,
    frames: int = 0,
    encoder: EncoderChoice = None,
    heads: Mapping[str, HeadFactory] | None = None,
    readout: ReadoutFactory | None = None,
    overwrite: bool = False,
) -> None:
    """Save a policy that you trained yourself, for ``load_run`` and the commands.

    The run holds no optimiser and no metrics, so it cannot be resumed.

    Args:
        path: the run folder.
        policy: a ``GraphActor``, a ``GraphQ`` or its ``policy()``. For several groups, a list or a
            ``TensorDictSequential`` with one for each. A ``GraphQ`` is saved as its greedy policy.
        env: the env class, or a function that makes the env, as for ``train``.
        frames: how many env steps it was trained on.
        encoder: as for ``train``. It is needed only if you gave the encoder code, or wrote it.
        heads: as for ``train``, if the policy has your own.
        readout: as for ``train``, if the policy has your own.
        overwrite: replace a run that is already in ``path``.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> gr.save_run("runs/own", gr.GraphActor(VertexCover()), VertexCover)
        >>> policy = gr.load_run("runs/own").policy
    """
    if not isinstance(frames, int) or frames < 0:
        raise InputError(f"frames must be a whole number from 0 up, got {frames!r}.")
    with seeded(0), vectorized(env, 1) as sample:
        env_schema, state = EnvSchema.of(sample), sample.reset()
    networks = _by_group(_networks_in(policy), env_schema)
    encoders = [network.trunk.encoder for network in networks]
    if encoder is None:
        encoder = describe_encoders([network.trunk for network in networks])
    if encoder is None:
        raise InputError(
            "The policy's encoder has code of yours. Pass encoder= as train takes it, here and to "
            "load_run."
        )
    options = NetworkOptions(encoder, heads, readout)
    section = {
        "name": OWN_LOOP,
        "shared_groups": len(set(encoders)) == 1,
        "actors": [describe_actor(network) for network in networks],
    }
    greedy = join_actors([own.policy() if isinstance(own, GraphQ) else own for own in networks])
    rebuilt = make_policy(section, None, env_schema, options)
    _require_same_form(greedy, rebuilt)
    _require_same_embeddings(greedy, rebuilt, state)
    name, arguments = describe_env(env)
    described, fingerprints = describe_networks(options)
    config = {"env": name, "env_args": arguments, "algorithm": section, **described}
    config |= {"normalize": normalization_of(greedy), "frames": frames}
    record = Record(config, dump_env_schema(env_schema), fingerprints)
    folder, tensors = Path(path), add_prefix("policy", greedy.state_dict())
    with lock_run(folder, overwrite=overwrite, resume=False):
        # Each file is replaced in one step, so a loop that saves often always has a whole policy.
        write_config(folder, record.config)
        for checkpoint in ("last", "best"):
            record.write(folder / f"{checkpoint}.safetensors", tensors, {"frames": frames})
        remove(folder / "metrics")


def _networks_in(policy: object) -> list[Network]:
    if isinstance(policy, TensorDictSequential):
        policy = list(policy.module)
    if isinstance(policy, list | tuple):
        return [network for member in policy for network in _networks_in(member)]
    if isinstance(policy, FixedActor):
        raise InputError("save_run takes no fixed groups. To store them, pass out= to train.")
    if isinstance(policy, EpsilonGreedy):
        policy = policy.q
    if not isinstance(policy, Network) or type(policy) not in (GraphActor, GraphQ):
        raise TypeError(
            "save_run takes a GraphActor or a GraphQ, or a list with one for each group; got a "
            f"{type(policy).__name__}. For another module, write a gr.Algorithm that makes it."
        )
    return [policy]


def _by_group(networks: list[Network], env_schema: EnvSchema) -> list[Network]:
    """The networks in the order of the env's groups."""
    for network in networks:
        if dump_env_schema(network.trunk.env_schema.whole) != dump_env_schema(env_schema):
            raise InputError("The policy was built for an env with other fields or actions.")
    ordered = []
    for group in env_schema.groups:
        own = [network for network in networks if network.trunk.group.name == group.name]
        if len(own) != 1:
            raise InputError(f"{group.label} needs one network in the policy, and has {len(own)}.")
        ordered += own
    return ordered


def _require_same_form(policy: nn.Module, rebuilt: nn.Module) -> None:
    """Find out now if ``load_run`` would build something else, while the weights still exist."""
    own, other = form_of(policy), form_of(rebuilt)
    for name in [*own, *other]:
        if own.get(name) != other.get(name):
            raise InputError(
                f"load_run would not build this policy again: {name} is {own.get(name)}, and "
                f"would be {other.get(name)}. Pass the encoder=, heads= and readout= that it was "
                "made with."
            )


def _require_same_embeddings(policy: nn.Module, rebuilt: nn.Module, state: TensorDictBase) -> None:
    """Modules of one form may still differ in a setting that is no weight."""
    rebuilt.load_state_dict(policy.state_dict())
    embeddings = []
    for own in (copy.deepcopy(policy).cpu().float(), rebuilt):
        with evaluating(own):
            trunks = trunks_of(own)
            embeddings.append(torch.cat([trunk(state).agents.flatten() for trunk in trunks]))
    if not torch.allclose(embeddings[0], embeddings[1], atol=1e-5):
        raise InputError(
            "load_run would build a policy that gives other outputs. Pass the encoder= and "
            "readout= that this one was made with."
        )
