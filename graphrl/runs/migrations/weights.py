"""Find the weights of today's modules among those of versions 1 to 5.

A user's module or learner may hold ours at any path, and TorchRL's losses copy ours under further
paths. So the search starts from the names that the module has today. Each rule offers an old
spelling for a part of a name, and the spelling that is stored counts.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping
from itertools import chain
from urllib.parse import unquote

import torch
from torch import Tensor, nn

from graphrl.agents.core import ActionPart
from graphrl.algorithms.base import Learner
from graphrl.errors import InputError
from graphrl.policy.actor import GraphActor
from graphrl.policy.distributions import Squash, SquashedNormal, open_side
from graphrl.policy.heads import DefaultHead
from graphrl.policy.scaling import MODE, ROWS, WITH_OUTLIERS, is_statistics
from graphrl.policy.values import SumMixer
from graphrl.runs.checkpoint import (
    Checkpoint,
    Tensors,
    add_prefix,
    optimized,
    strip_prefix,
    weight_difference,
    weights_of,
)

PLAIN_ENCODER = {
    "hidden": 64,
    "depth": 3,
    "conv": "sage",
    "reverse": False,
    "whole": None,
    "derived": [],
}
"""The defaults of ``GraphEncoder`` up to version 5."""

# Up to version 5, a GraphQ's policy held its network under "q".
_Q_POLICY = (r"\.network\.(?!.*\.network\.)", ".q.network.")
# Each is today's pattern and an old spelling. Names get a leading dot before these apply.
_OF_NETWORKS = [
    _Q_POLICY,
    (r"\.embedding\.(inputs|pointers|context|references|edge_inputs)\.", r".\1."),
    (r"\.trunk\.mix\.", ".trunk.readout.0."),
    (r"\.(fields|own_features)\.networks\.", r".\1."),
    (r"\.network\.heads\.0\.", ".head."),  # of a GraphQ
    (r"\.network\.(trunk|memory|heads|base)\.(?!.*\.network\.\1\.)", r".\1."),
    # RLlib's module and Stable-Baselines3's extractor
    (r"\.network\.policy\.trunk\.", ".network.trunk."),
    (r"\.network\.policy\.heads\.0\.", ".network.head."),
    (r"\.network\.policy\.heads\.0\.hidden\.", ".policy.0."),
    (r"\.network\.policy\.heads\.0\.out\.", ".policy.2."),
]
# The built-in learners kept their networks in TorchRL's losses. "twin" marks a row of a stack.
_OF_LEARNERS = [
    (r"^\.critics\.(\d+)\.(?!\d)", r".groups.\1.critic."),
    (r"^\.value_scales\.(\d+)\.", r".groups.\1."),
    (r"^\.policy\.module\.(\d+)\.", r".groups.\1.clip.actor_network."),
    (r"^\.policy\.", ".groups.0.clip.actor_network."),
    (r"^\.targets\.(\d+)\.(?!\d)", r".losses.\1.target_value_network_params."),
    (r"^\.targets\.0\.(?!\d)", ".losses.0.target_local_value_network_params."),
    (r"^\.(target_|)mixer\.trunk\.", r".losses.0.\1mixer_network_params.module."),
    (r"^\.(target_|)mixer\.", r".losses.0.\1mixer_network_params."),
    (r"^\.critics\.(\d+)\.(\d)\.(.*)", r".losses.\1.qvalue_network_params.\3 twin \2"),
    (r"^\.targets\.(\d+)\.(\d)\.(.*)", r".losses.\1.target_qvalue_network_params.\3 twin \2"),
    (r"^\.log_alphas\.(\d+)", r".losses.\1.log_alpha"),
]
# Weights that came with a later version. With zeros, they change no output.
_ADDED = re.compile(r"\.(references|edge_inputs)\.|\.(waiting|samples)$")
# A flag, and the settings and copies that TorchRL's losses held for the built-in learners.
_DROPPED = re.compile(r"\.smooth_bounds$|^\.losses\.\d+\.|^\.groups\.\d+\.(gae|clip)\.")


class _Clamp(Squash):
    def __init__(self, part: ActionPart, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(part, dtype, device)
        self._has_softplus = False


class ClampedNormal(SquashedNormal):
    """Version 1 clamps an action that has a single bound, where later ones use softplus.

    An action at that bound has the probability of all that lies beyond it.
    """

    name, squash_type = "clamped", _Clamp

    def _log_prob(self, raw: Tensor) -> Tensor:
        side, bound = self.squash.side, self.squash.bound
        at_bound = (side != 0) & (side * (raw - bound) <= 0)
        beyond = side * (bound - self.normal.loc) / self.normal.scale
        return torch.special.log_ndtr(beyond).where(at_bound, super()._log_prob(raw))


NORMALS = {normal.name: normal for normal in (SquashedNormal, ClampedNormal)}


def has_single_bound(parts: Iterable[ActionPart]) -> bool:
    floats = [part for part in parts if part.spec.dtype.is_floating_point]
    return any(open_side(part).any() for part in floats)


class _OldWeights:
    """The tensors of an old ``state_dict``, looked up by their names in ``module``."""

    def __init__(self, module: nn.Module, needed: Mapping[str, Tensor], stored: Tensors) -> None:
        self.names, self._needed, self._stored = needed.keys(), needed, stored
        self._rules = _OF_NETWORKS + (_OF_LEARNERS if isinstance(module, Learner) else [])
        paths = [f"{name}." for name, _ in module.named_modules(remove_duplicate=False)]
        self._positions = _positions([*paths, *needed])
        # A shared weight may be stored under any of its paths.
        self._aliases: dict[int, list[str]] = {}
        for name, tensor in needed.items():
            self._aliases.setdefault(id(tensor), []).append(name)

    def spellings(self, name: str) -> list[str]:
        """The most changed first, and ``name`` itself last."""
        numbered = ".".join(
            self._positions.get(name[: part.end()], part[0]) for part in re.finditer(r"[^.]+", name)
        )
        names = [_with_checksum(f".{numbered}")]
        for pattern, old in self._rules:
            names = list(dict.fromkeys([*(re.sub(pattern, old, new) for new in names), *names]))
        return [*(old[1:] for old in [*names, re.sub(*_Q_POLICY, f".{name}")]), name]

    def places(self, name: str) -> list[tuple[str, int | None]]:
        """The stored names of a weight, each with its row if twin critics were stacked there."""
        places = []
        for alias in self._aliases[id(self._needed[name])]:
            for spelling in self.spellings(alias):
                old, _, twin = spelling.partition(" twin ")
                if old in self._stored:
                    places.append((old, int(twin) if twin else None))
                    break
        return places

    def upgraded(self) -> Tensors:
        """What has no place in the module keeps its old name, so that loading refuses it."""
        weights, unused = Tensors(), dict(self._stored)
        for name, blank in self._needed.items():
            if places := self.places(name):
                old, twin = places[0]
                weights[name] = self._stored[old] if twin is None else self._stored[old][twin]
                if is_statistics(name):
                    weights[name] = _with_all_rows(weights[name], blank)
            elif is_statistics(name) or _ADDED.search(f".{name}"):
                weights[name] = torch.zeros_like(blank)
            elif name.rpartition(".")[2] == "idle_weight":  # a critic without turns had 0
                waiting = name.removesuffix("idle_weight") + "waiting"
                had_turns = waiting in self._needed and bool(self.places(waiting))
                weights[name] = blank.detach() * had_turns
            for old, _ in places:
                unused.pop(old, None)
        return weights | {old: unused[old] for old in unused if not _DROPPED.search(f".{old}")}


def _positions(names: Iterable[str]) -> dict[str, str]:
    """Heads and groups were numbered. By its path, the number of each."""
    siblings: dict[str, list[str]] = {}
    for name in names:
        for found in re.finditer(r"(?:^|\.)(?:heads(?=\.action)|members(?=\.for/))\.[^.]+", name):
            path = name[: found.end()]
            known = siblings.setdefault(path.rpartition(".")[0], [])
            if path not in known:
                known.append(path)
    positions = {path: str(at) for paths in siblings.values() for at, path in enumerate(paths)}
    return positions | {parent: "module" for parent in siblings if parent.endswith("members")}


def _with_checksum(name: str) -> str:
    """Statistics were named after a checksum of their field's key, and had no scaler."""
    if not is_statistics(name):
        return name
    parent, scaler, field = name.rsplit(".", 2)
    key = tuple(map(unquote, field.split("/")))
    holder = f"{parent}.encoder_inputs" if scaler == "encoder_scaler" else parent
    return f"{holder}.statistics_{zlib.crc32(repr(key).encode()):08x}"


def _with_all_rows(statistics: Tensor, blank: Tensor) -> Tensor:
    """The mean stands in for the range. At first there was no mode, as every field was scaled."""
    for axis, (old, new) in enumerate(zip(statistics.shape, blank.shape, strict=False)):
        if old in (4, 5) and new == ROWS:
            mean = statistics.narrow(axis, 1, 1)
            is_scaled = torch.ones_like(mean) if old == 4 else statistics.narrow(axis, MODE, 1)
            rows = [statistics.narrow(axis, 0, MODE), WITH_OUTLIERS * is_scaled, mean, mean]
            return torch.cat(rows, axis)
    return statistics


class CheckpointOfVersion6(Checkpoint):
    def learner_state(self, learner: Learner) -> Tensors:
        return _with_idle_value(self.tensors, learner)


def _with_idle_value(state: Tensors, learner: Learner) -> Tensors:
    """Up to version 6, VDN gave a step without agents the value 0. So does its new network."""
    if not isinstance(getattr(learner, "mixer", None), SumMixer):
        return state
    of_mixers = {n: w for n, w in weights_of(learner).items() if re.match(r"(target_)?mixer\.", n)}
    return add_prefix("learner", of_mixers) | state


class OldCheckpoint(Checkpoint):
    """Its header is today's already. Its tensors get their names when a module asks for them."""

    def weights(self, prefix: str, module: nn.Module) -> Tensors:
        stored = strip_prefix(prefix, self.tensors)
        return _OldWeights(module, module.state_dict(keep_vars=True), stored).upgraded()

    def learner_state(self, learner: Learner) -> Tensors:
        every_path = chain(
            learner.named_parameters(remove_duplicate=False),
            learner.named_buffers(remove_duplicate=False),
        )
        old = _OldWeights(learner, dict(every_path), strip_prefix("learner", self.tensors))
        weights, kept = old.upgraded(), weights_of(learner)
        aliases = old.names - kept.keys()
        state = add_prefix(
            "learner", {n: value for n, value in weights.items() if n not in aliases}
        )
        for name in ("replay", "extra"):  # before version 5, and since
            state |= add_prefix("extra", strip_prefix(name, self.tensors))
        state |= add_prefix("random", strip_prefix("random", self.tensors))
        for prefix, _, _ in optimized(learner):
            optimizer, _, name = prefix.partition(".")
            for old_name, twin in old.places(name)[:1]:
                for key, value in strip_prefix(f"{optimizer}.{old_name}", self.tensors).items():
                    is_stacked = twin is not None and value.ndim  # the count of steps is shared
                    state[f"{prefix}.{key}"] = value[twin] if is_stacked else value
        return _with_idle_value(state, learner)


def upgrade_state_dict(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Load a ``state_dict`` that any release saved, so that the module gives the same outputs.

    Args:
        module: one of graphrl's networks, or a module that holds some, built as it was then.
        state: what its ``state_dict()`` gave.

    Returns:
        The same weights under today's names, which ``load_state_dict`` takes from now on.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> actor, saved = gr.GraphActor(VertexCover()), gr.GraphActor(VertexCover()).state_dict()
        >>> gr.upgrade_state_dict(actor, saved).keys() == actor.state_dict().keys()
        True
    """
    needed = module.state_dict(keep_vars=True)
    others = {name: value for name, value in needed.items() if not isinstance(value, Tensor)}
    tensors = {name: value for name, value in needed.items() if name not in others}
    stored = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    old = _OldWeights(module, tensors, stored)
    weights = old.upgraded()
    if difference := weight_difference(weights, tensors):
        raise InputError(
            f"The state_dict does not fit: {difference}. Build the module for the same env, and "
            "with the same encoder, memory, heads and readout. The default encoder used to be "
            "GraphEncoder(spec, hidden=64, depth=3, conv='sage', reverse=False, whole=None, "
            "derived=()). A task may need its old form, such as JobShop(bounds=False), "
            "Swarm(egocentric=False), Routing(link_state=False) or simple_spread(landmarks=False)."
        )
    _require_same_bounds(module, old, stored)
    upgraded = weights | {name: state.get(name, value) for name, value in others.items()}
    module.load_state_dict(upgraded)
    return upgraded


def _require_same_bounds(module: nn.Module, old: _OldWeights, stored: Tensors) -> None:
    for path, actor in module.named_modules():
        if not isinstance(actor, GraphActor):
            continue
        for name, head in actor.named_modules(prefix=path):
            if not (isinstance(head, DefaultHead) and has_single_bound([head.part])):
                continue
            old_name, _ = old.places(f"{name}.out.bias")[0]
            flag = stored.get(old_name.removesuffix("out.bias") + "smooth_bounds", 0)
            if old_name != f"{name}.out.bias" and not flag and head.normal is not ClampedNormal:
                raise InputError(
                    f"These weights clamp {head.part.label!r} at its one bound. Build the actor "
                    "with normal=graphrl.runs.migrations.ClampedNormal."
                )
