"""Imitation of a rollout file, an expert, solutions, or the policy's own best episodes."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeGuard

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from graphrl.agents.as_json import require_fit
from graphrl.agents.core import (
    NOT_PADDING,
    ActionPart,
    AgentGroup,
    AgentRows,
    choose_parts,
    first_true,
)
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Learner
from graphrl.algorithms.reinforce import LikelihoodAlgorithm, LikelihoodLearner
from graphrl.envs.protocol import Instance, Solution
from graphrl.errors import InputError
from graphrl.inference.fixed import without_fixed
from graphrl.policy.distributions import OPEN_SPAN
from graphrl.policy.networks import Networks
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps, PolicyLike, call, device_of, in_keys_of
from graphrl.ragged.tensor import Ragged
from graphrl.settings import require_range
from graphrl.specs.fields import as_key
from graphrl.storage.dataset import continues
from graphrl.storage.files import StrPath
from graphrl.storage.rollouts import Rollout, load_rollout
from graphrl.storage.step_table import StepTable, time_axis

CODE_SETTINGS = ("expert", "solutions")
"""Those that a config gives as ``module:function``."""
_MARGIN = 0.01
_STEPS_CHECKED_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class Imitation(LikelihoodAlgorithm):
    """Maximise the likelihood of good actions, of every kind.

    Give one of ``rollout``, ``expert``, ``solutions`` and ``samples``. :class:`Algorithm` explains
    the arguments that are not listed here.

    Args:
        frames_per_batch: env steps between updates, collected or drawn from the file.
        gamma: with ``samples``, discounts each reward from the start of its episode.
        rollout: a file from :func:`save_rollout`, a :class:`Rollout`, or steps from
            :func:`from_transitions`. The env is then used only to validate.
        expert: a policy without memory, or a function that writes the actions into a batch of
            steps and returns it. In a config it is ``module:function``.
        dagger: the policy plays, and the expert says what it would have done. By default the
            expert plays.
        solutions: a function from one of ``train``'s ``instances`` to a good solution, such as a
            solver or a heuristic. The env's ``action_towards`` turns that into actions. In a config
            it is ``module:function``.
        episodes_per_solution: as solving is slow, each of the ``solutions`` serves this many
            episodes on average. Half of them are of a part, if the env has ``cut_part``.
        samples: self-labelling. Each instance is played this often, and each group imitates the
            episode in which it earned most.
        minibatch_size: env steps per gradient step.
        epochs: passes over each batch.
        memory: give each agent a GRU state, trained through whole episodes.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> imitation = gr.Imitation(expert=VertexCover.baseline, frames_per_batch=32)
        >>> run = gr.train(VertexCover, imitation, frames=32, validations=0)
    """

    name = "imitation"

    frames_per_batch: int = 1024
    gamma: float = 1.0
    rollout: StrPath | Rollout | TensorDictBase | None = None
    expert: PolicyLike | None = None
    dagger: bool = False
    solutions: Callable[[Instance], Solution] | None = None
    episodes_per_solution: int = 16
    samples: int | None = None
    minibatch_size: int = 128
    epochs: int = 1
    memory: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._sources():  # without any, a run that is resumed may yet give one
            self._require_one_source()
        if isinstance(self.rollout, str | os.PathLike):
            object.__setattr__(self, "rollout", os.fspath(self.rollout))
        elif isinstance(self.rollout, TensorDictBase):
            object.__setattr__(self, "rollout", Rollout.of(self.rollout))
        elif not isinstance(self.rollout, Rollout | None):
            raise InputError(
                f"rollout must be steps, or the path of a file of them: {self.rollout!r:.60}."
            )
        if self.expert is not None and (not callable(self.expert) or isinstance(self.expert, type)):
            raise InputError(
                "expert must be a policy such as run.policy, or a function that writes the actions "
                f"into a batch of steps; got {self.expert!r:.60}."
            )
        if self.solutions is not None and not callable(self.solutions):
            raise InputError(
                "solutions must be a function from an instance to its solution, got "
                f"{self.solutions!r:.60}."
            )
        if self.dagger and self.expert is None:
            raise InputError("dagger needs an expert.")
        if self.samples is not None:
            require_range(self, 2, math.inf, "samples")
        require_range(self, 1, math.inf, "minibatch_size", "epochs", "episodes_per_solution")

    def _sources(self) -> list[str]:
        names = ("rollout", "expert", "solutions", "samples")
        return [name for name in names if getattr(self, name) is not None]

    def _require_one_source(self) -> None:
        if len(self._sources()) != 1:
            raise InputError(
                "Imitation needs one of rollout (a file), expert (a policy), solutions (a solver) "
                f"and samples (to label itself); got {' and '.join(self._sources()) or 'none'}."
            )

    @property
    def is_offline(self) -> bool:
        return self.rollout is not None

    @property
    def episodes_per_instance(self) -> int:
        if self.memory and (self.expert is not None or self.solutions is not None):
            return 1
        return self.samples or 0

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        self._require_one_source()
        return ImitationLearner(self, networks, actors)


def imitates_solutions(algorithm: object) -> TypeGuard[Imitation]:
    return isinstance(algorithm, Imitation) and algorithm.solutions is not None


class ImitationLearner(LikelihoodLearner):
    algorithm: Imitation

    def __init__(
        self, algorithm: Imitation, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, networks, actors, least_squares=True)
        self._recording = None
        if isinstance(rollout := algorithm.rollout, str):
            self._recording = Recording(load_rollout(rollout), rollout, networks, algorithm.memory)
        elif isinstance(rollout, Rollout):
            self._recording = Recording(rollout, "the rollout", networks, algorithm.memory)
        if algorithm.expert is not None:
            self.expert = Expert(algorithm.expert, networks)
            if not algorithm.dagger:
                self.explorer = self.expert

    def stored_batch(self, frames: int) -> TensorDictBase | None:
        return None if self._recording is None else self._recording.draw(frames)

    def update(self, batch: TensorDictBase, progress: float) -> None:
        if self.algorithm.dagger:
            batch = self.expert.label(batch)
        if self.algorithm.samples is None:
            batch = _within_bounds(batch, self.groups)
            weights = [torch.ones(len(batch))] * len(self.groups)
        else:
            weights = [self.best_episodes(self.returns(batch, group)) for group in self.groups]
        self.fit(batch, weights, self.algorithm.epochs)

    def best_episodes(self, returns: Tensor) -> Tensor:
        """1 for the best of each instance and NaN for the rest. Equal episodes teach nothing."""
        by_instance = returns.view(-1, self.algorithm.episodes_per_instance)
        most, best = by_instance.max(1, keepdim=True)
        is_best = torch.arange(by_instance.shape[1]) == best
        some_are_worse = (by_instance < most).any(1, keepdim=True)
        return torch.where(is_best & some_are_worse, 1.0, torch.nan).view(-1)


class Expert(TensorDictModuleBase):
    """Writes a policy's greedy actions for the groups that learn, and nothing else."""

    def __init__(self, policy: PolicyLike, networks: Networks) -> None:
        super().__init__()
        groups, schema = self._groups, self._schema = networks.groups, networks.env_schema
        policy = without_fixed(policy)
        for network in policies_in(policy):
            require_fit(network.env_schema, schema, "The expert")
        if any(as_key(key)[-1] == "next_memory" for key in in_keys_of(policy)):
            raise InputError(
                "An expert cannot have memory. Save its steps with save_rollout or graphrl "
                "collect, and imitate that file."
            )
        # No submodule, so that it is neither trained nor saved.
        self.__dict__["policy"] = copy.deepcopy(policy) if isinstance(policy, nn.Module) else policy
        self.in_keys = list(dict.fromkeys(key for group in groups for key in schema.in_keys(group)))
        self.out_keys = [g.key("action", *part.path) for g in groups for part in g.parts]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if isinstance(self.policy, nn.Module):
            self.policy._apply(fn)
        return self

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        steps = tensordict.exclude(*(group.key("action") for group in self._groups))
        flat = FlatSteps(steps.to(device_of(self.policy) or "cpu").copy(), wants_log_prob=False)
        written = call(self.policy, flat, explore=False).steps
        for key in self.out_keys:
            if written.get(key, None) is None:
                raise InputError(f"The expert must set steps[{key!r}] and return the steps.")
            tensordict.set(key, written.get(key).to(tensordict["done"].device))
        return tensordict

    def label(self, batch: TensorDictBase) -> TensorDictBase:
        """``batch`` with the expert's actions, which get the checks that an env would make."""
        steps = self(batch.exclude("next").reshape(-1))
        _check_actions(steps, self._schema, self._groups, "the expert")
        return steps.reshape(batch.shape)


def _check_actions(
    steps: TensorDictBase, schema: EnvSchema, groups: Sequence[AgentGroup], source: str
) -> None:
    graphs, check = schema.read_graphs(steps), partial(_checked_part, steps, source)
    for group in groups:
        choose_parts(AgentRows.from_steps(steps, graphs, group), check)


def _checked_part(
    steps: TensorDictBase, source: str, part: ActionPart, agents: AgentRows
) -> Tensor:
    """The value of one part, which is also written back in the env's form."""
    key = agents.group.key("action", *part.path)
    if steps[key].is_floating_point() and not part.spec.dtype.is_floating_point:
        raise InputError(f"The {key!r} from {source} must have dtype {part.spec.dtype}.")
    try:
        steps[key] = part.conform(steps[key], tuple(agents.shape))
        value = part.take(agents, steps[key])
    except ValueError as error:
        raise InputError(f"The {key!r} from {source} does not fit: {error}") from None
    illegal = agents.acts & ~(part.is_legal(agents, value) | part.is_skipped(agents))
    if illegal.any():
        who = agents.name(first_true(illegal))
        raise InputError(f"{who} got an illegal {part.label!r} from {source}.")
    return value


def _within_bounds(steps: TensorDictBase, groups: Sequence[AgentGroup]) -> TensorDictBase:
    """Move continuous actions off their bounds, where a squashed normal could never fit them."""
    steps = steps.copy()
    for group in groups:
        for part in group.parts:
            key, bounds = group.key("action", *part.path), part.format.bounds
            if bounds is None or not part.spec.dtype.is_floating_point:
                continue
            action = steps[key]
            values = action.concat() if isinstance(action, Ragged) else action
            if not values.numel():
                continue
            rows = values.reshape(-1, *part.format.shape)
            low, high = (torch.as_tensor(bound).to(rows) for bound in bounds)
            span, span_seen = high - low, rows.amax(0) - rows.amin(0)
            margin = _MARGIN * torch.where(span < OPEN_SPAN, span, span_seen)
            values = rows.clamp(low + margin, high - margin).view(values.shape)
            if isinstance(action, Ragged):
                values = Ragged.from_list(values.split(action.lengths().reshape(-1).tolist()))
            steps[key] = values.reshape(action.shape)
    return steps


class Recording:
    """Draws the steps of a rollout at random, alone or as whole episodes."""

    def __init__(self, rollout: Rollout, name: str, networks: Networks, episodes: bool) -> None:
        schema = networks.env_schema
        require_fit(rollout.env_schema, schema, name)
        steps, keys = rollout.steps, []
        for group in networks.groups:
            keys += schema.in_keys(group) + [group.key("action", *p.path) for p in group.parts]
            if episodes and group.name is not None:
                keys.append(group.key("is_init"))
        if episodes:
            keys.append(("next", "done"))
        if missing := [key for key in keys if steps.get(key, None) is None]:
            raise InputError(f"The steps in {name} lack {missing[0]!r}.")
        index = _real_steps(steps)
        if not len(index):
            raise InputError(f"{name} holds no steps.")
        self._rows, self._length = index.unsqueeze(1), 1.0
        if episodes:
            goes_on = continues(steps, schema).reshape(-1)[index]
            rows = index.tensor_split((~goes_on[:-1]).nonzero()[:, 0] + 1)
            self._rows = pad_sequence(list(rows), batch_first=True, padding_value=-1)
            self._length = len(index) / len(rows)
        kept = steps.select(*keys).set("done", torch.zeros(*steps.shape, 1, dtype=torch.bool))
        self._table = StepTable.of(kept)
        for places in index.split(_STEPS_CHECKED_AT_ONCE):
            if self._fault_in(places, networks) is None:
                continue
            for place in places:
                if (fault := self._fault_in(place, networks)) is not None:
                    step = list(map(int, np.unravel_index(int(place), steps.shape)))
                    raise InputError(f"Step {step} of {name} cannot be imitated. {fault}")

    def _fault_in(self, places: Tensor, networks: Networks) -> ValueError | None:
        """What the env would say to the steps at these flat places."""
        steps = self._steps_at(places)
        try:
            _check_actions(steps, networks.env_schema, networks.groups, "the recording")
        except ValueError as error:
            return error
        return None

    def draw(self, frames: int) -> TensorDictBase:
        """``[rows, time]`` steps, of which about ``frames`` are real."""
        count = max(round(frames / self._length), 1)
        index = self._rows[torch.randint(len(self._rows), (count,))]
        longest = int((index >= 0).sum(1).max())
        index = index[:, :longest]
        return self._steps_at(index.where(index >= 0, index[:, :1])).set(NOT_PADDING, index >= 0)

    def _steps_at(self, places: Tensor) -> TensorDictBase:
        return self._table.rows(places.reshape(-1)).steps(tuple(places.shape))


def _real_steps(steps: TensorDictBase) -> Tensor:
    """Their flat places, in order of time. TorchRL may pad an episode after its end."""
    real = torch.ones(steps.shape, dtype=torch.bool)
    if "done" in steps.keys():
        real &= ~steps["done"].reshape(steps.shape)
    if (mask := steps.get(NOT_PADDING, None)) is not None:
        real &= mask.reshape(steps.shape)
    places = torch.arange(steps.numel()).view(steps.shape)
    return places.movedim(time_axis(steps), -1)[real.movedim(time_axis(steps), -1)]
