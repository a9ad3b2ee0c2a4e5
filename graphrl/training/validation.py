"""Play the episodes of a validation, and say whether one result is better than another."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy.special import stdtrit
from torchrl.envs import EnvBase

from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.limits import relative_excess
from graphrl.envs.base import RandomPolicy
from graphrl.envs.instances import InstanceList, Split
from graphrl.envs.protocol import has_solutions
from graphrl.envs.seeding import seeded
from graphrl.envs.solutions import SOLUTION_METRICS
from graphrl.envs.vectors import vectorized
from graphrl.errors import EndlessEpisodeError, InputError
from graphrl.inference.episode_stats import EpisodeStats, Evaluation, join_results, leads
from graphrl.inference.evaluation import DEFAULT_MAX_STEPS, play_episodes
from graphrl.inference.fixed import with_fixed
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import PolicyLike
from graphrl.runs.folder import Metrics
from graphrl.runs.train_config import TrainConfig
from graphrl.settings import require_known
from graphrl.training.self_play import standing
from graphrl.training.trainer import Trainer

_CONFIDENCE = 0.975
_POOL_MEMBERS = 4


class Validator:
    """Plays the trainer's policy on the same episodes each time, and scores it by ``best``.

    Attributes:
        frames: how many it has played.
        standings: in self-play, the latest shares of wins, draws and losses, by rival and seat.
    """

    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self._config, self._trainer, self.frames = config, trainer, 0
        self.standings: dict[str, float] = {}
        self._sign = -1 if config.best.startswith("-") else 1
        self._metric = config.metric
        stats = trainer.episode_stats
        if config.validation is not None:
            stats = _check_validation_env(config, config.validation, trainer.env_schema)
        self._instances = _validation_instances(config) if config.validates else None
        names = stats.metric_names()
        if self._instances is not None and has_solutions(trainer.bare_env):
            names += SOLUTION_METRICS
        if not self._metric.startswith("costs/"):  # with_checked_names knows those
            require_known(self._metric, [*names, "costs/NAME"], "metric for best:")

    def play(self, logged: Metrics) -> Evaluation:
        """Play greedily and by sampling, and let the policy play the better way from now on.

        It starts to sample if that is clearly better, and goes on while that is ahead at all.
        The result has no episodes if one did not end, as that one's return is not known.
        """
        networks = policies_in(self._trainer.learner.policy)
        flags = [network.samples for network in networks if network.samples is not None]

        def play_as(samples: bool) -> Evaluation:
            for flag in flags:
                flag.fill_(samples)
            result = self._evaluate(self._trainer.policy)
            self.frames += sum(result.lengths) or DEFAULT_MAX_STEPS
            return result

        was_sampling = any(flags)
        result = play_as(samples=False)
        if flags and not self._outdoes_training(result, logged):
            sampled = play_as(samples=True)
            is_ahead = self.lead(sampled, result) > 0
            samples = is_ahead and (was_sampling or self.beats(sampled, result))
            result = sampled if samples else result
            for flag in flags:
                flag.fill_(samples)
        self._note_standings(result)
        if not result.returns:
            warnings.warn(
                f"A validation has no result, as an episode had not ended after "
                f"{DEFAULT_MAX_STEPS:,} steps. Weights whose episodes did end are preferred. Give "
                "the env a step limit or, if its episodes should go on, pass validation_steps.",
                stacklevel=2,
            )
        return result

    def _note_standings(self, against_random: Evaluation) -> None:
        if (self_play := self._trainer.self_play) is None:
            return
        self.standings, seats = {}, self_play.seats
        episodes = math.ceil(self._config.validation_episodes / _POOL_MEMBERS)
        of_seats = np.array_split(leads(against_random, len(seats) - 1), len(seats))
        for seat, name in enumerate(seats):
            rivals = self_play.earlier_rivals(seat, _POOL_MEMBERS)
            policies = (with_fixed(self._trainer.policy, actors) for actors in rivals)
            against_pool = join_results([self._play(policy, episodes) for policy in policies])
            self.frames += sum(against_pool.lengths)
            by_rival = {"random": of_seats[seat], "pool": leads(against_pool, len(seats) - 1)}
            for rival, ahead in by_rival.items():
                self.standings |= {
                    f"{rival}/{name}/{end}": share for end, share in standing(ahead).items()
                }

    def _outdoes_training(self, result: Evaluation, logged: Metrics) -> bool:
        """Training samples. So sampling is not tried again if no batch did better than this."""
        config, score = self._config, self.score(result)
        batches = [self._sign * mean for _, mean in logged.get(f"train/{self._metric}", ())]
        is_alike = config.validation is None and config.validation_instances is None
        is_alike &= not (config.self_play or config.limits)
        return is_alike and score is not None and len(batches) >= 10 and score >= max(batches)

    @cached_property
    def random(self) -> Evaluation:
        """That of random play by the groups that learn."""
        trainer = self._trainer
        policy = RandomPolicy(replace(trainer.env_schema, groups=trainer.learning))
        return self._evaluate(with_fixed(policy, trainer.fixed))

    def _evaluate(self, policy: PolicyLike) -> Evaluation:
        """In self-play, each seat against random play, which unlike the pool stays the same."""
        episodes, self_play = self._config.validation_episodes, self._trainer.self_play
        if self_play is None:
            return self._play(policy, episodes)
        rivals = map(self_play.random_rivals, range(len(self_play.seats)))
        results = [self._play(with_fixed(policy, actors), episodes) for actors in rivals]
        return join_results(results) if all(result.returns for result in results) else Evaluation()

    def _play(self, policy: PolicyLike, episodes: int) -> Evaluation:
        config = self._config
        try:
            result, _ = play_episodes(
                policy,
                config.validation or config.env,
                episodes=episodes,
                seed=config.seed + 1,
                num_envs=min(max(config.validation_episodes, config.num_envs), 32),
                max_steps=config.validation_steps,
                instances=self._instances,
            )
        except EndlessEpisodeError:
            return Evaluation()
        return result

    def score(self, result: Evaluation) -> float | None:
        """More is better. None if there is no value, as for a group of which no agent came."""
        unreported = 0 if self._metric.startswith("costs/") and result.returns else None
        value = result.means().get(self._metric, unreported)
        return None if value is None else self._sign * value

    def costs_over_limits(self, result: Evaluation) -> dict[str, float]:
        means = {name: fmean(result.costs.get(name) or [0]) for name in self._config.limits}
        return {
            name: cost
            for name, cost in means.items()
            if relative_excess(cost, self._config.limits[name]) > 0
        }

    def _excess(self, result: Evaluation) -> float:
        """Over the limits. A limit of 0 gives no scale, so the cost itself counts there."""
        limits, over = self._config.limits, self.costs_over_limits(result).items()
        return sum((cost - limits[name]) / (abs(limits[name]) or 1) for name, cost in over)

    def lead(self, result: Evaluation, other: Evaluation) -> float:
        """How far its score is ahead, which is infinite for the one that is nearer the limits.

        Rewards are float32, so equal scores may differ a little.
        """
        ours, theirs = self.score(result), self.score(other)
        if ours is None or theirs is None:
            return -math.inf if ours is None else math.inf
        if nearer := self._excess(other) - self._excess(result):
            return math.copysign(math.inf, nearer)
        return 0 if math.isclose(ours, theirs, rel_tol=1e-7) else ours - theirs

    def can_judge(self, result: Evaluation) -> bool:
        """One episode gives no test, so it is trusted only if the user chose it."""
        return len(result.returns) > 1 or not isinstance(self._config.instances, Split)

    def beats(self, result: Evaluation, other: Evaluation) -> bool:
        """Whether its lead is more than luck explains, by a paired t-test."""
        lead, episodes = self.lead(result, other), len(result.returns)
        if lead <= 0 or lead == math.inf:
            return lead > 0
        if episodes == 1:
            return self.can_judge(result)
        _, error = result.compare(other).get(self._metric, (lead, 0))
        return bool(lead > stdtrit(episodes - 1, _CONFIDENCE) * error)


def _validation_instances(config: TrainConfig) -> InstanceList | None:
    """What every validation plays; None for episodes that the env makes up."""
    source = config.source("validation_instances")
    if isinstance(source, InstanceList):
        return source
    if source is None and config.validation is None:
        source = config.source("instances")
    if isinstance(source, Split):
        return InstanceList(source.argument, source.held_out, {})
    return None if source is None else source.sample(config.validation_episodes, config.seed + 1)


def _check_validation_env(
    config: TrainConfig, validation: Callable[..., EnvBase], env_schema: EnvSchema
) -> EpisodeStats:
    """Make all checks on one sample of it. Returns the statistics that its episodes will have."""
    with seeded(0), vectorized(validation, 1) as sample:
        try:
            require_fit(env_schema, EnvSchema.of(sample), "The policy", exact=True)
        except InputError as error:
            raise InputError(
                f"The validation env must have the same fields and actions as the env. {error}"
            ) from None
        lacks_instances = config.instances is not None and config.validation_instances is None
        if lacks_instances and config.validates:
            try:
                sample.reset()
            except Exception as error:
                error.add_note("The validation env got no instance. Pass validation_instances.")
                raise
        return EpisodeStats(sample)
