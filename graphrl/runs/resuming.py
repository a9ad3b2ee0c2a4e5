"""Go on with a stored run: take the settings that were left out from it, and refuse other ones."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from graphrl.agents.as_json import require_fit
from graphrl.algorithms.base import Algorithm, settings_left_out
from graphrl.algorithms.imitation import CODE_SETTINGS
from graphrl.algorithms.ppo import PPO
from graphrl.errors import InputError
from graphrl.runs.checkpoint import Checkpoint, add_prefix, has_weights, strip_prefix
from graphrl.runs.folder import has_checkpoint
from graphrl.runs.migrations import read_checkpoint
from graphrl.runs.names import (
    BUILT_IN,
    CUSTOM,
    as_setting,
    dump_algorithm,
    import_path,
    is_import_path,
    is_same_algorithm,
    refuse_own_loop,
    split_partial,
    with_defaults,
)
from graphrl.runs.policies import load_fixed
from graphrl.runs.record import Fingerprints
from graphrl.runs.train_config import INSTANCE_KEYS, SETTINGS, TrainConfig
from graphrl.settings import checked, parameters_of
from graphrl.specs.fields import leaves
from graphrl.storage.files import StrPath

_MUST_AGREE = (
    "env",
    "env_args",
    "validation_args",
    "algorithm",
    "encoder",
    "heads",
    "readout",
    "seed",
    "validation_episodes",
    "held_out",
    "normalize",
    "self_play",
)
_BUDGET = {"frames", "seconds"}
_START_ANEW = "To change that, start a new run with this one as init."


class LastCheckpoint:
    """Reads that of the run in ``out``. The settings are needed before the folder can be locked.

    Attributes:
        settings: the checkpoint with only its fixed weights; None if there is nothing to resume.
    """

    def __init__(self, out: StrPath | None) -> None:
        self._path = None if out is None else Path(out, "last.safetensors").expanduser()
        self._read_at, self._whole = self._saved_at(), _read_last(self._path)
        self.settings = None if self._whole is None else self._whole.only("fixed")

    def _saved_at(self) -> int | None:
        return self._path.stat().st_mtime_ns if self._path and self._path.exists() else None

    def take(self) -> Checkpoint | None:
        """All of it, once the folder is locked. It is not kept, as it may hold a replay buffer."""
        whole, self._whole = self._whole, None
        # Another trainer may have saved before it gave up the lock.
        return whole if self._saved_at() == self._read_at else _read_last(self._path)


def _read_last(path: Path | None) -> Checkpoint | None:
    if path is None or not has_checkpoint(path.parent):
        return None
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing, and resuming needs it.")
    last = read_checkpoint(path)
    refuse_own_loop(last.config["algorithm"])
    if "num_envs" not in last.config:  # a Flower server records no settings of collection
        raise InputError(
            f"{path.parent} is a federated run, and holds neither its clients' data nor their "
            f"optimisers. To go on from its weights, start a new run with init={path.parent}."
        )
    return last


def without_replaced_limits(config: Mapping[str, Any], given: Iterable[str]) -> dict[str, Any]:
    """A new limit among the ``given`` settings replaces all old ones, as they may be used up."""
    replaced = set() if _BUDGET.isdisjoint(given) else {*_BUDGET, "patience"}
    return {key: value for key, value in config.items() if key not in replaced}


def with_stored_settings(passed: Mapping[str, Any], stored: Checkpoint) -> dict[str, Any]:
    """The arguments of ``train``, with the run's value for each that is left out.

    That includes those of the env, the algorithm and the encoder. Code never comes from the run.
    """
    config = stored.config
    kept = without_replaced_limits(config, passed)
    settings = {key: kept[key] for key in SETTINGS if key in kept}
    for key in INSTANCE_KEYS:
        if config[key] != CUSTOM and not is_import_path(config[key]):
            settings[key] = config[key]
    if config["fixed"] and "fixed" not in passed:
        settings["fixed"] = _stored_players(stored)
    settings |= passed

    settings["env"] = _with_arguments(passed["env"], config["env"], config["env_args"])
    changed = {} if config["validation_args"] == CUSTOM else config["validation_args"]
    if changed or "validation" in passed:
        validation = passed.get("validation", split_partial(passed["env"])[0])
        arguments = config["env_args"] | changed
        settings["validation"] = _with_arguments(validation, config["env"], arguments)
    stored_kind: Callable[[], Algorithm] = BUILT_IN.get(config["algorithm"]["name"], PPO)
    algorithm = passed.get("algorithm") or stored_kind()
    if isinstance(algorithm, Algorithm):
        settings["algorithm"] = _with_hyperparameters(algorithm, config["algorithm"])
    if config["encoder"] != CUSTOM and isinstance(passed.get("encoder", {}), Mapping):
        settings["encoder"] = _merged(config["encoder"], passed.get("encoder", {}))
    return settings | {"init": None}


def _with_arguments(
    make_env: Callable[..., EnvBase], name: str | None, stored: Mapping[str, object]
) -> Callable[..., EnvBase]:
    kind, passed = split_partial(make_env)
    if name is None or import_path(kind) != name:
        return make_env
    parameters = parameters_of(kind)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    left_out = {key: stored[key] for key in stored if takes_any or key in parameters}
    return partial(kind, **checked(kind, left_out, "env_args") | passed)


def _with_hyperparameters(algorithm: Algorithm, section: Mapping[str, object]) -> Algorithm:
    if not is_same_algorithm(section, dump_algorithm(algorithm)):
        return algorithm
    names = settings_left_out(algorithm)
    stored = {name: section[name] for name in names if section.get(name, CUSTOM) != CUSTOM}
    stored = {name: value for name, value in stored.items() if name not in CODE_SETTINGS}
    return dataclasses.replace(algorithm, **checked(type(algorithm), stored, "algorithm"))


def _merged(stored: Mapping[str, Any], passed: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder's settings, which may hold further ones under the name of a group."""
    merged = {**stored, **passed}
    for key in stored.keys() & passed.keys():
        if isinstance(stored[key], Mapping) and isinstance(passed[key], Mapping):
            merged[key] = _merged(stored[key], passed[key])
    return merged


def _stored_players(stored: Checkpoint) -> dict[str, object]:
    players: dict[str, object] = {}
    for actor in load_fixed(stored):
        if actor.policy is None:
            raise InputError(
                f"The run had the fixed groups {sorted(stored.header['fixed'])}, and "
                f"{actor.name!r} was played by code, which it does not hold. Pass the same fixed= "
                "again."
            )
        players[actor.name] = actor.policy
    return players


def require_same_training(stored: Checkpoint, record: Checkpoint, settings: TrainConfig) -> None:
    _require_same_inputs(stored.config, record.config)
    before = dataclasses.replace(settings, validations=stored.config["validations"], best="return")
    if settings.holds_out != before.holds_out:
        raise InputError(
            f"The run has validations={before.validations}, which decides whether instances are "
            f"held out of training. {_START_ANEW}"
        )
    _require_same_settings(stored.config, record.config, _defaults(settings))
    _require_same_opponents(stored, record)
    _require_same_fingerprints(stored.header["fingerprints"], record.header["fingerprints"])
    require_fit(stored.env_schema, record.env_schema, "The run", exact=True, in_order=True)


def _require_same_inputs(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    for name in INSTANCE_KEYS:
        if (stored[name] is None) != (current[name] is None):
            had = "without" if stored[name] is None else "with"
            raise InputError(
                f"The run was trained {had} {name}, so it must go on {had} them. {_START_ANEW}"
            )
    if (stored["env"] is None) != (current["env"] is None):
        raise InputError(
            f"Pass the env as the run had it: {stored['env'] or 'in a form that has no name'}. A "
            "run can name a class or function that can be imported, whose arguments are plain "
            "values. A lambda has no name, and a NumPy number is not plain."
        )
    were_fixed, are_fixed = sorted(stored["fixed"] or ()), sorted(current["fixed"] or ())
    if were_fixed != are_fixed:
        raise InputError(
            f"The run had the fixed groups {were_fixed}, so it cannot go on with {are_fixed}. "
            + _START_ANEW
        )


def _require_same_settings(
    stored: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    before, now, assumed = (
        dict(leaves({key: config[key] for key in _MUST_AGREE if key in config}))
        for config in (stored, current, defaults)
    )
    if is_same_algorithm(stored["algorithm"], current["algorithm"]):
        before["algorithm", "name"] = now["algorithm", "name"]
    # The name comes first, as another algorithm also has other settings.
    for key in [("algorithm", "name"), *sorted(before.keys() | now.keys())]:
        old = before.get(key, assumed.get(key))
        if key[0] == "encoder" and key not in before:  # a group has the common settings
            old = before.get(("encoder", *key[2:]))
        if old != now.get(key):
            raise InputError(
                f"The run has {'.'.join(key)}={old}, so it cannot go on with {now.get(key)}."
            )


def _defaults(settings: TrainConfig) -> dict[str, Any]:
    """A user's env or algorithm may have gained a setting, which must then keep its default.

    Migrations write out those that our own algorithms gain.
    """
    algorithm = {
        field.name: as_setting(field.default)
        for field in dataclasses.fields(settings.algorithm)
        if field.default is not dataclasses.MISSING
    }
    env_args = with_defaults(split_partial(settings.env)[0], {})
    return {"env_args": env_args, "algorithm": dump_algorithm(settings.algorithm) | algorithm}


def _require_same_opponents(stored: Checkpoint, record: Checkpoint) -> None:
    """A network that the run holds is compared by its weights, and code by its fingerprint."""
    for actor in load_fixed(stored):
        name = actor.name
        before, now = stored.header["fixed"][name], record.header["fixed"][name]
        same = before == now
        if isinstance(before, dict) and isinstance(now, dict):
            weights = add_prefix("policy", strip_prefix(now["weights"], record.tensors))
            same = weights.keys() == actor.state_dict().keys() and has_weights(actor, weights)
        if not same:
            raise InputError(f"The run was trained with another fixed.{name}, so it cannot go on.")


def _require_same_fingerprints(stored: Fingerprints | None, current: Fingerprints) -> None:
    """With None for ``stored``, nothing can be compared."""
    stored = dict.fromkeys(current) if stored is None else stored
    unknown = []
    for name in sorted(stored.keys() | current.keys()):
        old, new = stored.get(name, ""), current.get(name, "")
        if old is None or new is None:
            unknown.append(name)
        elif old != new and not any(name.startswith(f"{whole}.") for whole in unknown):
            other = "other" if name in INSTANCE_KEYS else "another"
            raise InputError(f"The run was trained with {other} {name}, so it cannot go on.")
    if unknown:
        warnings.warn(
            f"{', '.join(unknown)} cannot be compared with what the run was trained with. It goes "
            "on, so make sure that they are the same.",
            stacklevel=2,
        )
