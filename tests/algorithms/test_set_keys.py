"""Stock estimators and losses after ``gr.set_keys``."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical
from torchrl.modules import VDNMixer
from torchrl.objectives import (
    A2CLoss,
    ClipPPOLoss,
    DiscreteSACLoss,
    DQNLoss,
    QMixerLoss,
    SoftUpdate,
)
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator

import graphrl as gr
from tests import users_envs
from tests.puzzles import Doors, PickNode
from tests.support import PLAIN, Scripted, cast, randomize, seen, zero

OPTIONS = {"gamma": 0.5, "deactivate_vmap": True}


@pytest.mark.parametrize(
    ("kind", "options", "first"),
    [(GAE, {"lmbda": 1}, 2), (TDLambdaEstimator, {"lmbda": 1}, 2), (TD0Estimator, {}, 5)],
)
def test_a_death_ends_the_return_and_a_newcomer_starts_its_own(kind, options, first):
    script = [seen({name: 0}) for name in "aabb"]
    outcomes = [gr.Outcome({"a": 1}), gr.Outcome({"a": 2}), gr.Outcome({"b": 3}, truncated=True)]
    env = gr.vectorize(lambda: cast(script, outcomes, capacity=2), 1)
    critic = zero(gr.GraphCritic(env))
    critic.shift.fill_(8)
    estimator = kind(value_network=critic, **OPTIONS, **options)
    gr.set_keys(env, estimator)
    agents = estimator(env.rollout(3))["agents"]
    # a: 1 + 2 / 2, or 1 + 8 / 2, and then 2 alone. b is cut off: 3 + 8 / 2.
    assert agents["value_target"][agents["mask"]].flatten().tolist() == [first, 2, 7]


def ppo(env):
    return ClipPPOLoss(gr.GraphActor(env), gr.GraphCritic(env), normalize_advantage=True)


def a2c(env):
    return A2CLoss(gr.GraphActor(env), gr.GraphCritic(env))


def dqn(env):
    return DQNLoss(gr.GraphQ(env), action_space="categorical")


def sac(env):
    options = {"action_space": "categorical", "num_actions": 2, "deactivate_vmap": True}
    return DiscreteSACLoss(gr.GraphActor(env), [gr.GraphQ(env), gr.GraphQ(env)], **options)


@pytest.mark.parametrize("make_loss", [ppo, a2c, dqn, sac])
def test_a_loss_does_not_depend_on_the_number_of_empty_slots(make_loss):
    script = [seen({"a": 1, "b": 2}), seen({"b": 3}), seen({"b": 4, "c": 5}), seen({"c": 6})]
    outcomes = [gr.Outcome({"a": 1}), gr.Outcome({"b": 2}), gr.Outcome({"c": 3}, truncated=True)]
    found = []
    for capacity in (3, 9):
        torch.manual_seed(0)
        env = gr.vectorize(lambda size=capacity: cast(script, outcomes, capacity=size), 1)
        loss, critic = randomize(make_loss(env)), randomize(gr.GraphCritic(env))
        estimator = GAE(value_network=critic, lmbda=0.9, average_gae=True, **OPTIONS)
        gr.set_keys(env, estimator, loss)
        if make_loss in (dqn, sac):
            SoftUpdate(loss, tau=0.1)
        with torch.no_grad():
            steps = estimator(env.rollout(3, gr.GraphActor(env)))
        advantages = steps["agents", "advantage"][steps["agents", "mask"]]
        assert advantages.mean().item() == pytest.approx(0, abs=1e-5)
        found.append({name: value for name, value in loss(steps).items() if "loss" in name})
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_dense_group_gets_the_roots_done_flags():
    env = gr.vectorize(
        lambda: users_envs.DenseGroups().append_transform(gr.ProximityGraph(None)), 1
    )
    estimator = GAE(value_network=zero(gr.GraphCritic(env, group="clients")), lmbda=1, **OPTIONS)
    gr.set_keys(env, estimator, group="clients")
    steps = estimator(env.rollout(5, break_when_any_done=False))
    last = steps[0, users_envs.STEPS - 1]
    torch.testing.assert_close(last["clients", "value_target"], last["next", "clients", "reward"])


def test_a_single_agent_keeps_the_defaults_and_what_cannot_work_is_refused():
    estimator = GAE(value_network=None, gamma=1, lmbda=1)
    gr.set_keys(PickNode(), estimator)
    assert estimator.tensor_keys.reward == "reward"
    with pytest.raises(ValueError, match="group must be one of"):
        gr.set_keys(Doors(), estimator)


def test_a_stock_mixer_sums_the_present_agents_whatever_one_that_waits_has_stored():
    masks = {"b": [False, True]}
    script = [seen({"a": 0, "b": 0}, acting={"a"}, action_mask=masks), seen({"a": 0}), seen({})]
    for observation in script:
        for name in ("agents", "action_mask", "acting"):
            if (value := getattr(observation, name)) is not None:
                setattr(observation, name, {"crew": value})
    crew = {"crew": gr.Agents(Categorical(2), 3, reward="team")}
    env = Scripted(script, [gr.Outcome(1), gr.Outcome(2, terminated=True)], agents=crew)
    steps, q = env.rollout(2), zero(gr.GraphQ(env))
    steps["crew", "action"] = torch.zeros(2, 3, dtype=torch.int64)
    [bias for name, bias in q.named_parameters() if bias.shape == (2,)][-1].data.fill_(4)
    values = [("crew", "chosen_action_value")], ["chosen_action_value"]
    mixer = TensorDictModule(VDNMixer(3, "cpu"), *values)
    loss = QMixerLoss(q, mixer, action_space="categorical", delay_value=False)
    loss.make_value_estimator(gamma=0.5)
    gr.set_keys(env, loss)
    # Two agents, then one, then the end: (8 - (1 + 4 / 2)) ** 2 and (4 - 2) ** 2.
    assert loss(gr.GraphBatcher(PLAIN).pack(steps))["loss"].item() == pytest.approx((25 + 4) / 2)
