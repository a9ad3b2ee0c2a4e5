"""Bring an old config, and the header of an old checkpoint, up to today's.

A run writes every setting that exists at the time. Those that came later are written out here with
the values that the run had, so that any default is free to change. A new setting needs a new
version of the config and of the checkpoint, and a step of its own. A task's new argument needs one
only once its default differs from what the task did before.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from graphrl.agents.as_json import load_env_schema
from graphrl.errors import InputError
from graphrl.runs.folder import CONFIG_VERSION, MARK
from graphrl.runs.migrations.weights import PLAIN_ENCODER, has_single_bound
from graphrl.runs.names import CUSTOM, is_import_path

Header = dict[str, Any]

_ENCODER = {"hidden": 64, "depth": 3, "conv": "sage", "reverse": False, "static": None}
_KINDS = {"ppo": "actor", "sac": "actor", "reinforce": "actor", "imitation": "actor"}
_KINDS |= {"dqn": "q", "vdn": "q", "qmix": "q"}
_SETTINGS = {
    "validation_steps": None,
    "seconds": None,
    "best": "return",
    "normalize": False,
    "progress": True,
    "learners": 1,
    "checks": True,
    "init": None,
    "fixed": None,
    "instances": None,
    "validation_instances": None,
}
_OF_ALGORITHMS: dict[str, dict[str, object]] = {
    "ppo": {"critic_only": []},
    "sac": {"critic_only": []},
}
_OF_ENVS: dict[str, dict[str, object]] = {
    "graphrl.tasks:JobShop": {"bounds": False},
    "graphrl.tasks:MaxCut": {"static": False},
    "graphrl.tasks:Routing": {"link_state": False},
    "graphrl.tasks:Swarm": {"egocentric": False},
    "graphrl.tasks:VertexCover": {"scored": False},
    "graphrl.integrations.mpe:simple_spread": {"landmarks": False},
}
# A config names a task's baseline where it is the expert, or plays a fixed group.
_MOVED = {
    "graphrl.tasks.flexible_job_shop.rule:most_work_ends_first": (
        "graphrl.tasks.flexible_job_shop.reference:most_work_ends_first"
    ),
    "graphrl.integrations.traffic.reference:max_pressure": (
        "graphrl.integrations.traffic.env:max_pressure"
    ),
}


def upgrade_header(header: Header, tensors: dict[str, Tensor], version: int) -> None:
    if version < 2:
        header["fingerprints"] = None
    if version < 4:
        header["fixed"] = {}
    if version < 5:
        _from_version_4(header, tensors)
    if version < 6:
        _from_version_5(header)
    if version < 7:
        _from_version_6(header, tensors)


def _from_version_6(header: Header, tensors: dict[str, Tensor]) -> None:
    if {"storage", "writer"} <= header.get("extra_state", {}).keys():  # a replay buffer of ours
        columns = header["extra_state"]["storage"]["columns"] or {"leaves": []}
        for number, leaf in enumerate(columns["leaves"]):
            names = tensors.keys() & {f"{prefix}.leaf.{number}" for prefix in ("replay", "extra")}
            if leaf["key"][-1] == "steps_to_next_obs":  # which has become a time
                tensors |= {name: tensors[name].float() for name in names}
    if _followed_tours(header["config"]) and (known := header["fingerprints"]) is not None:
        for name in [name for name in known if name.startswith(("instances", "algorithm.expert"))]:
            del known[name]
        known |= {"instances": None, "algorithm.solutions": None}
    header["config"] = _from_config_3(header["config"])


def _from_version_5(header: Header) -> None:
    header["config"] = _from_config_2(header["config"])
    header |= {"instances_drawn": 0, "ended_by": None, "encoder_defaults": PLAIN_ENCODER}
    for entry in [*header["actors"], *header["fixed"].values()]:
        if isinstance(entry, dict) and entry["config"] and entry["config"]["encoder"]:
            entry["config"]["encoder"] = _filled(entry["config"]["encoder"], PLAIN_ENCODER)


def _from_version_4(header: Header, tensors: Mapping[str, Tensor]) -> None:
    header["schema"] = header.pop("layout")
    header["actors"] = _actors(header, tensors)
    clamps = any(_clamps(header, entry, tensors) for entry in header["actors"])
    header["normal"] = "clamped" if clamps else "squashed"
    for name, player in header["fixed"].items():
        if isinstance(player, dict):
            entry = {"group": name, "weights": f"fixed.{name}", "encoder": 0}
            header["fixed"][name] = _with_config(entry, header, player, player["encoder"], tensors)
        # A network's digest covered the names of its weights. One that is stored needs none.
        if player is not None:
            header["fingerprints"].pop(f"fixed.{name}", None)
        elif not is_import_path(header["config"]["fixed"][name]):
            header["fingerprints"][f"fixed.{name}"] = None

    config = header["config"] = _from_config_1(header["config"])
    if "replay" in header:  # only the last checkpoint of a training has these
        header["extra_state"] = header.pop("replay")
        header["best_score"] = header.pop("best_return")
        if config["algorithm"].get("extends", config["algorithm"]["name"]) == "dqn":
            header["extra_state"].setdefault("turns", [])


def _actors(header: Header, tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """What each built-in algorithm made of the run's settings."""
    section, encoder = header["config"]["algorithm"], header["config"]["encoder"]
    names = [group["name"] for group in header["schema"]["groups"]]
    names = [name for name in names if name not in header["fixed"]]
    kind = _KINDS.get(section.get("extends", section["name"]))
    entries = []
    encoders: dict[object, int] = {}
    for number, name in enumerate(names):
        weights = "policy" if len(names) == 1 else f"policy.module.{number}"
        entry = {"group": name, "weights": weights, "config": None}
        if section["name"] == "own_loop":
            actor = section["actors"][number]
        elif kind is None:  # a user's algorithm, which may have made any module
            entries.append(entry)
            continue
        else:
            actor = {"network": kind}
            if kind == "actor":
                actor |= {key: section[key] for key in ("memory", "critic_only") if key in section}
        is_unshared = not section["shared_groups"] or (encoder != CUSTOM and name in encoder)
        # Where the choice was code, equal weights show which groups shared it.
        sharer = (name if is_unshared else None, tuple(actor.get("critic_only", ())))
        if encoder == CUSTOM and not _has_first_encoder(weights, tensors):
            sharer = (name, sharer[1])
        entry["encoder"] = encoders.setdefault(sharer, len(encoders))
        entries.append(_with_config(entry, header, actor, encoder, tensors))
    return entries


def _has_first_encoder(prefix: str, tensors: Mapping[str, Tensor]) -> bool:
    def encoder_under(prefix: str) -> list[Tensor]:
        names = [name for name in sorted(tensors) if name.startswith(f"{prefix}.")]
        return [tensors[name] for name in names if ".trunk.encoder." in name]

    first, this = encoder_under("policy.module.0"), encoder_under(prefix)
    return len(first) == len(this) > 0 and all(map(Tensor.equal, first, this))


def _with_config(
    entry: dict[str, Any],
    header: Header,
    actor: Mapping[str, Any],
    encoder: Mapping[str, Any] | str,
    tensors: Mapping[str, Tensor],
) -> dict[str, Any]:
    settings = None
    if not isinstance(encoder, str):
        common = {key: value for key, value in encoder.items() if key in _ENCODER}
        of_group = {} if entry["group"] in _ENCODER else encoder.get(entry["group"], {})
        settings = _ENCODER | common | of_group
    config = {
        "schema": header["schema"],
        "group": entry["group"],
        "kind": actor["network"],
        "encoder": settings,
        "memory": actor.get("memory", False),
        "critic_only": list(actor.get("critic_only", ())),
        "normal": "clamped" if _clamps(header, entry, tensors) else "squashed",
    }
    return entry | {"config": config}


def _clamps(header: Header, entry: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Version 1 had no flag. A later one set it to 0 when it resumed such a run."""
    if header["fingerprints"] is None:
        groups = load_env_schema(header["schema"]).groups
        return any(
            has_single_bound(group.parts) for group in groups if group.name == entry["group"]
        )
    names = [name for name in tensors if name.startswith(f"{entry['weights']}.")]
    return any(not tensors[name] for name in names if name.endswith(".smooth_bounds"))


def _from_config_1(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints had this version of the config up to their version 4."""
    config = _with_moved_names(config)
    config["env_args"] = _filled(config.get("env_args"), _OF_ENVS.get(str(config.get("env")), {}))
    algorithm = config.get("algorithm")
    if not isinstance(algorithm, Mapping):
        return config
    if algorithm.get("name") == "own_loop":  # its checkpoints now describe the actors
        return {"normalize": False} | config | {"algorithm": {"name": "own_loop"}}
    name = str(algorithm.get("extends", algorithm.get("name")))
    config["algorithm"] = _filled(algorithm, _OF_ALGORITHMS.get(name, {}))
    return _filled(config, _SETTINGS)


def _from_config_2(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints of version 5 had this version of the config."""
    config, algorithm = dict(config), config.get("algorithm")
    config["encoder"] = _filled(config.get("encoder"), PLAIN_ENCODER)
    if isinstance(algorithm, Mapping) and algorithm.get("name") == "own_loop":
        return config
    if isinstance(algorithm, Mapping) and _is_ppo(algorithm):
        config["algorithm"] = _filled(algorithm, {"recenter": False})
    return _filled(config, {"held_out": 0.0, "patience": None})


def _from_config_3(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints of version 6 had this version of the config."""
    config, algorithm = dict(config), config.get("algorithm")
    if not isinstance(algorithm, Mapping) or algorithm.get("name") == "own_loop":
        return config
    config = _filled(config, {"self_play": False})
    if _is_ppo(algorithm):
        config["algorithm"] = _filled(algorithm, {"limits": None})
    if {"expert", "dagger", "rollout"} <= algorithm.keys():
        config["algorithm"] = _filled(algorithm, {"solutions": None, "episodes_per_solution": 16})
    if _followed_tours(config):
        config["algorithm"] |= {"expert": None, "solutions": "graphrl.tasks:short_tour"}
        config["algorithm"]["dagger"] = False
    for key in ("instances", "validation_instances"):
        if config.get(key) == "graphrl.tasks:solved_tours":
            config[key] = "graphrl.tasks:random_map"
    return config


def _followed_tours(config: Mapping[str, Any]) -> bool:
    """TSP had an expert of its own, for instances that came with a tour."""
    return bool(config["algorithm"].get("expert") == "graphrl.tasks:tour_expert")


def _is_ppo(algorithm: Mapping[str, Any]) -> bool:
    """A subclass with actors of its own does not say what it extends, but has PPO's settings."""
    return {"clip_epsilon", "critic_coeff", "shared_critic", "centralized"} <= algorithm.keys()


def upgrade_config_file(config: dict[str, Any], text: str) -> dict[str, Any]:
    """``config`` as today's, if the first line of its ``text`` says that a run wrote it."""
    first_line = text.splitlines()[0].strip()
    if not first_line.startswith(MARK) or first_line == f"{MARK}{CONFIG_VERSION}.":
        return config
    steps = {f"{MARK}1.": _from_config_1, f"{MARK}2.": _from_config_2, f"{MARK}3.": _from_config_3}
    if first_line not in steps:
        raise InputError(
            f"This config says {first_line!r}, and this graphrl reads up to version "
            f"{CONFIG_VERSION}. Upgrade graphrl."
        )
    for step in list(steps.values())[list(steps).index(first_line) :]:
        config = step(config)
    return config


def _with_moved_names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_moved_names(item) for key, item in value.items()}
    return _MOVED.get(value, value) if isinstance(value, str) else value


def _filled(section: Any, old_values: Mapping[str, object]) -> Any:
    if not isinstance(section, Mapping | None):  # the config's reader names the fault
        return section
    section = section or {}
    return {**section, **{key: value for key, value in old_values.items() if key not in section}}
