"""Save a policy from a user's own loop as a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.seeding import seeded
from graphrl.envs.vectors import vectorized
from graphrl.errors import InputError
from graphrl.inference.fixed import FixedActor
from graphrl.policy.actor import GraphActor, join_actors
from graphrl.policy.gnn.encoder import encoder_defaults
from graphrl.policy.heads import HeadFactory
from graphrl.policy.networks import EncoderChoice, NetworkOptions, normalization_of
from graphrl.policy.trunk import ReadoutFactory
from graphrl.policy.values import GraphQ, QActor
from graphrl.runs.checkpoint import Checkpoint, Tensors, add_prefix
from graphrl.runs.folder import begin_run, has_checkpoint, lock_run, write_config
from graphrl.runs.names import OWN_LOOP, describe_env
from graphrl.runs.policies import (
    actors_in,
    describe_policy,
    encoder_settings,
    form_difference,
    rebuild,
)
from graphrl.runs.probe import make_probe, require_same_outputs
from graphrl.runs.record import describe_networks, has_code
from graphrl.storage.files import StrPath


def save_run(
    path: StrPath,
    policy: TensorDictModuleBase | Sequence[TensorDictModuleBase],
    env: Callable[..., EnvBase] | EnvBase,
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
        env: the env class, or a function that makes the env, as for ``train``. With an instance,
            such as an :class:`EnvSpecs`, the commands cannot make the env again.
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
    with seeded(0), nullcontext(env) if isinstance(env, EnvBase) else vectorized(env, 1) as sample:
        env_schema = EnvSchema.of(sample)
    actors = _by_group(policy, env_schema)
    greedy, options = join_actors(list(actors.values())), NetworkOptions(encoder, heads, readout)
    header = describe_policy(greedy, actors, env_schema)
    with encoder_defaults(header["encoder_defaults"]):
        rebuilt = rebuild(header["actors"], options)
    if rebuilt is None:
        raise InputError(
            "The policy's encoder has code of yours. Pass encoder= as train takes it, here and to "
            "load_run."
        )
    probe = make_probe([greedy], env_schema)
    _require_same_policy(greedy, join_actors(rebuilt), probe)

    name, arguments = describe_env(env)
    options = replace(options, encoder=encoder or encoder_settings(header["actors"]))
    networks, fingerprints = describe_networks(options)
    config = {"env": name, "env_args": arguments, "algorithm": {"name": OWN_LOOP}, **networks}
    config |= {"normalize": normalization_of(greedy), "frames": frames}
    record = Checkpoint(header | {"config": config, "fingerprints": fingerprints}, {})
    folder, tensors = Path(path).expanduser(), add_prefix("policy", greedy.state_dict())
    tensors |= probe if has_code(config) else {}
    with lock_run(folder, overwrite=overwrite, resume=False):
        if not has_checkpoint(folder):
            write_config(folder, config)  # which marks the folder as a run
        # Each file is replaced in one step, so a loop that saves often always has a whole policy.
        for checkpoint in ("last", "best"):
            record.write(folder / f"{checkpoint}.safetensors", tensors, frames=frames)
        begin_run(folder, config)


def _by_group(policy: object, env_schema: EnvSchema) -> dict[str | None, TensorDictModuleBase]:
    """The actors in the order of the env's groups."""
    found: dict[str | None, list[TensorDictModuleBase]] = {g.name: [] for g in env_schema.groups}
    for actor in actors_in(policy):
        if isinstance(actor, FixedActor):
            raise InputError("save_run takes no fixed groups. To store them, pass out= to train.")
        module = actor.q if isinstance(actor, QActor) else actor
        if type(module) not in (GraphActor, GraphQ):
            raise TypeError(
                "save_run takes a GraphActor or a GraphQ, or a list with one for each group; got a "
                f"{type(module).__name__}. For another module, write a gr.Algorithm that makes it."
            )
        require_fit(module.network.env_schema, env_schema, "The policy", in_order=True)
        found[module.group.name].append(module.policy() if type(module) is GraphQ else module)
    for group in env_schema.groups:
        if (count := len(found[group.name])) != 1:
            raise InputError(f"{group.label} needs one network in the policy, and has {count}.")
    return {name: actor for name, (actor,) in found.items()}


def _require_same_policy(policy: nn.Module, rebuilt: nn.Module, probe: Tensors) -> None:
    """Find out now if ``load_run`` would build something else, while the weights still exist."""
    if difference := form_difference(policy, rebuilt):
        raise InputError(
            f"load_run would not build this policy again: {difference}. Pass the encoder=, heads= "
            "and readout= that it was made with."
        )
    rebuilt.load_state_dict(policy.state_dict())
    require_same_outputs([rebuilt], probe, "this policy")
