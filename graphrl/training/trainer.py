"""One step of any training: collect a batch, and learn from it."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from graphrl.actions.env_schema import EnvSchema
from graphrl.algorithms.base import build_learner
from graphrl.algorithms.networks import Networks
from graphrl.envs.base import SchemaEnv, base_of, close
from graphrl.envs.vectorize import vectorize
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.runs.train_config import TrainConfig
from graphrl.training.collectors import local_collector, worker_collector
from graphrl.training.env_checks import check_env_fits, require_same_schema


class Trainer:
    """Holds the envs, the learner and the collector, until ``cleanup`` closes them.

    Attributes:
        episode_stats: the episodes that have ended in the batches so far.
    """

    def __init__(self, config: TrainConfig, cleanup: ExitStack) -> None:
        self._config, self._cleanup = config, cleanup
        self._workers = max(config.workers, 1) if config.backend == "ray" else config.workers
        torch.manual_seed(config.seed)
        self._env = vectorize(config.env, 1 if self._workers else config.num_envs)
        cleanup.callback(close, self._env)
        self.env_schema, self.episode_stats = EnvSchema.of(self._env), EpisodeStats(self._env)
        check_env_fits(self._env, self.env_schema, torch.device(config.device))
        shared_groups = config.algorithm.shared_groups
        networks = Networks(self.env_schema, config.network_options, shared_groups, config.device)
        self.learner = build_learner(config.algorithm, networks)
        if config.validation is not None:
            require_same_schema(self.env_schema, config.validation)

    def start(self, seed: int) -> None:
        """Begin to collect, in new episodes."""
        config, explorer = self._config, self.learner.explorer
        if self._workers:
            collector = worker_collector(config, explorer, seed, self._workers)
        else:
            frames = config.algorithm.frames_per_batch
            collector = local_collector(self._env, explorer, frames, seed, config.device)
        self._collect = self._cleanup.enter_context(collector)

    def step(self, progress: float) -> tuple[int, dict[str, float]]:
        """Learn from the next batch. Returns its frames, and the learner's metrics."""
        batch = self._collect()
        self.episode_stats.add_batch(batch)
        return batch.numel(), self.learner.learn(batch.to(self._config.device), progress)

    def reseed_after_validation(self, seed: int) -> None:
        """All VMAS envs share a generator, which would else go on with validation's seed."""
        if not isinstance(base_of(self._env), SchemaEnv):
            self._env.set_seed(seed)
