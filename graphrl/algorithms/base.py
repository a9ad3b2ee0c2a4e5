"""The two classes that make an algorithm: its settings, and what learns.

A built-in algorithm also sets ``name``, and is listed in ``BUILT_IN`` in ``runs/names.py``.
"""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import math
import warnings
from collections import ChainMap
from collections.abc import Collection, Sequence
from statistics import mean
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.optim import Optimizer

from graphrl.agents.core import AgentGroup
from graphrl.agents.kinds import KINDS
from graphrl.algorithms.peers import Peers
from graphrl.errors import InputError
from graphrl.policy.actor import join_actors
from graphrl.policy.networks import Networks
from graphrl.policy.probing import modules_in
from graphrl.policy.trunk import Pooling
from graphrl.settings import checked, require_known, require_range

ACTION_KINDS = (*(part.kind for part in KINDS), "dependent")

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class EnvTraits:
    """What a glance at an env under random play has shown.

    Attributes:
        has_groups: whether its agents come in groups.
        rows: the work of one step for a network, in nodes.
        episode_steps: the mean length of an episode; infinite if none ended.
        is_cut_off: whether an episode was truncated.
        pays_on_the_way: whether a reward came before the last step of an episode.
        pays_at_the_end: whether one came on a last step.
        pays_for_lasting: whether each step paid the same gain until the episode terminated.
            Episodes then grow as the policy learns.
        step_duration: the mean of ``Outcome.duration``.
        is_self_play: whether the run plays it against itself.
    """

    has_groups: bool
    rows: int
    episode_steps: float
    is_cut_off: bool
    pays_on_the_way: bool
    pays_at_the_end: bool
    pays_for_lasting: bool
    step_duration: float = 1.0
    is_self_play: bool = False

    @property
    def most_graphs(self) -> int:
        """How many of its graphs the default network can learn from at once, in about 1 GB."""
        return max(2**17 // self.rows, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(abc.ABC):
    """The base of an algorithm. A subclass is a frozen dataclass of its hyperparameters.

    Args:
        frames_per_batch: env steps collected between updates, over all envs.
        lr: the learning rate of the default optimiser, Adam.
        anneal_lr: lower the learning rate of every optimiser linearly to zero.
        gamma: the discount.
        max_grad_norm: :meth:`Learner.descend` clips gradients to this norm; 0 turns that off.
        shared_groups: all groups use one encoder.

    Attributes:
        action_kinds: the kinds of action that it takes, which a subclass must set. They are
            ``"categorical"``, ``"continuous"``, ``"selection"`` (``SelectNode``, ``SelectEdge``)
            and ``"per_row"`` (``PerNode``, ``PerEdge``). Each part of a dict must be one of them,
            and an ``After`` also needs ``"dependent"``.
        takes_turns: whether it credits an action with the rewards that come while the agent waits.
            If not, the first batch with a waiting agent is refused.
        data_parallel: whether several learners can share a run. Each then calls
            :meth:`Learner.descend` equally often, which averages their gradients.
        warmup_frames: how many env steps the learner lets pass before it learns. The trainer
            refuses a shorter run.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True, kw_only=True)
        ... class Mine(gr.Algorithm):
        ...     action_kinds = ("selection",)
        ...     frames_per_batch: int = 256
        ...     def make_learner(self, networks, actors):
        ...         return MyLearner(self, actors)  # see Learner
        >>> Mine(lr=3e-4).lr
        0.0003
    """

    __slots__ = ("__dict__", "__weakref__", "_passed")
    _passed: ClassVar[frozenset[str]]

    action_kinds: ClassVar[Collection[str]] = ()
    takes_turns: ClassVar[bool] = False
    data_parallel: ClassVar[bool] = False
    warmup_frames = 0

    frames_per_batch: int
    lr: float = 1e-3
    anneal_lr: bool = True
    gamma: float = 0.99
    max_grad_norm: float = 1.0
    shared_groups: bool = True

    def __new__(cls, *args: object, **settings: object) -> Self:
        algorithm = super().__new__(cls)
        # A resumed run fills in the other settings, and so must know which these were.
        object.__setattr__(algorithm, "_passed", frozenset(settings))
        return algorithm

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, None]]:
        return (), dict.fromkeys(sorted(self._passed))  # so that a copy knows them too

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __post_init__(self) -> None:
        for kind in type(self).__mro__:
            lost = sorted(vars(kind).keys() & vars(self).keys())
            if lost and issubclass(kind, Algorithm) and "__dataclass_fields__" not in vars(kind):
                raise TypeError(
                    f"{kind.__name__} sets {lost}, which takes effect only with annotations and "
                    "@dataclass(frozen=True, kw_only=True) on the class."
                )
        for key, value in checked(type(self), vars(self), type(self).__name__).items():
            object.__setattr__(self, key, value)
        require_range(self, 1, math.inf, "frames_per_batch")
        require_range(self, 0, math.inf, "lr", "max_grad_norm")
        require_range(self, 0, 1, "gamma")

    @property
    def episodes_per_instance(self) -> int:
        """With 0, a batch cuts episodes where it ends. Any other number asks for whole episodes.

        A batch is then ``[episodes, time]``, and so many rows after each other play one instance.
        ``("collector", "mask")`` is false on the padding after an episode's end.
        """
        return 0

    @property
    def is_offline(self) -> bool:
        """Whether :meth:`Learner.stored_batch` gives all batches, so only validation plays."""
        return False

    def suited_to(self, env: EnvTraits) -> dict[str, Any]:
        """Values for the settings that follow the env. ``train`` uses them for those left out.

        Large graphs get smaller minibatches, and batches in proportion.
        """
        if (size := getattr(type(self), "minibatch_size", None)) is None:
            return {}
        suited = min(size, max(2**13 // env.rows, 16), env.most_graphs)
        frames = math.ceil(self.frames_per_batch * suited / size)
        return {"minibatch_size": suited, "frames_per_batch": frames}

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        """Raise a ``ValueError`` if it cannot train these groups. Extend this to refuse more."""
        name = type(self).__name__
        if not self.action_kinds or isinstance(self.action_kinds, str):
            raise TypeError(f"{name} must set action_kinds to a tuple of some of {ACTION_KINDS}.")
        for kind in self.action_kinds:
            require_known(kind, ACTION_KINDS, "kind of action")
        for group in groups:
            for part in group.parts:
                kinds = [part.kind] if part.dependence is None else ["dependent", part.kind]
                if lacking := [kind for kind in kinds if kind not in self.action_kinds]:
                    raise InputError(
                        f"{name} takes {' and '.join(self.action_kinds)} actions. {group.label} "
                        f"has {type(part.declared).__name__} as its {part.label}, which is "
                        f"{lacking[0]}. PPO takes every kind of action."
                    )

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        """The module that acts for one group. If it is your own, ``load_run`` needs this class."""
        return networks.actor(group)

    @abc.abstractmethod
    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        """What trains the ``actors``, of which there is one for each of ``networks.groups``."""


class Learner(nn.Module, abc.ABC):
    """The networks and losses of an algorithm, and its update.

    A checkpoint holds its parameters, its buffers and the state of its optimisers.

    Args:
        algorithm: its hyperparameters.
        actors: what :meth:`Algorithm.make_learner` was given.

    Attributes:
        policy: the actors as one module, which a run validates and returns.
        explorer: what collects; the policy, unless you set another. Workers get its weights.
        optimizers: those of :meth:`make_optimizers`, from the first update on.
        metric_names: metrics that it may report only later, as after a warm-up. An extra of the
            env with such a name is logged as ``extras/{name}`` from the start.

    Examples:
        This one raises the probability of a single agent's actions that are paid at once.

        >>> class MyLearner(gr.Learner):
        ...     def update(self, batch, progress):
        ...         reward = batch["next", "reward"].squeeze(-1)  # [envs, time]
        ...         log_prob = self.policy.get_dist(batch).log_prob(batch["action"])
        ...         self.descend(-(reward * log_prob).mean())
    """

    def __init__(self, algorithm: Algorithm, actors: Sequence[TensorDictModuleBase]) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.policy = self.explorer = join_actors(actors)
        self.optimizers: list[Optimizer] = []
        self.metric_names: set[str] = set()
        self._reported: dict[str, list[Tensor]] = {}
        self.peers, self._has_descended = Peers(), False

    def make_optimizers(self) -> list[Optimizer]:
        """Called once the weights are on their device. By default, one Adam for them all."""
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return [torch.optim.Adam(trained, self.algorithm.lr, fused=True)]

    def stored_batch(self, frames: int) -> TensorDictBase | None:
        """To learn offline, return about ``frames`` steps. Nothing is then collected."""
        return None

    @abc.abstractmethod
    def update(self, batch: TensorDictBase, progress: float) -> None:
        """Learn from an ``[envs, time]`` batch, collected at ``progress`` from 0 to 1."""

    def descend(self, loss: Tensor, optimizer: Optimizer | None = None) -> None:
        """Take one clipped step with ``optimizer``, or with the only one. Reports ``grad_norm``."""
        if optimizer is None:
            if len(self.optimizers) != 1:
                raise InputError(f"Tell descend which of {len(self.optimizers)} optimisers to use.")
            optimizer = self.optimizers[0]
        optimizer.zero_grad()  # to None, so that Adam leaves the networks of absent groups alone
        loss.backward()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        loss = self.peers.average_gradients(weights, loss)
        grads = [weight.grad for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(grads).to(loss.device)
        value, size = torch.stack([loss.detach().reshape(()), norm]).tolist()
        if not math.isfinite(value + size):
            raise FloatingPointError(
                f"The loss is {value:g} and its gradient norm is {size:g}, so "
                "training stopped before the weights changed. Scale the rewards and any raw "
                "features, or lower lr."
            )
        if size > (limit := self.algorithm.max_grad_norm) > 0:
            nn.utils.clip_grads_with_norm_(weights, limit, norm)
        optimizer.step()
        self._has_descended = True
        self.report(grad_norm=norm)

    def from_each_learner(self, value: T) -> list[T]:
        """The ``value`` of each of the run's ``learners``, all of which must call this now."""
        return self.peers.gather(value, "calls from_each_learner")

    def report(self, group: AgentGroup | None = None, /, **values: Tensor | float) -> None:
        """Log each value as ``train/{name}``, or under ``group``, as its mean over this update."""
        for name, value in values.items():
            if not isinstance(value, Tensor):
                value = torch.tensor(value, dtype=torch.float64)
            elif not value.is_floating_point():
                value = value.float()
            key = name if group is None else group.prefixed(name)
            self._reported.setdefault(key, []).append(value.detach().mean())

    def extra_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What else resuming needs, such as a replay buffer: JSON values, and named tensors."""
        return {}, {}

    def load_extra_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Take back what :meth:`extra_state` gave. As in any JSON, keys come back as strings."""
        if values or tensors:
            raise TypeError(f"{type(self).__name__} has extra_state, so it needs load_extra_state.")

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """The trainer's call: anneal, run :meth:`update`, and return what that reported."""
        if self.algorithm.anneal_lr:
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group.setdefault("initial_lr", group["lr"]) * (1 - progress)
        self._reported, self._has_descended = {}, False
        if self.update(batch, progress) is not None:
            raise TypeError("update must return nothing. Log metrics with self.report(name=value).")
        means = {name: float(torch.stack(values).mean()) for name, values in self._reported.items()}
        if self.peers.count > 1 and not self._has_descended:
            self._require_same_weights()
        each = self.peers.gather(means, "ends its update")
        return {name: mean(one[name] for one in each if name in one) for name in ChainMap(*each)}

    def _require_same_weights(self) -> None:
        digest = hashlib.sha256()
        for weight in self.parameters():
            digest.update(weight.detach().cpu().double().numpy().tobytes())
        if len(set(self.peers.gather(digest.digest(), "ends its update"))) > 1:
            raise RuntimeError(
                "The learners' weights have parted. Take each step with self.descend(loss), which "
                "alone shares the gradients."
            )


def settings_left_out(algorithm: Algorithm) -> list[str]:
    """The fields that were not passed to the constructor, and still have their defaults."""
    return [
        field.name
        for field in dataclasses.fields(algorithm)
        if field.init
        and field.name not in algorithm._passed
        and getattr(algorithm, field.name) == field.default
    ]


def make_actors(algorithm: Algorithm, networks: Networks) -> list[TensorDictModuleBase]:
    algorithm.check_groups(networks.groups)
    return [algorithm.make_actor(networks, group) for group in networks.groups]


def build_learner(
    algorithm: Algorithm, networks: Networks, actors: list[TensorDictModuleBase] | None = None
) -> Learner:
    """A learner on its device, with its optimisers. Without ``actors`` it gets new ones."""
    learner = algorithm.make_learner(networks, actors or make_actors(algorithm, networks))
    if not isinstance(learner, Learner):
        raise TypeError(f"make_learner must return a gr.Learner, got {learner!r:.80}.")
    learner.to(networks.device)
    learner.optimizers = list(learner.make_optimizers())
    _require_checkpoint_holds_all(learner)
    if networks.readout is not None and not modules_in(learner, Pooling):
        warnings.warn(
            f"readout has no effect, as no network of this {type(algorithm).__name__} sums up the "
            "graph. The policy of a group sees only each agent's own node.",
            stacklevel=2,
        )
    return learner


def _require_checkpoint_holds_all(learner: Learner) -> None:
    for name, value in vars(learner).items():
        if isinstance(value, Optimizer) and value not in learner.optimizers:
            raise TypeError(
                f"A checkpoint would lack the optimiser {name!r}. Return it from make_optimizers."
            )
    groups = [group for optimizer in learner.optimizers for group in optimizer.param_groups]
    if {weight for group in groups for weight in group["params"]} - set(learner.parameters()):
        raise InputError(
            "An optimiser has a weight that is no parameter of the learner, so a checkpoint would "
            "lack it. Keep modules in an nn.ModuleList, not in a list."
        )


def require_no_waiting(
    algorithm: Algorithm, groups: Sequence[AgentGroup], batch: TensorDictBase
) -> None:
    for group in groups:
        if group.waits(batch).any():
            raise InputError(
                f"{group.label} has agents that wait for their turn, which "
                f"{type(algorithm).__name__} does not take. Use PPO or DQN. An algorithm of your "
                "own that does sets takes_turns = True."
            )


def draw_minibatches(
    learner: Learner, agents: Tensor, frames: int, size: int, epochs: int
) -> list[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Shuffle items into minibatches of about ``size`` frames, equally many for each learner.

    ``agents`` has a row of counts for each item. A minibatch is its items' numbers, their summed
    counts, and the mean of those over the learners. So no step waits for a device or a learner.
    """
    all_frames, lengths = zip(*learner.from_each_learner((frames, len(agents))), strict=True)
    count = min(math.ceil(sum(all_frames) / size), max(lengths))
    if not count:
        return []
    orders = (torch.randperm(len(agents)) for _ in range(epochs))
    indices = [index for order in orders for index in order.tensor_split(count)]
    on_host = agents.cpu().numpy()
    counts = np.array([on_host[index.numpy()].sum(0) for index in indices])
    means = np.mean(learner.from_each_learner(counts), 0)
    on_device = torch.cat(indices).to(agents.device).split(list(map(len, indices)))
    return list(zip(on_device, counts, means, strict=True))


def metric_names(groups: Sequence[AgentGroup], *per_group: str) -> set[str]:
    """The names under which each group reports ``per_group``, and the gradient's norm."""
    return {"grad_norm", *(group.prefixed(name) for group in groups for name in per_group)}
