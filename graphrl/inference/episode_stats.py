"""Add steps up into the returns of episodes and agents."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import SIGNALS, EnvSchema
from graphrl.envs.accounts import COSTS, cost_of, costs_in
from graphrl.errors import InputError
from graphrl.inference.seats import FIXED, fixed_seats
from graphrl.specs.fields import Key
from graphrl.specs.leaves import AgentNode

_RETURN: Key = ("return",)
_RIVALS: Key = ("rivals",)


@dataclass
class Evaluation:
    """What :func:`evaluate` returns: an entry per episode in each list, in the episodes' order.

    Attributes:
        returns: the sum of all rewards, without those of fixed agents. A team's counts once.
        lengths: the number of steps.
        agent_returns: for each group, the return of each agent's trajectory.
        extras: for each extra that is one number, its value on the last step. NaN stands for a
            missing value, and is left out of the means.
        costs: the total of each of ``Outcome.costs``. Its metric is ``costs/{name}``.

    Examples:
        >>> ours, theirs = gr.Evaluation([3.0, 6.0], [1, 1]), gr.Evaluation([2.0, 3.0], [1, 1])
        >>> ours.mean_return
        4.5
        >>> ours.compare(theirs)["return"]  # the mean difference, and its standard error
        (2.0, 1.0)
    """

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[float]] = field(default_factory=dict)
    costs: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # For each group, how many of its returns belong to each episode.
        self._agent_counts: dict[str, list[int]] = {}
        # For each episode, the sum of the rewards of the agents that are fixed one by one.
        self._rival_returns: list[float] = []

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    def means(self) -> dict[str, float]:
        """The mean of each list, by name. An extra whose name is taken is ``extras/{name}``."""
        return means_of(self)

    def standard_errors(self) -> dict[str, float]:
        """The standard error of each of :meth:`means`. It is NaN for a single episode.

        The agents of one episode share their luck, so they count as one sample.
        """
        return {name: standard_error(pulls) for name, pulls in self._deviations().items()}

    def compare(self, other: Evaluation) -> dict[str, tuple[float, float]]:
        """For each metric of both: this mean less the other's, and the standard error of that.

        With as many episodes on both sides, the error is that of the differences episode by
        episode. It is much smaller if both played the same instances, as with the same seed.
        """
        means, other_means, theirs = self.means(), other.means(), other._deviations()
        compared = {}
        for name, ours in self._deviations().items():
            if name in theirs:
                if len(ours) == len(theirs[name]):
                    error = standard_error(ours - theirs[name])
                else:
                    error = math.hypot(standard_error(ours), standard_error(theirs[name]))
                compared[name] = means[name] - other_means[name], error
        return compared

    def _deviations(self) -> dict[str, np.ndarray]:
        """For each metric, how far each episode pulls it from its mean."""
        deviations = {}
        for name, values in _lists(self).items():
            pulls = np.subtract(values, _mean(values))
            deviations[name] = np.nan_to_num(pulls) / np.mean(~np.isnan(values))
        for group, counts in self._agent_counts.items():
            name = f"{group}/return"
            if name in deviations and sum(counts) == len(deviations[name]):
                episode = np.repeat(np.arange(len(counts)), counts)
                totals = np.bincount(episode, deviations[name], len(counts))
                deviations[name] = totals / fmean(counts)
        return deviations


def standard_error(samples: np.ndarray) -> float:
    return float(samples.std(ddof=1) / math.sqrt(len(samples))) if len(samples) > 1 else math.nan


def means_of(result: Evaluation, taken: Collection[str] = ()) -> dict[str, float]:
    """As ``result.means()``, where the names in ``taken`` belong to other metrics."""
    return {name: _mean(values) for name, values in _lists(result, taken).items()}


def _mean(values: Sequence[float]) -> float:
    return fmean(value for value in values if not math.isnan(value))


def _lists(result: Evaluation, taken: Collection[str] = ()) -> dict[str, Sequence[float]]:
    lists: dict[str, Sequence[float]] = {"return": result.returns, "length": result.lengths}
    lists |= {f"{group}/return": values for group, values in result.agent_returns.items()}
    lists |= {f"costs/{name}": values for name, values in result.costs.items()}
    for name, values in result.extras.items():
        lists[f"extras/{name}" if name in lists or name in taken else name] = values
    return {name: values for name, values in lists.items() if not np.isnan(values).all()}


def join_results(results: list[Evaluation]) -> Evaluation:
    joined = Evaluation(costs={name: [] for result in results for name in result.costs})
    for result in results:
        for name, values in joined.costs.items():  # a cost that was never reported is 0
            values += result.costs.get(name, [0.0] * len(result.returns))
        joined._rival_returns += result._rival_returns
        joined.returns += result.returns
        joined.lengths += result.lengths
        for name, values in result.agent_returns.items():
            joined.agent_returns.setdefault(name, []).extend(values)
        for name, values in result.extras.items():
            joined.extras.setdefault(name, []).extend(values)
        for name, counts in result._agent_counts.items():
            joined._agent_counts.setdefault(name, []).extend(counts)
    return joined


def leads(result: Evaluation, rivals: int) -> np.ndarray:
    """For each episode, how far the return is above the mean of so many fixed rivals'."""
    return np.subtract(result.returns, np.divide(result._rival_returns, rivals))


def extras_of(env: EnvBase) -> dict[str, TensorSpec]:
    """The entries at the root of an observation that no policy reads."""
    return {
        name: spec
        for name, spec in env.full_observation_spec.items()
        if not isinstance(spec, Composite) and name not in ("is_init", "action_mask")
    }


class EpisodeStats:
    """Adds up the steps of a batched env, on the CPU and in float64.

    Args:
        fixed: the groups whose rewards are no part of an episode's return, unless all are.

    Attributes:
        lengths: the steps so far of each episode under way.
    """

    def __init__(self, env: EnvBase, fixed: Collection[str | None] = ()) -> None:
        rewards = env.full_reward_spec.keys(True)
        self._groups = [g for g in EnvSchema.of(env).slot_groups if g.key("reward") in rewards]
        self._extras = [
            name
            for name, spec in extras_of(env).items()
            if not isinstance(spec, NonTensor) and spec.shape[env.ndim :] in ((), (1,))
        ]
        self._begin_episodes()
        self._teams = teams = [group for group in self._groups if group.team]
        ours = len(teams) == 1 and isinstance(env.observation_spec[teams[0].key("node")], AgentNode)
        self._copies_root_reward = teams[0] if ours else None
        self._scored = [group for group in self._groups if group.name not in fixed] or self._groups
        self._finished: dict[int, Evaluation] = defaultdict(Evaluation)

    def _begin_episodes(self) -> None:
        self.lengths = zero = torch.zeros((), dtype=torch.float64)
        self._agent_returns = dict.fromkeys(self._groups, zero)
        self._sums: dict[Key, Tensor] = {_RETURN: zero, _RIVALS: zero}

    def metric_names(self) -> list[str]:
        """The keys of :meth:`Evaluation.means` for this env."""
        by_group = {group.name: [0.0] for group in self._groups}
        return list(_lists(Evaluation([0], [0], by_group, {name: [0] for name in self._extras})))

    def add(self, step: TensorDictBase, counted: Tensor | bool = True) -> None:
        """Take one step. Only the ``counted`` envs report what ends."""
        if step["next", "done"].device.type != "cpu":
            step = self._on_cpu(step)
        counted = torch.as_tensor(counted)
        following = step["next"]
        done = following["done"].reshape(-1)
        earned, of_rivals = torch.zeros(2, len(done), dtype=torch.float64)
        fixed = {group: fixed_seats(step, group) for group in self._groups}
        # The root's reward is that of all teams, which may include opponents.
        scores_root = all(team in self._scored and fixed[team] is None for team in self._teams)
        if scores_root and "reward" in following.keys():
            earned += following["reward"].reshape(-1)
        for group in self._groups:
            signals = group.signals(following)
            alive = group.takes_part(step)  # a transform may also end the empty slots
            reward = signals["reward"].squeeze(-1).double().where(alive, 0)
            if group is self._copies_root_reward:
                _require_copies(group, reward, following["reward"].where(alive, 0))
            if (is_fixed := fixed[group]) is not None:
                of_rivals += _total(group, reward, alive & is_fixed)
                alive = alive & ~is_fixed
            ended = signals["done"].squeeze(-1) & alive
            totals = self._agent_returns[group] + reward.where(alive, 0)
            reported = ended & counted.unsqueeze(-1)
            for env, total in zip(_rows(reported), totals[reported].tolist(), strict=True):
                self._finished[env].agent_returns.setdefault(group.name, []).append(total)
            self._agent_returns[group] = totals.masked_fill(ended, 0)
            if group in self._scored and not (group.team and scores_root):
                earned += _total(group, reward, alive)
        added = {_RETURN: earned, _RIVALS: of_rivals}
        added |= {(*COSTS, name): cost_of(step, name).reshape(-1) for name in costs_in(step)}
        self._sums |= {key: self._sums.get(key, 0) + new.double() for key, new in added.items()}
        self.lengths = self.lengths + torch.ones_like(earned)
        if ended_envs := _rows(done & counted):
            self._report_episodes(ended_envs, following)
        if done.any():
            self._sums = {key: sums.masked_fill(done, 0) for key, sums in self._sums.items()}
            self.lengths = self.lengths.masked_fill(done, 0)

    def _report_episodes(self, envs: list[int], following: TensorDictBase) -> None:
        extras = {name: following[name].reshape(-1).tolist() for name in self._extras}
        sums = {key: values.tolist() for key, values in self._sums.items()}
        returns, of_rivals, lengths = sums.pop(_RETURN), sums.pop(_RIVALS), self.lengths.tolist()
        for env in envs:
            result = self._finished[env]
            for (*_, name), costs in sums.items():
                result.costs.setdefault(name, [0.0] * len(result.returns)).append(costs[env])
            result.returns.append(returns[env])
            result._rival_returns.append(of_rivals[env])
            result.lengths.append(int(lengths[env]))
            for group in self._groups:
                counts = result._agent_counts.setdefault(group.name, [])
                counts.append(len(result.agent_returns.get(group.name, ())) - sum(counts))
            for name, values in extras.items():
                result.extras.setdefault(name, []).append(float(values[env]))

    def add_batch(self, batch: TensorDictBase, real: Tensor | None = None) -> None:
        """With ``real``, each row starts an episode, and is padded where that mask is false."""
        if real is not None:
            self._begin_episodes()
        for time, step in enumerate(self._on_cpu(batch).unbind(1)):
            self.add(step, True if real is None else real[:, time].cpu())

    def branch(self, parents: Tensor) -> None:
        """Episode ``i`` goes on from where episode ``parents[i]`` is."""
        if self.lengths.ndim:
            self.lengths = self.lengths[parents]
            self._sums = {key: sums[parents] for key, sums in self._sums.items()}
            self._agent_returns = {g: sums[parents] for g, sums in self._agent_returns.items()}

    def take(self) -> Evaluation:
        """What has finished since the last call, env by env."""
        finished, self._finished = self._finished, defaultdict(Evaluation)
        nobody = Evaluation(agent_returns={group.name: [] for group in self._groups})
        return join_results([nobody, *(finished[env] for env in sorted(finished))])

    def _on_cpu(self, step: TensorDictBase) -> TensorDictBase:
        """Only the entries that are added up."""
        names = (*SIGNALS, "id", "mask", "is_init", FIXED)
        by_group = [group.key(name) for group in self._groups for name in names]
        following = step["next"].select(*SIGNALS, *by_group, *self._extras, strict=False)
        selected = step.select(*by_group, COSTS, strict=False).set("next", following)
        return selected.cpu(non_blocking=False)  # else it waits for the current GPU only


def _total(group: AgentGroup, reward: Tensor, who: Tensor) -> Tensor:
    """What some of a group's agents earn together. A team's reward counts once."""
    total = reward.where(who, 0).sum(-1)
    return total / who.sum(-1).clamp(min=1) if group.team else total


def _require_copies(group: AgentGroup, by_agent: Tensor, root: Tensor) -> None:
    if not torch.allclose(by_agent, root.double(), equal_nan=True):
        raise InputError(
            f"The team's reward differs between 'reward' and {group.key('reward')}, which holds "
            "each agent's copy of it. Give 'reward' to the transform as its in_keys and out_keys."
        )


def _rows(flags: Tensor) -> list[int]:
    """The first index of each true entry."""
    return flags.nonzero()[:, 0].tolist()
