"""One step of any training: collect a batch, and learn from it."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Learner, build_actors, build_learner, require_no_waiting
from graphrl.algorithms.likelihood import REAL
from graphrl.algorithms.networks import Networks, join_actors
from graphrl.envs.base import SchemaEnv, base_of, close
from graphrl.envs.instances import give_in_turn
from graphrl.envs.seeding import seeded
from graphrl.envs.vectorize import vectorize, vectorized
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats, Evaluation
from graphrl.inference.fixed import with_fixed
from graphrl.inference.play import with_init
from graphrl.runs.loading import Run, open_fixed
from graphrl.runs.train_config import TrainConfig
from graphrl.training.collectors import Collect, local_collector, worker_collector
from graphrl.training.env_checks import check_env_fits, require_same_schema
from graphrl.training.episodes import collect_episodes, start_alike
from graphrl.training.normalizer import Normalizer


class Trainer:
    """Holds the envs, the learner and the collector, until ``cleanup`` closes them.

    Attributes:
        learning: the groups that learn.
        fixed: the actors of the groups that do not learn.
        episode_stats: the episodes that have ended in the batches so far.
        signals: those that other learners have received.
        normalizer: measures each batch. Its statistics change only when its owner updates them.
    """

    def __init__(self, config: TrainConfig, cleanup: ExitStack, warns: bool = True) -> None:
        self._frames_per_batch = math.ceil(config.algorithm.frames_per_batch / config.learners)
        self._workers = max(config.workers, 1) if config.backend == "ray" else config.workers
        config = replace(config, num_envs=self._envs_of_one_learner(config), learners=1)
        self._config, self._cleanup = config, cleanup
        self.signals: list[int] = []
        torch.manual_seed(config.seed)
        self._env = vectorize(
            config.env, 1 if self._workers else config.num_envs, checks=config.checks
        )
        cleanup.callback(close, self._env)
        self.env_schema, self.episode_stats = EnvSchema.of(self._env), EpisodeStats(self._env)
        check_env_fits(self._env, self.env_schema, torch.device(config.device))
        if config.algorithm.episodes_per_instance > 1 and config.instances is None:
            with seeded(0), vectorized(config.env, 2) as pair:  # fails now, if it would later
                start_alike(pair, 2, None)
        fixed = [] if config.fixed is None else open_fixed(config.fixed, self.env_schema)
        self.fixed = [actor.to(config.device) for actor in fixed]
        networks = _networks_for(config, self.env_schema)
        self.learning = networks.groups
        self.learner = _new_learner(config, networks)
        self.normalizer = Normalizer(self.learner, self.env_schema)
        self._may_warn = warns and config.normalize is not False
        if config.init is not None:
            config.init.load_learner(self.learner)
            self.normalizer.update()  # gives the other networks the policy's statistics
            self._may_warn |= warns and config.init.chose_normalize
        if config.validation is not None:
            require_same_schema(self.env_schema, config.validation)

    def _envs_of_one_learner(self, config: TrainConfig) -> int:
        """The episodes of one instance run side by side, in one process."""
        count, copies = config.num_envs / config.learners, config.algorithm.episodes_per_instance
        unit = copies * max(self._workers, 1) if copies else 1
        return math.ceil(count / unit) * unit

    @property
    def policy(self) -> TensorDictModuleBase:
        """What acts for all groups."""
        return with_fixed(self.learner.policy, self.fixed)

    def start(self, seed: int) -> None:
        """Begin to collect, in new episodes."""
        config, explorer = self._config, with_fixed(self.learner.explorer, self.fixed)
        frames = self._frames_per_batch
        collector: AbstractContextManager[Collect]
        if self._workers:
            collector = worker_collector(config, explorer, frames, seed, self._workers)
        elif copies := config.algorithm.episodes_per_instance:
            env = with_init(self._env, explorer.in_keys)
            env.set_seed(seed)
            stream = None if config.instances is None else config.instances.stream(seed)
            collector = nullcontext(
                partial(collect_episodes, env, explorer, frames, copies, stream)
            )
        else:
            if config.instances is not None:
                give_in_turn(self._env, config.instances.stream(seed))
            collector = local_collector(self._env, explorer, frames, seed, config.device)
        self._collect = self._cleanup.enter_context(collector)

    def collect(self) -> TensorDictBase:
        """The next batch, which is measured but not learned from."""
        batch = self.learner.stored_batch(self._frames_per_batch)
        if batch is None:
            batch = self._collect()
            self.episode_stats.add_batch(batch, batch.get(REAL, None))
        steps = _without_padding(batch)
        if not self._config.algorithm.takes_turns:
            require_no_waiting(self._config.algorithm, self.learning, steps)
        self.normalizer.measure(steps)
        if self._may_warn:
            self._may_warn = False
            self.normalizer.warn_of_raw_values(steps, self._config.normalize is False)
        return batch

    def measure_features(self) -> None:
        """Collect a batch for the normalizer alone."""
        self.collect()
        self.episode_stats.take()

    def take_episodes(self) -> Evaluation:
        """Those that have ended since the last call."""
        return self.episode_stats.take()

    def step(self, progress: float) -> tuple[int, dict[str, float]]:
        """Learn from the next batch. Returns its frames, and the learner's metrics."""
        batch = self.collect()
        frames = int(batch[REAL].sum()) if REAL in batch.keys(True) else batch.numel()
        return frames, self.learner.learn(batch.to(self._config.device), progress)

    def finish(self, run: Run) -> None:
        """Hand the result to the other learners, if there are any."""

    def reseed_after_validation(self, seed: int) -> None:
        """All VMAS envs share a generator, which would else go on with validation's seed."""
        if not isinstance(base_of(self._env), SchemaEnv):
            self._env.set_seed(seed)


def _without_padding(batch: TensorDictBase) -> TensorDictBase:
    return batch[batch[REAL]] if REAL in batch.keys(True) else batch


def _networks_for(config: TrainConfig, env_schema: EnvSchema) -> Networks:
    options, shared = config.network_options, config.algorithm.shared_groups
    fixed = config.fixed or ()
    networks = Networks(env_schema, options, shared, config.device, config.normalize, fixed)
    if not networks.groups:
        raise InputError("Every group is fixed, so there is nothing to train.")
    return networks


def _new_learner(config: TrainConfig, networks: Networks) -> Learner:
    algorithm, init = config.algorithm, config.init
    actors = build_actors(algorithm, networks)
    if init is not None:
        init.load_actors(join_actors(actors), networks)
    return build_learner(algorithm, networks, actors)
