"""Start a new run from the weights of another, or of a policy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from graphrl.agents.as_json import require_fit
from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
from graphrl.inference.fixed import FixedActor
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.networks import EncoderChoice, NetworkOptions, Networks, normalization_of
from graphrl.policy.policy import policies_in
from graphrl.policy.scaling import MODE, is_statistics
from graphrl.policy.values import GraphContinuousQ, GraphCritic, GraphQ, MonotonicMixer, SumMixer
from graphrl.runs.checkpoint import (
    Checkpoint,
    Tensors,
    add_prefix,
    first_difference,
    has_weights,
    strip_prefix,
    weight_difference,
    weights_of,
)
from graphrl.runs.folder import require_run
from graphrl.runs.loading import Run
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import (
    CUSTOM,
    algorithm_identity,
    dump_algorithm,
    refuse_custom,
    with_defaults,
)
from graphrl.runs.policies import Entry, actors_in, describe_policy, encoder_settings, form_of
from graphrl.runs.probe import make_probe, require_same_outputs
from graphrl.runs.record import has_code, require_same_code
from graphrl.runs.train_config import TrainConfig

_SAME_NETWORKS = "The encoder, the heads, the readout and critic_only must be the same."
_NETWORKS = (GraphCritic, GraphQ, GraphContinuousQ, MonotonicMixer, SumMixer, TensorDictParams)


@dataclass(frozen=True)
class WarmStart:
    """What ``init`` holds.

    Attributes:
        path: its run folder, if it has one.
        best: the weights of its actors. For a policy in memory, the header has what can be read
            off it.
        last: all the weights of the learner at the end of its run, if it had one.
        forms: for a policy in memory, the form of each group's actor.
    """

    path: Path | None
    best: Checkpoint
    last: Checkpoint | None = None
    forms: Mapping[str | None, dict[str, str]] = field(default_factory=dict)

    @property
    def _entries(self) -> dict[str | None, Entry]:
        return {entry["group"]: entry for entry in self.best.header["actors"]}

    def encoder_for(self, options: NetworkOptions) -> EncoderChoice:
        """That of ``options``, with the stored settings that it lacks. Other ones are refused."""
        require_same_code(self.best, options, self.path or "init", "train")
        stored = self.best.config["encoder"]
        if callable(options.encoder) or stored == CUSTOM:
            return options.encoder
        encoder = {**stored, **(options.encoder or {})}
        if plain := with_defaults(GraphEncoder, encoder):
            if difference := first_difference(plain | stored, plain, "encoder.{}"):
                raise _misfit(difference)
        return encoder

    def load_actors(self, actors: Sequence[nn.Module], networks: Networks) -> None:
        """Before a learner copies them for its targets. Of their statistics, only the modes."""
        require_fit(self.best.env_schema, networks.env_schema, "init", in_order=True)
        names = [group.name for group in networks.groups]
        if lacking := [name for name in names if name not in self._entries]:
            raise InputError(
                f"init has learned nothing for {lacking}, as it trained {list(self._entries)}."
            )
        loaded = []
        for name, actor in zip(names, actors, strict=True):
            weights = self._weights_for(name, actor)
            loaded.append({key: value for key, value in weights.items() if not is_statistics(key)})
            modes = {key: torch.zeros_like(weights[key]) for key in filter(is_statistics, weights)}
            for key, blank in modes.items():
                blank[MODE] = weights[key][MODE]
            actor.load_state_dict(weights | modes)
        if not all(map(has_weights, actors, loaded)):
            raise InputError("The groups of init have an encoder each: set shared_groups off.")

    def load_learner(self, learner: Learner, actors: Mapping[str | None, nn.Module]) -> None:
        """The critics of the same algorithm and groups, and then the actors with their scaling."""
        if self.last is not None and list(actors) == list(self._entries):
            theirs, ours = self.best.config["algorithm"], dump_algorithm(learner.algorithm)
            if algorithm_identity(theirs) == algorithm_identity(ours):
                _load_networks(learner, strip_prefix("learner", self.last.learner_state(learner)))
        for group, actor in actors.items():
            actor.load_state_dict(self._weights_for(group, actor))
        # Not the heads, as the bounds of an action may differ.
        require_same_outputs(actors.values(), self.best.tensors, "init", heads=False)

    def _weights_for(self, group: str | None, actor: nn.Module) -> Tensors:
        entry = self._entries[group]
        if entry["config"] is not None:
            for network in policies_in(actor):
                _require_same_kind(entry["config"], network.config.to_json())
        weights = self.best.weights(entry["weights"], actor)
        _require_fitting(weights, actor.state_dict(), _SAME_NETWORKS)
        if group in self.forms:
            if difference := first_difference(self.forms[group], form_of(actor), "the module {!r}"):
                raise _misfit(difference, _SAME_NETWORKS)
        return weights


def with_warm_start(config: TrainConfig) -> TrainConfig:
    """``config`` with a ``WarmStart`` as its ``init``.

    Weights suit only the scaling that they were trained with, so that is the default from then on.
    """
    if config.init is None:
        return config
    refuse_custom(config.init, "init")
    start = _open(config.init)
    stored = start.best.config["normalize"]
    if config.normalize is None:
        config = replace(config, normalize=stored)
    elif config.normalize == (stored is False):
        raise InputError(
            "init scales other inputs than this run would. Leave normalize out, so that it "
            "follows init."
        )
    return replace(config, init=start, encoder=start.encoder_for(config.network_options))


def _open(init: object) -> WarmStart:
    if isinstance(init, str | os.PathLike):
        path = Path(init).expanduser()
        require_run(path)
        return WarmStart(path, read_checkpoint(path / "best.safetensors"), _last_of(path))
    if not isinstance(init, Run):
        return _from_policy(init)
    start = replace(_from_policy(init.policy), path=init.path)
    start.best.header["config"] = init.config
    if init.learner_weights:
        return replace(start, last=Checkpoint({}, add_prefix("learner", init.learner_weights)))
    return replace(start, last=_last_of(init.path))


def _last_of(folder: Path | None) -> Checkpoint | None:
    """None if only the best weights were kept, or for a run from ``save_run``."""
    if folder is None or not (folder / "last.safetensors").exists():
        return None
    last = read_checkpoint(folder / "last.safetensors", mapped=True).only("learner")
    return last if last.tensors else None


def _from_policy(policy: object) -> WarmStart:
    learned = [actor for actor in actors_in(policy) if not isinstance(actor, FixedActor)]
    if not (learned and all(map(policies_in, learned))):
        raise TypeError(
            "init must be a run, its folder, or a policy such as run.policy or a GraphActor; got "
            f"a {type(policy).__name__}."
        )
    actors = {policies_in(actor)[0].group.name: actor for actor in learned}
    holder = nn.ModuleList(learned)
    env_schema = policies_in(holder)[0].config.schema
    header = describe_policy(holder, actors, env_schema)
    config = {
        "encoder": encoder_settings(header["actors"]) or CUSTOM,
        "normalize": normalization_of(holder),
        "heads": None,  # unknown for a policy, as is the readout: its forms show a difference
        "readout": None,
    }
    header |= {"config": config, "fingerprints": None}
    best = Checkpoint(header, holder.state_dict(prefix="policy.")).only("policy")
    if has_code(config):
        best.tensors.update(make_probe(learned, env_schema))
    return WarmStart(None, best, forms={name: form_of(actor) for name, actor in actors.items()})


@torch.no_grad()
def _load_networks(learner: Learner, stored: Tensors) -> None:
    """Not its other buffers, which are settings and schedules, nor the limits, which may change."""
    built, stored = (
        {name: weight for name, weight in side.items() if not name.startswith("limits.")}
        for side in (weights_of(learner), stored)
    )
    _require_fitting(stored, built, "For a new critic, pass the run's policy as init.")
    learned: set[Tensor] = {weight for weight in learner.parameters() if weight.requires_grad}
    for module in learner.modules():
        if isinstance(module, _NETWORKS):
            learned.update(module.parameters(), module.buffers())
    for name, tensor in built.items():
        if tensor in learned:
            tensor.copy_(stored[name])


def _require_same_kind(stored: Mapping[str, object], built: Mapping[str, object]) -> None:
    for what, key, value in (
        ("a policy of action values", "kind", "q"),
        ("memory", "memory", True),
    ):
        if stored[key] != built[key]:
            sides = ["init", "this algorithm"]
            has, lacks = sides if stored[key] == value else reversed(sides)
            raise _misfit(f"{has} has {what}, and {lacks} does not")


def _require_fitting(
    stored: Mapping[str, Tensor], built: Mapping[str, Tensor], advice: str
) -> None:
    if difference := weight_difference(stored, built):
        raise _misfit(difference, advice)


def _misfit(difference: str, advice: str = "") -> InputError:
    return InputError(f"init does not fit: {difference}. {advice}".strip())
