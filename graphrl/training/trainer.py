"""What one learner holds: its envs, its networks and its collector."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase, Transform, VecNorm, VecNormV2

from graphrl.agents.core import NOT_PADDING
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import build_learner, make_actors, require_no_waiting
from graphrl.algorithms.imitation import imitates_solutions
from graphrl.envs.base import SchemaEnv, base_of, close
from graphrl.envs.seeding import seeded
from graphrl.envs.stepper import DeclaredEnv
from graphrl.envs.vectorize import vectorize
from graphrl.envs.vectors import StackedEnv, bare_envs
from graphrl.errors import InputError
from graphrl.inference.episode_stats import EpisodeStats
from graphrl.inference.fixed import fixed_groups, with_fixed
from graphrl.inference.seats import without_seats
from graphrl.policy.gnn.encoder import encoder_defaults
from graphrl.policy.inputs import while_training
from graphrl.policy.networks import Networks
from graphrl.runs.checkpoint import NetworkForm
from graphrl.runs.loading import open_fixed
from graphrl.runs.migrations import NORMALS
from graphrl.runs.train_config import TrainConfig
from graphrl.runs.warm_start import WarmStart
from graphrl.training.clock import Clock, TimedPolicy
from graphrl.training.collectors import BatchPlan, Collect, local_collector, worker_collector
from graphrl.training.episodes import start_alike
from graphrl.training.following import require_can_follow
from graphrl.training.normalizer import Normalizer
from graphrl.training.self_play import SelfPlay
from graphrl.training.sharing import InstanceShare


class Trainer:
    """Holds the envs, the learner and the collector, until ``cleanup`` closes them.

    Attributes:
        bare_env: one of the author's envs, without its transforms.
        learning: the groups that learn.
        actors: theirs, by name.
        form: that of their networks, which stored weights decide.
        fixed: the actors of the groups and agents that do not learn.
        share: its part of the instances. Set another before :meth:`start`.
        clock: times collecting and learning.
        episode_stats: the episodes that have ended in the batches so far.
        normalizer: measures each batch. Its statistics change only when its owner updates them.
    """

    def __init__(
        self, config: TrainConfig, cleanup: ExitStack, form: NetworkForm | None = None
    ) -> None:
        self._frames_per_batch = math.ceil(config.algorithm.frames_per_batch / config.learners)
        self._workers = max(config.workers, 1) if config.backend == "ray" else config.workers
        config = replace(config, num_envs=self._envs_of_one_learner(config), learners=1)
        self._config, self._cleanup = config, cleanup
        cleanup.enter_context(while_training())
        self._collect: Collect | None = None
        self._explorer: TimedPolicy
        self.share, self.clock = InstanceShare(config.seed), Clock()
        torch.manual_seed(config.seed)

        # With workers, this env is only a sample for the specs and the checks.
        copies = config.algorithm.episodes_per_instance
        size = max(min(copies, 2), 1) if self._workers else config.num_envs
        self._env = vectorize(config.env, size, checks=config.checks)
        cleanup.callback(close, self._env)
        self.env_schema, self.bare_env = EnvSchema.of(self._env), bare_envs(self._env)[0]
        if imitates_solutions(config.algorithm):
            require_can_follow(self._env, config)
        _require_dtypes(self._env, config.device)
        _require_policy_sees_env(self._env, self.env_schema)
        if copies > 1 and config.instances is None:
            with seeded(0):
                start_alike(self._env, min(copies, size), None)  # fails now, if it would later

        fixed = [] if config.fixed is None else open_fixed(config.fixed, self.env_schema)
        self.fixed = [actor.to(config.device) for actor in fixed]
        self.episode_stats = EpisodeStats(self._env, fixed_groups(self.fixed))
        init = config.init
        assert isinstance(init, WarmStart | None), "with_warm_start comes first"
        self.form = init.best.form if init else form or NetworkForm.today(self.env_schema)
        networks = _networks_for(config, self.env_schema, self.form.normal)
        with encoder_defaults(self.form.encoder_defaults):
            actors = make_actors(config.algorithm, networks)
            if init is not None:
                init.load_actors(actors, networks)
            self.learner = build_learner(config.algorithm, networks, actors)
        self.learning = networks.groups
        self.actors = dict(zip([group.name for group in self.learning], actors, strict=True))
        self.normalizer = Normalizer(self.learner, self.env_schema)
        if init is not None:
            init.load_learner(self.learner, self.actors)
            self.normalizer.update()  # gives the other networks the policy's statistics
        self.self_play = (
            SelfPlay(config, self._env, self.learning, actors) if config.self_play else None
        )
        rivals = [] if self.self_play is None else self.self_play.rivals_in_training()
        self._not_learning = [*self.fixed, *rivals]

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
        if self._config.algorithm.is_offline:
            return
        config, frames = self._config, self._frames_per_batch
        explorer = TimedPolicy(with_fixed(self.learner.explorer, self._not_learning))
        self._explorer = explorer
        if self._workers:
            collector = worker_collector(config, explorer, frames, seed, self._workers, self.share)
        else:
            plan = BatchPlan.of(config, frames, self.share)
            collector = local_collector(self._env, explorer, plan, seed, config.device)
        self._collect = self._cleanup.enter_context(collector)

    def collect(self) -> TensorDictBase:
        """The next batch, which is measured but not learned from."""
        batch = self.learner.stored_batch(self._frames_per_batch)
        if batch is None:
            assert self._collect is not None, "start comes first"
            if self.self_play is not None:
                self.self_play.draw_rival()
            with self.clock.timing("env"):
                batch = self._collect()
            acting = self._explorer.take_seconds()
            self.clock.seconds["env"] -= acting
            self.clock.seconds["acting"] += acting
            self.episode_stats.add_batch(batch, batch.get(NOT_PADDING, None))
            seats = [(actor.group, actor.seats) for actor in self._not_learning if actor.seats]
            batch = without_seats(batch, seats)
        steps = batch[batch[NOT_PADDING]] if NOT_PADDING in batch.keys(True) else batch
        if not self._config.algorithm.takes_turns:
            require_no_waiting(self._config.algorithm, self.learning, steps)
        with self.clock.timing("learning"):
            self.normalizer.measure(steps)
        return batch

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Returns the learner's metrics. ``progress`` is the share of the run that is over."""
        if self.self_play is not None:
            self.self_play.remember(progress)
        with self.clock.timing("learning"):
            return self.learner.learn(batch.to(self._config.device), progress)

    def reseed_after_validation(self, seed: int) -> None:
        """All VMAS envs share a generator, which would else go on with validation's seed."""
        if not isinstance(base_of(self._env), SchemaEnv):
            self._env.set_seed(seed)


def frames_in(batch: TensorDictBase) -> int:
    """Its steps, without the padding of whole episodes."""
    return int(batch[NOT_PADDING].sum() if NOT_PADDING in batch.keys(True) else batch.numel())


def _networks_for(config: TrainConfig, env_schema: EnvSchema, normal: str) -> Networks:
    options = replace(config.network_options, normal=NORMALS[normal])
    shared, fixed = config.algorithm.shared_groups, config.fixed or ()
    networks = Networks(env_schema, options, shared, config.device, config.normalize, fixed)
    if not networks.groups:
        raise InputError("Every group is fixed, so there is nothing to train.")
    return networks


def _require_policy_sees_env(vector: EnvBase, env_schema: EnvSchema) -> None:
    base = base_of(vector)
    env = base.envs[0] if isinstance(base, StackedEnv) else vector
    transforms = [module for module in env.modules() if isinstance(module, Transform)]
    for transform in transforms:
        if isinstance(transform, VecNorm | VecNormV2) and not transform.frozen:
            raise InputError(
                f"Each env keeps its own {type(transform).__name__} statistics, and a run stores "
                "none, so the policy would see other values in later use. Leave it out, as train "
                "scales features and rewards itself."
            )
    # Any other name at the root is an extra, but this is where TorchRL's policies look.
    is_beside_graph = "observation" in env.full_observation_spec.keys()
    is_beside_graph &= env_schema.key[0] != "observation"
    is_read = any("observation" in (transform.in_keys or ()) for transform in transforms)
    if is_beside_graph and not (is_read or isinstance(base_of(env), DeclaredEnv)):
        raise InputError(
            "The policy reads the graph, and would not see the 'observation' beside it. Move that "
            "into the graph and declare it in GraphSpec(context=...). If the policy does not need "
            "it, give it another name, as with TorchRL's RenameTransform."
        )


def _require_dtypes(vector: EnvBase, device: torch.device | str) -> None:
    """Apple's mps has no float64."""
    for key, spec in vector.specs.items(True, True):
        if spec is not None and spec.dtype == torch.float64:
            try:
                torch.zeros(1, dtype=torch.float64).to(device)
            except TypeError:
                raise InputError(
                    f"The env's {key[2:]} is float64, which {device} cannot hold. Declare it as "
                    "float32, or append TorchRL's DoubleToFloat to the env."
                ) from None
