"""``Outcome(costs=)`` and ``PPO(limits=)``."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from torchrl.data import Categorical
from torchrl.envs import StepCounter

import graphrl as gr
from graphrl.errors import NotLearnedWarning
from tests.support import PLAIN

train = partial(gr.train, encoder={"hidden": 16, "depth": 0})


class Offers(gr.GraphEnv):
    """The offers 1 to 5 come in any order. Taking one earns it, and wears the machine by 1."""

    def __init__(self, grouped=False):
        who = {"agents": gr.Agents(Categorical(2), 1)} if grouped else {"action": Categorical(2)}
        super().__init__(PLAIN, **who)
        self.grouped = grouped

    def new_episode(self):
        self.offers = [0, *self.rng.permutation(5) + 1]

    def observe(self):
        return gr.Observation(
            {"x": self.offers[-1:], "edge_index": []}, {0: 0} if self.grouped else None
        )

    def act(self, action):
        take = action[0] if self.grouped else action
        earned, costs = self.offers.pop() * take, {"wear": 1} if take else None
        return gr.Outcome(
            {0: earned} if self.grouped else earned, len(self.offers) == 1, costs=costs
        )


def always(value):
    return lambda steps: steps.set("action", steps["done"][..., 0].long() * 0 + value)


@pytest.mark.parametrize("env", [Offers, lambda: Offers().append_transform(StepCounter())])
def test_costs_are_summed_over_each_episode_and_are_0_where_none_came(env):
    assert gr.evaluate(always(1), env, episodes=3).means()["costs/wear"] == 5
    result = gr.evaluate(gr.RandomPolicy(Offers()), env, episodes=100, num_envs=7)
    pairs = list(zip(result.returns, result.costs["wear"], strict=True))
    assert (0, 0) in pairs
    assert all(wear * (wear + 1) / 2 <= earned <= 5 * wear for earned, wear in pairs)


@pytest.mark.parametrize(("grouped", "options"), [(False, {}), (True, {"workers": 2})])
def test_the_policy_reaches_the_constrained_optimum(grouped, options):
    """Within a wear of 2, the most is 4 + 5. Without the limit it is 15."""
    env, ppo = partial(Offers, grouped), gr.PPO(frames_per_batch=320, limits={"wear": 2})
    run = train(env, ppo, frames=320 * 40, validations=10, **options)
    means = gr.evaluate(run.policy, env, episodes=200).means()
    assert means["costs/wear"] <= 2.1
    assert means["return"] >= 8.5
    assert run.metrics["train/multiplier/wear"][-1][1] > 0


def test_a_slack_limit_changes_nothing_and_one_out_of_reach_is_reported():
    run = train(Offers, gr.PPO(frames_per_batch=320, limits={"wear": 6}), frames=3200)
    assert run.metrics["validation/return"][-1][1] == 15
    with pytest.warns(NotLearnedWarning, match="No weights kept within the limits.*against -1"):
        train(Offers, gr.PPO(frames_per_batch=64, limits={"wear": -1}), frames=64)


def test_the_best_weights_are_the_best_within_the_limit(monkeypatch):
    scores = iter([(3, 1), (9, 4), (5, 2), (15, 5)])
    latest = []

    def play(self, logged):
        earned, wear = next(scores)
        latest[:] = [gr.Evaluation([earned] * 2, [5, 5], costs={"wear": [wear] * 2})]
        return latest[0]

    monkeypatch.setattr("graphrl.training.validation.Validator.play", play)
    run = train(Offers, gr.PPO(frames_per_batch=16, limits={"wear": 2}), frames=64, validations=4)
    assert run.frames == 48


def test_limits_resume_and_may_come_or_go_with_init(tmp_path):
    limited, free = gr.PPO(frames_per_batch=64, limits={"wear": 9}), gr.PPO(frames_per_batch=64)
    short = partial(train, Offers, frames=64, validations=0)
    short(limited, init=short(free), out=tmp_path)
    run = short(gr.PPO(), frames=128, out=tmp_path, resume=True)
    assert len(run.metrics["train/multiplier/wear"]) == 2
    assert "train/multiplier/wear" not in short(free, init=tmp_path).metrics


@pytest.mark.parametrize(
    ("limits", "best", "message"),
    [
        ({"tear": 1}, "return", r"no cost 'tear'.*\['wear'\]"),
        (None, "-costs/tear", "no cost 'tear'"),
        ({"wear": "2"}, "return", "must be a finite number"),
        (2, "return", "must be a dict by cost"),
    ],
)
def test_a_bad_limit_is_refused_before_training(limits, best, message):
    with pytest.raises(ValueError, match=message):
        train(Offers, gr.PPO(limits=limits), best=best)


class Risky(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {"risk": 100}

    def step(self, action):
        self.time += 1
        info = {"risk": 2, "cost": 1} if self.time < 10 else {}
        return np.zeros(1, np.float32), 1.0, self.time == 10, False, info


def test_an_adapter_takes_costs_from_info():
    def make():
        return gr.from_gymnasium(Risky(), costs=["risk"], extras=["cost"])

    assert gr.evaluate(gr.RandomPolicy(make()), make, episodes=1).costs == {
        "risk": [18],
        "cost": [9],
    }
