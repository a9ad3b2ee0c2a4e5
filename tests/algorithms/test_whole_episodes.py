"""REINFORCE and self-labelling, and the whole episodes that they learn from."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torchrl.data import Categorical
from torchrl.envs import RewardScaling

import graphrl as gr
from graphrl.tasks import TSP, VertexCover
from tests import puzzles
from tests.puzzles import score
from tests.support import PLAIN, starting_workers_by

TINY = {"encoder": {"hidden": 4, "depth": 0}, "validations": 0, "normalize": False}


class Countdown(gr.GraphEnv):
    """An instance is its number of steps. Each step earns its action."""

    def __init__(self):
        super().__init__(PLAIN, action=Categorical(2))

    def new_episode(self, instance=None):
        self.left = instance or int(self.rng.integers(1, 9))

    def observe(self):
        return gr.Observation({"x": [self.left], "edge_index": []})

    def act(self, action):
        self.left -= 1
        return gr.Outcome(float(action), terminated=not self.left)


@dataclass(frozen=True, kw_only=True)
class Watch(gr.Algorithm):
    action_kinds = ("categorical", "selection")
    episodes_per_instance = 3

    frames_per_batch: int = 60

    def make_learner(self, networks, actors):
        return Watcher(self, actors)


class Watcher(gr.Learner):
    batches = []

    def update(self, batch, progress):
        self.batches.append(batch)


def watched(env, **options):
    Watcher.batches.clear()
    run = gr.train(env, Watch(), frames=100, num_envs=4, **TINY, **options)
    return run, list(Watcher.batches)


@pytest.mark.parametrize(
    "options", [{}, {"instances": [2, 5, 7]}, {"workers": 2}, {"workers": 2, "instances": [2, 5]}]
)
def test_a_batch_holds_whole_episodes_and_counts_no_padding(options):
    with starting_workers_by("fork"):
        run, batches = watched(Countdown, **options)
    total = 0
    for batch, logged in zip(batches, run.metrics["train/return"], strict=True):
        real = batch["collector", "mask"]
        steps = batch["graph", "x"][:, 0].concat()[:, 0].long()
        assert torch.equal(real, torch.arange(batch.shape[1]) < steps[:, None])
        assert (steps.view(-1, 3) == steps[::3, None]).all()
        assert len(set(steps.tolist())) > 1
        assert set(steps.tolist()) <= set(options.get("instances", range(9)))
        assert real.sum() >= 60
        total += int(real.sum())
        assert logged == (total, pytest.approx(float(batch["action"][real].sum()) / len(batch)))


def test_a_batched_env_gives_each_instance_several_times_and_the_policy_varies():
    _, (batch, *_) = watched(partial(VertexCover, 20))
    edges = [own.tolist() for own in batch["graph", "edge_index"][:, 0].to_list()]
    assert edges[0] == edges[1] == edges[2] != edges[3] == edges[4] == edges[5]
    assert len({tuple(own.tolist()) for own in batch["action"][:3]}) == 3


def test_the_tours_of_a_given_map_start_in_different_cities():
    cities = np.random.default_rng(0).random((30, 2))
    _, (batch, *_) = watched(TSP, instances=[cities])
    assert len({float(own.sum()) for own in batch["graph", "x"][:, 0].to_list()}) > 2


def test_an_env_that_ignores_its_seed_is_refused_before_anything_is_written(tmp_path):
    class Unseeded(Countdown):
        def observe(self):
            return gr.Observation({"x": np.random.default_rng().random(1), "edge_index": []})

    with pytest.raises(ValueError, match="equal seeds gave the env different graphs"):
        gr.train(Unseeded, gr.REINFORCE(), frames=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_episode_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("graphrl.training.episodes.DEFAULT_MAX_STEPS", 5)
    with pytest.raises(ValueError, match="had not ended after 5 steps"):
        gr.train(Countdown, gr.REINFORCE(), frames=1, instances=[50], **TINY)


def test_the_advantages_and_the_loss_are_those_worked_out_on_paper(monkeypatch):
    fits = []
    monkeypatch.setattr(
        "graphrl.algorithms.reinforce.LikelihoodLearner.fit", lambda *given: fits.append(given)
    )
    algorithm = gr.REINFORCE(samples=2, frames_per_batch=1, gamma=0.5)
    gr.train(Countdown, algorithm, frames=1, num_envs=4, instances=[1, 3], **TINY)
    monkeypatch.undo()
    ((learner, batch, _),) = fits
    batch = batch[batch["collector", "mask"].sum(1).argsort(stable=True)]
    rewards = torch.tensor([[1.0, 9, 9], [7, 9, 9], [4, 4, 4], [8, 0, 4]])  # 9 is padding
    batch["next", "reward"] = rewards.unsqueeze(-1)
    returns = learner.returns(batch, learner.groups[0])
    assert returns.tolist() == [1, 7, 7, 9]
    advantages = learner.advantages(returns)
    assert advantages.tolist() == pytest.approx(np.array([-3, 3, -1, 1]) / 5**0.5)

    with torch.no_grad():
        for weight in learner.parameters():
            weight.zero_()
    batch["action"] = torch.tensor([[0, 1, 1], [1, 1, 1], [0, 0, 1], [1, 1, 1]])
    learner.fit(batch, [advantages])
    # The gradient of ln p(a) in the logit of 1 is a - 1/2, and the mean is over 8 steps.
    expected = -(3 / 2 + 3 / 2 + 1 / 2 + 3 / 2) / 5**0.5 / 8
    assert learner.policy.network.heads["action"].out.bias.grad.tolist() == pytest.approx(
        [-expected, expected]
    )


REINFORCE = partial(gr.REINFORCE, frames_per_batch=128, samples=4, lr=0.01)
SELF = partial(gr.Imitation, frames_per_batch=128, samples=4, lr=0.01)


@pytest.mark.parametrize(
    ("env", "algorithm", "frames"),
    [
        (puzzles.Pair, REINFORCE(), 1200),
        (puzzles.PickOrPass, REINFORCE(), 2500),
        (puzzles.Turns, REINFORCE(), 2000),
        (puzzles.Recall, REINFORCE(memory=True), 8000),
        (puzzles.Paint, SELF(), 1000),
        (partial(puzzles.Visitors, "team"), SELF(), 2000),
    ],
)
def test_a_tiny_env_is_learned(env, algorithm, frames):
    assert score(env, algorithm, frames, seed=1) > 0.8  # at this rate, some seeds stall


def test_a_group_learns_from_its_own_rewards_and_not_its_opponents():
    fixed = {"blue": puzzles.blue_calls_the_coin}
    run = gr.train(puzzles.Duel, REINFORCE(), frames=700, fixed=fixed, validations=0, num_envs=64)
    assert gr.evaluate(run.policy, puzzles.Duel).means()["red/return"] == 1


def test_two_learners_learn_from_episodes_of_unlike_length():
    with starting_workers_by("fork"):
        run = gr.train(Countdown, REINFORCE(minibatch_size=50), frames=600, learners=2, **TINY)
    assert gr.evaluate(run.policy, Countdown, instances=[3, 8]).returns == [3, 8]


def test_equal_episodes_are_not_imitated():
    class Futile(Countdown):
        def act(self, action):
            return super().act(0)

    run = gr.train(Futile, SELF(), frames=100, **TINY)
    assert "train/grad_norm" not in run.metrics


@pytest.mark.parametrize("algorithm", [gr.REINFORCE(samples=2), gr.Imitation(samples=2)])
def test_a_nan_reward_that_no_env_check_sees_is_an_error(algorithm):
    def scaled_by_nan():
        return Countdown().append_transform(RewardScaling(0, float("nan")))

    with pytest.raises(FloatingPointError, match="reward that is NaN"):
        gr.train(
            scaled_by_nan, replace(algorithm, frames_per_batch=8), frames=8, num_envs=2, **TINY
        )
