"""Start a new run from the weights of another, or of a policy."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from graphrl.agents.as_json import dump_env_schema, schema_difference
from graphrl.algorithms.base import Learner
from graphrl.algorithms.networks import NetworkOptions, Networks
from graphrl.errors import InputError
from graphrl.inference.fixed import without_fixed
from graphrl.policy.critic import GraphCritic
from graphrl.policy.q import GraphQ
from graphrl.policy.reuse import Together
from graphrl.policy.scaling import is_statistics
from graphrl.policy.trunk import normalization_of, trunks_of
from graphrl.runs.actors import describe_encoders, form_of
from graphrl.runs.agreement import Fingerprints, warn_of_other_networks
from graphrl.runs.algorithm_section import dump_algorithm, identity
from graphrl.runs.folder import require_run
from graphrl.runs.loading import Run
from graphrl.runs.migrations import Checkpoint, read_checkpoint
from graphrl.runs.names import CUSTOM
from graphrl.runs.record import describe_networks, network_fingerprints, stored_network_options
from graphrl.runs.state import Tensors, strip_prefix, weights_of
from graphrl.storage.files import malformed

_SAME_NETWORKS = "The encoder, the heads, the readout and critic_only must be the same."


@dataclass
class WarmStart:
    """What ``init`` holds.

    Attributes:
        name: what a config calls it.
        config: that of its run. For a lone policy, the settings that can be read off it.
        groups: those that learned.
        policy: the weights of their actors.
        learner: all the weights of the learner at the end of its run, if it had one.
        form: for a policy in memory, the class and settings of each module.
        chose_normalize: whether the new run took its ``normalize`` from here.
    """

    name: str
    config: Mapping[str, Any]
    env_schema: dict[str, Any]
    groups: list[str | None]
    policy: Checkpoint
    learner: Checkpoint | None = None
    fingerprints: Fingerprints | None = None
    form: dict[str, str] = field(default_factory=dict)
    chose_normalize: bool = False

    def network_options(self, given: NetworkOptions) -> NetworkOptions:
        """``given``, with the stored encoder's settings that it lacks. Others are refused."""
        if "algorithm" in self.config:  # that of a run, which says whether it had code
            stored_network_options(self.config, given, self.name, "train")
            warn_of_other_networks(self.fingerprints, network_fingerprints(given))
        theirs = self.config["encoder"]
        if given.encoder is None:
            if theirs == CUSTOM:
                raise InputError("init has a custom encoder. Pass the same encoder= to train.")
            return replace(given, encoder=theirs)
        if isinstance(given.encoder, Mapping) and theirs != CUSTOM:
            given = replace(given, encoder={**theirs, **given.encoder})
        ours = describe_networks(given)[0]["encoder"]
        if CUSTOM not in (ours, theirs):
            for key in sorted(ours.keys() & theirs.keys()):
                if ours[key] != theirs[key]:
                    raise _misfit(f"encoder.{key}", theirs[key], ours[key])
        return given

    def load_actors(self, policy: nn.Module, networks: Networks) -> None:
        """Before a learner copies them for its targets. Their statistics stay empty for now."""
        if difference := schema_difference(self.env_schema, dump_env_schema(networks.env_schema)):
            raise _misfit(*difference)
        self._keep_groups([group.name for group in networks.groups])
        own, own_form = policy.state_dict(), form_of(policy)
        for what, mark in (("a policy of action values", "epsilon"), ("memory", "memory")):
            there, here = _has_member(self.policy.tensors, mark), _has_member(own, mark)
            if there != here:
                has, lacks = ("init", "this algorithm") if there else ("this algorithm", "init")
                raise InputError(f"init does not fit: {has} has {what}, and {lacks} does not.")
        weights = _fitted(self.policy, own, _SAME_NETWORKS)
        for name, theirs in self.form.items():
            if name and own_form.get(name) != theirs:
                raise _misfit(f"the module {name!r}", theirs, own_form.get(name), _SAME_NETWORKS)
        weights |= {name: value for name, value in own.items() if is_statistics(name)}
        policy.load_state_dict(weights)
        for name, loaded in policy.state_dict().items():
            if not torch.equal(loaded, weights[name].to(loaded)):
                raise InputError("The groups of init have an encoder each: set shared_groups off.")

    def _keep_groups(self, groups: list[str | None]) -> None:
        """Take the actors of ``groups`` alone, which then get new critics."""
        if groups == self.groups:
            return
        if lacking := [name for name in groups if name not in self.groups]:
            raise InputError(
                f"init has learned nothing for {lacking}, as it trained {self.groups}."
            )
        weights, form = Tensors(), dict[str, str]()
        for place, name in enumerate(groups):
            old = f"module.{self.groups.index(name)}"
            new = f"module.{place}." if len(groups) > 1 else ""
            weights |= {new + n: own for n, own in strip_prefix(old, self.policy.tensors).items()}
            form |= {new + n: own for n, own in strip_prefix(old, self.form).items()}
        self.policy, self.form = replace(self.policy, tensors=weights), form
        self.groups, self.learner = groups, None

    @torch.no_grad()
    def load_learner(self, learner: Learner) -> None:
        """The critics of the same algorithm at the end of its run, and then the whole policy."""
        own_kind = identity(dump_algorithm(learner.algorithm))
        if self.learner is not None and identity(self.config["algorithm"]) == own_kind:
            own, learned = weights_of(learner), _learned(learner)
            advice = "For a new critic, pass the run's policy as init."
            for name, value in _fitted(self.learner, own, advice).items():
                if id(own[name]) in learned:
                    own[name].copy_(value)
        policy = learner.policy
        policy.load_state_dict(_fitted(self.policy, policy.state_dict(), _SAME_NETWORKS))


def _has_member(weights: Mapping[str, Tensor], member: str) -> bool:
    """Whether a submodule or a buffer has this name."""
    return any(member in name.split(".") for name in weights)


def _learned(learner: Learner) -> set[int]:
    """The ids of its networks' tensors. Its other buffers are settings and schedules."""
    tensors: list[Tensor] = [weight for weight in learner.parameters() if weight.requires_grad]
    for module in learner.modules():
        if isinstance(module, GraphCritic | GraphQ | TensorDictParams):
            tensors += [*module.parameters(), *module.buffers()]
    return set(map(id, tensors))


def open_init(init: object) -> WarmStart:
    if isinstance(init, str | os.PathLike):
        return _from_folder(Path(init).expanduser())
    if not isinstance(init, Run):
        return _from_policy(init)
    start = replace(_from_policy(init.policy), config=init.config)
    if init._learner_weights:
        start.learner = Checkpoint({}, init._learner_weights)
    elif init.path is not None:
        start.learner = _last_learner(init.path)
    return start if init.path is None else replace(start, name=str(init.path))


def _from_folder(path: Path) -> WarmStart:
    require_run(path)
    best = read_checkpoint(path / "best.safetensors")
    policy = replace(best, tensors=strip_prefix("policy", best.tensors))
    with malformed(path):
        config, layout, prints = (best.header[key] for key in ("config", "layout", "fingerprints"))
        groups = [
            own["name"] for own in layout["groups"] if own["name"] not in best.header["fixed"]
        ]
    return WarmStart(str(path), config, layout, groups, policy, _last_learner(path), prints)


def _last_learner(folder: Path) -> Checkpoint | None:
    """None if only the best weights were kept, or for a run from ``save_run``."""
    if not (folder / "last.safetensors").exists():
        return None
    last = read_checkpoint(folder / "last.safetensors", mapped=True)
    weights = {name: own.clone() for name, own in strip_prefix("learner", last.tensors).items()}
    return replace(last, tensors=weights) if weights else None


def _from_policy(policy: object) -> WarmStart:
    if isinstance(policy, list | tuple) and policy:
        actors = [own.policy() if isinstance(own, GraphQ) else own for own in policy]
        policy = actors[0] if len(actors) == 1 else Together(*actors)
    elif isinstance(policy, GraphQ):
        policy = policy.policy()
    policy = without_fixed(policy)
    if not (isinstance(policy, nn.Module) and (trunks := trunks_of(policy))):
        raise TypeError(
            "init must be a run, its folder, or a policy such as run.policy or a GraphActor; got "
            f"a {type(policy).__name__}."
        )
    config = {"encoder": describe_encoders(trunks) or CUSTOM, "normalize": normalization_of(policy)}
    weights = Checkpoint({}, {name: own.clone() for name, own in policy.state_dict().items()})
    env_schema = dump_env_schema(trunks[0].env_schema.whole)
    groups = list(dict.fromkeys(trunk.group.name for trunk in trunks))
    return WarmStart(CUSTOM, config, env_schema, groups, weights, form=form_of(policy))


def _fitted(stored: Checkpoint, own: Mapping[str, Tensor], advice: str) -> Tensors:
    theirs = stored.complete(stored.tensors, own)
    for name in sorted(own.keys() | theirs.keys(), key=lambda name: (is_statistics(name), name)):
        shapes = [list(side[name].shape) if name in side else None for side in (theirs, own)]
        if shapes[0] != shapes[1]:
            if is_statistics(name):
                raise InputError(
                    "init scales other inputs than this run would. Leave normalize out, so that it "
                    "follows init, and pass the encoder that init was trained with."
                )
            raise _misfit(f"the weight {name!r}", shapes[0], shapes[1], advice)
    return theirs


def _misfit(what: str, theirs: object, ours: object, advice: str = "") -> InputError:
    theirs, ours = ("missing" if own is None else own for own in (theirs, ours))
    return InputError(
        f"init does not fit: {what} is {theirs} there, and {ours} here. {advice}".strip()
    )
