"""``Outcome(duration=)``, against values worked out on paper."""

import math
from functools import partial

import pytest
import torch
from torchrl.data import Categorical

import graphrl as gr
from graphrl.algorithms.off_policy import STEPS
from graphrl.envs.accounts import discount
from graphrl.training.collectors import BatchPlan, local_collector
from graphrl.training.sharing import InstanceShare
from tests.support import PLAIN, Scripted, cast, learner_of, seen, zero

ALONE = gr.Observation({"x": [0.0], "edge_index": []})


def alone(*outcomes):
    return Scripted([ALONE] * 4, list(outcomes), action=Categorical(2))


# The second step gives no duration, which counts as 1.
THREE_STEPS = partial(
    alone, gr.Outcome(1, duration=2), gr.Outcome(4), gr.Outcome(16, True, duration=0.5)
)


def collected(algorithm, make_env, frames=3):
    env = gr.vectorize(make_env, 1)
    learner = zero(learner_of(algorithm, env))
    copies = min(algorithm.episodes_per_instance, 1)
    plan = BatchPlan(frames, copies, None, InstanceShare(0))
    with local_collector(env, learner.explorer, plan, 0, "cpu") as collect:
        return learner, collect()


def test_ppo_discounts_by_the_time_that_has_passed():
    learner, batch = collected(gr.PPO(gamma=0.5, lmbda=1), THREE_STEPS)
    learner.add_advantages(batch, 0)
    assert batch["value_target"].flatten().tolist() == [1 + 4 / 4 + 16 / 8, 4 + 16 / 2, 16]


def test_the_value_after_a_batch_is_discounted_by_the_last_duration():
    learner, batch = collected(gr.PPO(gamma=0.5, lmbda=1), THREE_STEPS, frames=1)
    learner.critics[0].scale.fill_(1), learner.critics[0].shift.fill_(8)
    learner.add_advantages(batch, 0)
    assert batch["value_target"].item() == 1 + 8 / 4


def turns():
    script = [seen({"a": 0, "b": 0}, acting={who}) for who in "abab"]
    last = gr.Outcome({"a": 32, "b": 8}, terminated=True)
    return cast(script, [gr.Outcome(duration=1), gr.Outcome(duration=3), last], capacity=2)


def test_an_agent_that_waits_is_discounted_too():
    learner, batch = collected(gr.PPO(gamma=0.5, lmbda=1), turns)
    learner.add_advantages(batch, 0)
    assert batch["agents", "value_target"][0, :2, :, 0].tolist() == [[2, 0.5], [4, 1]]
    learner, batch = collected(gr.DQN(gamma=0.5, n_steps=3), turns)
    assert learner.transitions(batch)["next", "agents", "reward"][0].flatten().tolist() == [2, 0.5]


@pytest.mark.parametrize("kind", [gr.DQN, gr.SAC])
def test_a_transition_of_two_steps_spans_both_durations(kind):
    learner, batch = collected(kind(gamma=0.5, n_steps=2), THREE_STEPS)
    transitions = learner.transitions(batch)
    assert transitions["next", "reward"].flatten().tolist() == [1 + 4 / 4, 4 + 16 / 2, 16]
    assert transitions[STEPS].flatten().tolist() == [3, 1.5, 0.5]
    agents = gr.FlatSteps(transitions).agents(gr.GraphQ(THREE_STEPS()).network.trunk)
    assert learner.td_target(agents, transitions, torch.full((3,), 8.0)).tolist() == [3, 12, 16]


@pytest.mark.parametrize("kind", [gr.VDN, gr.QMIX])
def test_a_teams_transition_spans_them_too(kind):
    outcomes = [gr.Outcome(1, duration=2), gr.Outcome(4), gr.Outcome(16, True)]
    team = partial(cast, [seen({"a": 0})] * 4, outcomes, reward="team")
    learner, batch = collected(kind(gamma=0.5, n_steps=2), team)
    first = learner.transitions(batch)[0]
    assert (first["next", "reward"].item(), first[STEPS].item()) == (2, 3)


@pytest.mark.parametrize("kind", [gr.REINFORCE, gr.Imitation])
def test_a_whole_episode_is_discounted_from_its_start(kind):
    learner, batch = collected(kind(gamma=0.5, samples=2), THREE_STEPS)
    assert learner.returns(batch, learner.groups[0]).tolist() == [1 + 4 / 4 + 16 / 8]


class Roads(gr.BatchedGraphEnv):
    """Road 0 takes a time of 1 and leads to 1. Road 1 takes 4, and leads to 2."""

    def __init__(self, num_envs=1):
        super().__init__(PLAIN, action=Categorical(2), num_envs=num_envs)
        self.prize = torch.zeros(num_envs)

    def new_episodes(self, which):
        self.prize[which] = 0

    def observe(self):
        return gr.Observation(
            {"x": self.prize, "edge_index": [], "batch": torch.arange(self.num_envs)}
        )

    def act(self, road):
        prize, self.prize = self.prize, 1.0 + road
        return gr.Outcome(prize, terminated=prize > 0, duration=1 + 3 * road)


@pytest.mark.parametrize(("gamma", "prize", "workers"), [(0.5, 1, 2), (0.99, 2, 0)])
def test_an_impatient_policy_takes_the_quick_road(gamma, prize, workers):
    ppo, small = gr.PPO(gamma=gamma, frames_per_batch=128), {"hidden": 16, "depth": 0}
    run = gr.train(Roads, ppo, frames=1024, encoder=small, validations=0, workers=workers)
    assert gr.evaluate(run.policy, Roads, episodes=1).returns == [prize]


def test_a_default_gamma_is_for_a_step_of_the_mean_duration():
    slow = partial(alone, gr.Outcome(1, True, duration=100))
    run = gr.train(slow, gr.PPO(frames_per_batch=1024, epochs=1), frames=1024, validations=0)
    assert run.config["algorithm"]["gamma"] ** 100 == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": -1}, "duration must not be negative"),
        *(({"duration": bad}, "duration must be one finite") for bad in (math.nan, "2", [1, 2])),
        ({"costs": 1.0}, "costs must be a dict by name"),
        ({"costs": {"heat": math.inf}}, r"costs\['heat'\] must be one finite"),
    ],
)
def test_a_bad_value_is_refused_at_its_step(options, message):
    with pytest.raises(ValueError, match=message):
        gr.check_env(alone(gr.Outcome(1, True, **options)))


def test_a_fine_unit_of_time_loses_nothing_to_float32():
    assert discount(0.5 ** (1 / 1e9), torch.tensor([2e9])).item() == pytest.approx(0.25, rel=1e-5)
    assert discount(0, torch.tensor([0.0, 2.0])).tolist() == [1, 0]
