"""Solve the instances of training, and play the episodes that build those solutions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import numpy as np
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.digest import digest_of_state
from graphrl.envs.episode import EpisodeReader
from graphrl.envs.graph_env import GraphEnv, gather
from graphrl.envs.instances import solution_followed
from graphrl.envs.plain_actions import actions_by_agent, write_actions
from graphrl.envs.protocol import (
    Instance,
    Problem,
    Solution,
    has_solutions,
    objective_of,
    overrides,
    part_of,
)
from graphrl.envs.stepper import Solved
from graphrl.envs.vectors import bare_envs, episode_places
from graphrl.errors import InputError
from graphrl.runs.train_config import TrainConfig

_REMEMBERED = 2000


def require_can_follow(vector: EnvBase, config: TrainConfig) -> None:
    bare = bare_envs(vector)[0]
    if not overrides(bare, "action_towards"):
        raise InputError(
            f"To imitate solutions, {type(bare).__name__} must be a gr.Problem with a method "
            "action_towards(self, index, solution)."
        )
    if config.instances is None:
        raise InputError("solutions is a function of an instance, so pass instances= to train.")
    if config.fixed:
        raise InputError("A solution decides the actions of all groups, so none can be fixed.")
    try:
        ours, theirs = (EnvSchema.of(env) for env in (vector, bare))
        require_fit(
            EnvSchema(theirs.spec, theirs.key, ours.groups), theirs, "The policy", exact=True
        )
    except InputError as error:
        raise InputError(
            f"action_towards cannot act through this env's transforms. {error}"
        ) from None


def with_solutions(
    instances: Iterator[Instance],
    solve: Callable[[Instance], Solution],
    episodes_each: int,
    problem: Problem,
    seed: int,
) -> Iterator[Solved]:
    """Each new instance, and then ``episodes_each - 1`` of the latest that were solved.

    Half of those are cut down to a part, where the env can do that.
    """
    rng = np.random.default_rng([seed, 2])
    known: dict[object, Solved] = {}
    for instance in instances:
        if (key := digest_of_state(instance) or id(instance)) not in known:
            known[key] = Solved(instance, _checked_solution(problem, instance, solve))
        yield known[key]
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        pool = list(known.values())
        for place in rng.integers(len(pool), size=episodes_each - 1).tolist():
            solved = pool[place]
            if overrides(problem, "cut_part") and rng.random() < 0.5:
                solved = Solved(*part_of(problem, solved.instance, solved.solution, rng))
            yield solved


def _checked_solution(
    problem: Problem, instance: Instance, solve: Callable[[Instance], Solution]
) -> Solution:
    if (solution := copy.deepcopy(solve(copy.deepcopy(instance)))) is None:
        raise InputError("The function for solutions gave None in place of a solution.")
    try:
        if has_solutions(problem):
            objective_of(problem, instance, solution)
    except ValueError as error:
        raise InputError(
            f"The function for solutions gave one that is not feasible: {error}"
        ) from error
    return solution


class Follower(TensorDictModuleBase):
    """Acts in one vectorized env, as its ``action_towards`` says."""

    def __init__(self, vector: EnvBase) -> None:
        super().__init__()
        self.in_keys: list[str] = []
        self.out_keys = list(vector.action_keys)
        self._places = episode_places(vector)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        first = self._places[0][0]
        if isinstance(first, GraphEnv):
            readers = [env._episode_reader for env, _ in self._places]
            observed = gather(readers, tensordict.batch_size)
        else:  # a batched env has a single agent and no labels, so a blank reader will do
            readers = [EpisodeReader(first._declared)] * len(self._places)
            observed = first._last_observed
        actions = [
            env.action_towards(index, solution_followed(env, index)) for env, index in self._places
        ]
        try:
            write_actions(tensordict, observed, list(map(actions_by_agent, actions, readers)))
        except ValueError as error:
            error.add_note(f"That action is from {type(first).__name__}.action_towards.")
            raise
        return tensordict
