"""The settings of ``train``. Its signature and its help are made from the fields here."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from graphrl.agents.as_json import schema_as_text
from graphrl.algorithms.base import Algorithm
from graphrl.algorithms.imitation import Imitation
from graphrl.algorithms.ppo import PPO
from graphrl.envs.instances import InstanceSource, Split, open_instances
from graphrl.envs.offline import EnvSpecs
from graphrl.errors import InputError
from graphrl.policy.heads import HeadFactory
from graphrl.policy.networks import EncoderChoice, NetworkOptions
from graphrl.policy.trunk import ReadoutFactory
from graphrl.settings import (
    checked,
    require_function,
    require_known,
    require_range,
    require_seconds,
)
from graphrl.storage.files import StrPath
from graphrl.storage.rollouts import Rollout

P = ParamSpec("P")
T = TypeVar("T")
Logger = Literal["csv", "tensorboard", "wandb"]
Backend = Literal["process", "ray"]
Callback = Callable[[int, dict[str, float], TensorDictModuleBase], object]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that are plain values. Each is also a key of a config, and a run stores it."""

    frames: int | None = None
    """env steps to train on, rounded up to whole batches. Without this or ``seconds``, a run has
    ``seconds=60`` and ``patience=3``."""
    seed: int = 0
    """seeds the envs and torch's global generator."""
    num_envs: int = 16
    """how many envs collect, over all workers. Left out, it rises to 64 for short episodes, and
    falls for large graphs."""
    validations: int | None = None
    """how often to validate. By default that is ten times, less those that would take too much of
    the run. With 0 the last weights count as the best, which suits an env whose episodes never
    end."""
    validation_episodes: int = 16
    """episodes per validation, on the same instances each time. Left out, it falls for large
    graphs. A list of ``validation_instances`` is always played in full."""
    validation_steps: int | None = None
    """the ``max_steps`` of each validation, as in :func:`evaluate`."""
    held_out: float = 0.2
    """the share of ``instances`` that training leaves to validation, if there is neither a
    ``validation`` env nor ``validation_instances``. That is at least one, and at most
    ``validation_episodes``. With 0, validation plays instances that training has seen."""
    device: torch.device | str = "cpu"
    """where the networks run."""
    logger: Logger = "csv"
    """``"tensorboard"`` or ``"wandb"`` logs there as well as to CSV."""
    workers: int = 0
    """collect in this many other processes, on the CPU. 0 collects in this one."""
    backend: Backend = "process"
    """``"ray"`` runs the workers, at least one, on Ray."""
    address: str | None = None
    """the Ray cluster to join. None starts a local one."""
    seconds: float | None = None
    """end after the batch in which this time passes. With ``frames`` too, the run ends at
    whichever comes first."""
    patience: int | None = None
    """end once so many validations in a row have brought no higher score, if the policy beats
    random play and the return in training has stopped rising."""
    best: str = "return"
    """the validation metric that picks the best weights, such as ``"red/return"`` or an extra's
    name. A minus before it, as in ``"-delay"``, says that less is better."""
    normalize: bool | None = None
    """False leaves the features, and the rewards of off-policy algorithms, in their own units. By
    default they are scaled, also for your own encoder. With ``init`` or ``resume``, None follows
    the stored weights."""
    progress: bool = True
    """show a progress bar, if there is a terminal or a notebook."""
    learners: int = 1
    """this many processes share the envs, each batch and each minibatch, and average their
    gradients. Under ``torchrun``, give the number of its processes."""
    checks: bool = True
    """as in :func:`vectorize`, for the envs that collect. Validation always checks."""
    self_play: bool = False
    """the agents are rivals. In half of the envs, one seat plays against earlier versions of the
    policy. Validation plays each seat against those, and against random play."""

    def __post_init__(self) -> None:
        if self.frames is None and self.seconds is None:
            object.__setattr__(self, "seconds", 60.0)
            if self.patience is None and self.validates:
                object.__setattr__(self, "patience", 3)
        if self.seconds is not None:
            require_seconds(self.seconds)
        for name in ("frames", "num_envs", "validation_episodes", "validation_steps", "patience"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise InputError(f"{name} must be positive, got {getattr(self, name)}.")
        if self.validations is not None:
            require_range(self, 0, math.inf, "validations")
        require_range(self, 0, 2**63, "seed")
        require_range(self, 0, 0.5, "held_out")
        if self.best != Settings.best and not self.validates:
            raise InputError(f"best={self.best!r} is a metric of validation, and there is none.")
        self._check_processes()
        if self.logger != "csv" and importlib.util.find_spec(self.logger) is None:
            raise ModuleNotFoundError(
                f"logger={self.logger!r} needs a package: pip install {self.logger}"
            )
        object.__setattr__(self, "device", _available(self.device))

    @property
    def validates(self) -> bool:
        return self.validations != 0

    @property
    def metric(self) -> str:
        """The name of the metric in ``best``."""
        return self.best.removeprefix("-").removeprefix("validation/")

    def _check_processes(self) -> None:
        if not 0 <= self.workers <= self.num_envs:
            raise InputError(f"workers must be from 0 to num_envs, got {self.workers}.")
        if not 1 <= self.learners <= self.num_envs:
            raise InputError(f"learners must be from 1 to num_envs, got {self.learners}.")
        if self.learners * self.workers > self.num_envs:
            raise InputError("Each learner has its own workers, and each of those needs an env.")
        if self.learners > 1 and self.backend == "ray":
            raise InputError(
                "learners does not go with backend='ray'. Across machines, use torchrun."
            )
        if self.learners > 1 and self.self_play:
            raise InputError("self_play keeps its earlier policies in one learner. Use workers.")
        if self.address is not None and self.backend != "ray":
            raise InputError("address needs backend='ray'.")


@dataclass(frozen=True)
class TrainConfig(Settings):
    """All the arguments of ``train``: the plain settings, and those that are code, data or a place.

    ``with_instances`` and ``with_warm_start`` replace ``instances``, ``validation_instances`` and
    ``init`` with what they have read from them.
    """

    env: Callable[..., EnvBase]
    """an env class, or a function that makes a new env. To imitate a log without an env, steps from
    :func:`from_transitions` or a :class:`Rollout`; only a ``validation`` env is then played."""
    algorithm: Algorithm = PPO()  # noqa: RUF009
    """the algorithm and its hyperparameters. The sizes that are left out follow the env."""
    _: KW_ONLY
    out: StrPath | None = None
    """a folder for the config, metrics and checkpoints. None writes nothing."""
    overwrite: bool = False
    """replace a run that is already in ``out``."""
    resume: bool = False
    """go on from the last checkpoint in ``out``, if there is one. A setting that is left out then
    comes from the run. Ctrl-C and SIGTERM save a checkpoint before they end the run."""
    callback: Callback | None = None
    """called after each batch with the frames so far, the batch's metrics and the policy. It stops
    the run by returning True."""
    validation: Callable[..., EnvBase] | None = None
    """the env to validate on, such as one with larger graphs; by default ``env``."""
    encoder: EncoderChoice = None
    """arguments of ``GraphEncoder``, or a function from the graph spec to a module. Under a
    group's name, the dict may hold either of these for that group alone."""
    heads: Mapping[str, HeadFactory] | None = None
    """your own last layers for parts of the action, as in :class:`GraphActor`."""
    readout: ReadoutFactory | None = None
    """your own pooling, as in :class:`GraphActor`, for each network that pools a graph."""
    fixed: Mapping[str, object] | None = None
    """the groups or the ids of the agents that do not learn, each with its policy: ``"random"``, a
    run, its folder, a policy, or a function that writes the group's action into a step and returns
    that."""
    instances: object = None
    """what the env's episodes start from. A list or a dataset is shuffled for each pass. A
    function returns one instance or yields several, and gets a NumPy generator if it has a
    parameter ``rng``. A :class:`Problem` also takes files, folders and patterns."""
    validation_instances: object = None
    """the same for validation. Without these or a ``validation`` env, it plays those of
    ``instances`` that are ``held_out``."""
    init: object = None
    """start from the weights of a run, its folder or a policy. The scaling comes along, and so
    does the critic of a run of the same algorithm. ``encoder`` defaults to its own."""

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise TypeError(f"algorithm must be an instance such as PPO(), got {self.algorithm!r}.")
        super().__post_init__()
        if self.learners > 1 and not self.algorithm.data_parallel:
            raise InputError(
                f"{type(self.algorithm).__name__} cannot share its updates among learners, as it "
                "is not data_parallel like PPO. To collect in several processes, use workers."
            )
        if self.resume and (self.out is None or self.overwrite):
            raise InputError("resume needs the run folder as out=, and does not go with overwrite.")
        if self.logger != "csv" and self.out is None:
            raise InputError(f"logger={self.logger!r} needs a run folder: pass out=.")
        require_function("callback", self.callback, "frames", "metrics", "policy")

    @property
    def folder(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()

    @property
    def holds_out(self) -> bool:
        """Whether validation takes its instances away from training."""
        if self.validation is not None or self.validation_instances is not None:
            return False
        return self.instances is not None and self.validates and self.held_out > 0

    @property
    def limits(self) -> Mapping[str, float]:
        """Those on the mean costs of an episode."""
        return (self.algorithm.limits if isinstance(self.algorithm, PPO) else None) or {}

    @property
    def network_options(self) -> NetworkOptions:
        return NetworkOptions(self.encoder, self.heads, self.readout)

    def source(self, key: str) -> InstanceSource | None:
        """That of one of the ``INSTANCE_KEYS``. After :func:`with_instances` this reads nothing."""
        env = self.env if key == "instances" else self.validation or self.env
        return None if getattr(self, key) is None else open_instances(getattr(self, key), env, key)


SETTINGS = tuple(field.name for field in fields(Settings))
KEYWORDS = tuple(field.name for field in fields(TrainConfig) if field.kw_only)
INSTANCE_KEYS = ("instances", "validation_instances")


def checked_keywords(passed: Mapping[str, object]) -> dict[str, Any]:
    """Those of ``train``, each of its annotated type. On resuming, None leaves a setting out."""
    keywords = {}
    for name, value in passed.items():
        require_known(name, KEYWORDS, "setting")
        if value is not None or not passed.get("resume"):
            keywords[name] = value.item() if isinstance(value, np.generic) else value
    return checked(TrainConfig, keywords, "")


def with_logged_steps(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of ``train``. Steps in place of the env become the rollout to imitate."""
    steps, algorithm = arguments["env"], arguments.get("algorithm", Imitation())
    if isinstance(steps, str | Path | list):
        raise TypeError(
            "Expected an env class, a function that makes an env, or steps. For steps, open a file "
            "with gr.load_rollout, or convert a list of tuples with gr.from_transitions."
        )
    if isinstance(arguments.get("validation"), TensorDictBase | Rollout):
        raise TypeError("validation plays episodes, so it must be an env class and not steps.")
    if not isinstance(steps, TensorDictBase | Rollout):
        return dict(arguments)
    if not isinstance(algorithm, Imitation) or algorithm.rollout is not None:
        raise InputError(
            "Without an env, train takes gr.Imitation(), which copies the actions in the steps. To "
            "learn from their rewards, use TorchRL's IQL or CQL loss."
        )
    if arguments.get("validation") is None:
        if arguments.get("validations"):
            raise InputError("Steps cannot be played, so validations need an env as validation=.")
        arguments = {**arguments, "validations": 0}
    rollout = steps if isinstance(steps, Rollout) else Rollout.of(steps)
    env = partial(EnvSpecs.from_schema_text, schema_as_text(rollout.env_schema))
    return {**arguments, "env": env, "algorithm": replace(algorithm, rollout=rollout)}


def with_instances(config: TrainConfig) -> TrainConfig:
    """``config`` with its instances read."""
    instances, for_validation = map(config.source, INSTANCE_KEYS)
    return replace(config, instances=instances, validation_instances=for_validation)


def with_held_out(config: TrainConfig) -> TrainConfig:
    """``config`` with some of its instances set aside, if validation has none of its own."""
    if (instances := config.source("instances")) is None or not config.holds_out:
        return config
    if (split := Split.of(instances, config.held_out, config.validation_episodes)) is not None:
        return replace(config, instances=split)
    if config.best != Settings.best:
        raise InputError(
            f"best={config.best!r} needs a validation, and training needs the only instance. Pass "
            "validation_instances, or held_out=0 to validate on that instance."
        )
    return replace(config, validations=0)


def _available(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={str(device)!r} cannot be used: {error}") from None


def takes_fields_of(model: Callable[P, object]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Show a dataclass's fields as a function's parameters, to ``help`` and to type checkers.

    The function itself stays as it is, so its ``**keywords`` hold only what the caller passed.
    """

    def decorate(function: Callable[..., T]) -> Callable[P, T]:
        returned = inspect.signature(function).return_annotation
        signature = inspect.signature(model).replace(return_annotation=returned)
        described = _field_docstrings(model)
        entries = [f"{name}: {described[name]}" for name in signature.parameters]
        lines = textwrap.indent("\n".join(entries), "    ")
        summary, _, rest = (inspect.getdoc(function) or "").partition("\n\n")
        function.__doc__ = f"{summary}\n\nArgs:\n{lines}\n\n{rest}"
        vars(function)["__signature__"] = signature
        return function

    return decorate


def _field_docstrings(model: object) -> dict[str, str]:
    """The text below each field, bases included. Python keeps it only in the source."""
    assert isinstance(model, type)
    described = {}
    for kind in model.__mro__[:-1]:
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for field, below in pairwise(ast.iter_child_nodes(definition)):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    described[name] = text
    return described
