"""Write out the settings that an old config lacks, with the values that its run had.

A run writes every setting that exists at the time, so these are the ones that came later. With
them written out, any default is free to change.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphrl.errors import InputError
from graphrl.runs.folder import CONFIG_VERSION, MARK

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


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """From version 1, which checkpoints had up to their version 4."""
    config = dict(config)
    config["env_args"] = _filled(config.get("env_args"), _OF_ENVS.get(str(config.get("env")), {}))
    algorithm = config.get("algorithm")
    if not isinstance(algorithm, Mapping):
        return config
    if algorithm.get("name") == "own_loop":  # its checkpoints now describe the actors
        return {"normalize": False} | config | {"algorithm": {"name": "own_loop"}}
    name = str(algorithm.get("extends", algorithm.get("name")))
    config["algorithm"] = _filled(algorithm, _OF_ALGORITHMS.get(name, {}))
    return _filled(config, _SETTINGS)


def upgrade_config_file(config: dict[str, Any], text: str) -> dict[str, Any]:
    """``config`` as today's, if the first line of its ``text`` says that a run wrote it."""
    first_line = text.partition("\n")[0].strip()
    if not first_line.startswith(MARK) or first_line == f"{MARK}{CONFIG_VERSION}.":
        return config
    if first_line != f"{MARK}1.":
        raise InputError(
            f"This config says {first_line!r}, and this graphrl reads up to version "
            f"{CONFIG_VERSION}. Upgrade graphrl."
        )
    return upgrade_config(config)


def _filled(section: Any, old_values: Mapping[str, object]) -> Any:
    if not isinstance(section, Mapping | None):  # the config's reader names the fault
        return section
    section = section or {}
    return {**section, **{key: value for key, value in old_values.items() if key not in section}}
