import copy

import pytest
import torch
from hypothesis import given, settings

import graphrl as gr
from graphrl.agents.schema import EnvSchema
from graphrl.specs.leaves import encode_id
from tests import support
from tests.support import PLAIN, Churn, Scripted, cast, randomize, seeds, seen


class Feature(torch.nn.Module):
    """A critic that takes each agent's own feature for its value."""

    def __init__(self, env):
        super().__init__()
        self.group = EnvSchema.of(env).groups[0]
        self.in_keys, self.out_keys = (
            EnvSchema.of(env).in_keys(self.group),
            [self.group.key("state_value")],
        )

    def forward(self, td):
        data = gr.GraphBatcher(PLAIN)(td.select("graph")).data
        if self.group.name is None:
            return td.set("state_value", data.x.view(*td.shape, 1))
        node = td["agents", "node"]
        rows = (node + data.ptr[:-1].view(*td.shape, 1)).where(node >= 0, -1)
        return td.set(self.out_keys[0], torch.cat([data.x, torch.zeros(1, 1)])[rows])


def learner_of(env, **settings):
    return support.learner_of(gr.PPO(**settings), env, hidden=8, depth=1)


def estimated(make_env, steps, seed=0, **settings):
    env = gr.vectorize(make_env, 1)
    env.set_seed(seed)
    learner = learner_of(env, **settings)
    learner.critics[0] = Feature(env)
    batch = learner.critics[0](env.rollout(steps, break_when_any_done=False))
    learner.add_advantages(batch, 0)
    return batch[0]


def test_advantages_follow_ids_when_rows_swap():
    states = [seen({"a": 0, "b": 0}), seen({"b": 0, "a": 0}), seen({})]
    outcomes = [gr.Outcome({"a": 1, "b": 10}), gr.Outcome({"a": 2, "b": 20}, terminated=True)]
    batch = estimated(lambda: cast(states, outcomes, 2), 2, gamma=0.5, lmbda=1)
    assert batch["agents", "advantage"][0, :, 0].tolist() == [2, 20]


def test_on_the_last_step_only_a_survivor_bootstraps():
    states = [seen({"a": 0, "b": 0}), seen({"b": 2})]
    batch = estimated(lambda: cast(states, [gr.Outcome({"a": 1})], 2), 1, gamma=0.9)
    assert batch["agents", "value_target"][0, :, 0].tolist() == pytest.approx([1, 1.8])


def test_a_truncated_agent_bootstraps_from_itself_not_from_a_newcomer():
    states = [seen({"a": 0}), seen({"new": 100, "a": 10}), seen({"new": 100})]
    outcomes = [gr.Outcome({"a": 1}, truncated={"a"}), gr.Outcome({"new": 100})]
    batch = estimated(lambda: cast(states, outcomes, 2), 2, gamma=0.9)
    assert batch["agents", "value_target"][0, 0].item() == pytest.approx(10)


@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1)])
def test_an_episode_bootstraps_from_its_final_graph_only_if_truncated(ending, target):
    states = [gr.Observation({"x": [x], "edge_index": []}) for x in (0, 0, 10)]
    outcomes = [gr.Outcome(100), gr.Outcome(1, **{ending: True})]
    batch = estimated(lambda: Scripted(states, outcomes, action=gr.SelectNode()), 3, gamma=0.9)
    assert batch["value_target"][1].item() == pytest.approx(target)


class Diarist(Churn):
    """Notes each step by id, for a reference that knows nothing of slots."""

    def __init__(self, diary):
        super().__init__()
        self.diary, self.age = diary, 0

    def new_episode(self):
        self.age = 0
        super().new_episode()

    def act(self, action):
        before, outcome = self.values, super().act(action)
        self.age += 1
        entry = {}
        for name, reward in outcome.reward.items():
            dead = outcome.terminated or name not in self.values
            last = dead or name in outcome.truncated or self.age == 7
            entry[name] = before[name], reward, 0 if dead else self.values[name], last
        self.diary.append(entry)
        return outcome


@settings(max_examples=12)
@given(seeds)
def test_advantages_equal_a_reference_by_id(seed):
    diary = []
    batch = estimated(lambda: Diarist(diary), 20, seed, gamma=0.9, lmbda=0.7)
    names = {encode_id(name): name for name in "abcdef"}
    later = {}
    for entry, step in reversed(list(zip(diary, batch["agents"], strict=True))):
        later = {
            name: reward + 0.9 * following - value + (0 if last else 0.63 * later.get(name, 0))
            for name, (value, reward, following, last) in entry.items()
        }
        found = {names[int(slot["id"])]: slot["advantage"].item() for slot in step[step["mask"]]}
        assert found == pytest.approx(later, abs=1e-4)


def collected(env, learner, steps, seed=0):
    env.set_seed(seed)
    with torch.no_grad():
        return env.rollout(steps, learner.explorer, break_when_any_done=False)


def test_an_empty_slot_is_left_out_of_the_mean_loss():
    env = gr.vectorize(lambda: cast([seen({"a": 0, "b": 0})] * 2), 1)
    learner = learner_of(env, entropy_coeff=0, critic_coeff=0)
    batch = collected(env, learner, 1)
    batch["agents", "advantage"] = batch["agents", "value_target"] = -torch.tensor(
        [[[[1.0], [3], [50]]]]
    )
    loss = learner.loss(gr.FlatSteps(batch), 0, acting=2, present=2)
    assert loss.item() == pytest.approx(2)


@settings(max_examples=5)
@given(seeds)
def test_what_sits_in_empty_slots_changes_nothing(seed):
    env = gr.vectorize(Churn, 2)
    learner = randomize(learner_of(env, epochs=1))
    batch = collected(env, learner, 6, seed)
    spoiled, empty = batch.clone(), ~batch["agents", "mask"]
    for key in ("action", "action_log_prob", ("next", "agents", "reward")):
        spoiled[("agents", key) if isinstance(key, str) else key][empty] = 1
    spoiled["agents", "state_value"][batch["agents", "id"] == -1] = 77
    results = []
    for data in (batch, spoiled):
        twin = learner_of(env, epochs=1)
        twin.load_state_dict(learner.state_dict())
        torch.manual_seed(0)
        results.append((twin.learn(data, 0), twin.state_dict()))
    assert results[0][0] == pytest.approx(results[1][0], nan_ok=False)
    torch.testing.assert_close(results[0][1], results[1][1])


def test_steps_without_agents_move_no_weight():
    env = gr.vectorize(lambda: cast([seen({"a": 1}), *[seen({})] * 4]), 2)
    learner = learner_of(env)
    batch = collected(env, learner, 4)
    learner.learn(batch, 0)  # so that Adam has momentum
    before = copy.deepcopy(learner.state_dict())
    assert learner.learn(batch[:, 1:], 0) == {}
    torch.testing.assert_close(learner.state_dict(), before, atol=0, rtol=0)


def test_team_signals_reach_each_agent_of_their_own_env():
    scripts = iter([("abc", gr.Outcome(10)), ("ab", gr.Outcome(20, terminated=True))])

    def make():
        names, outcome = next(scripts)
        return cast([seen(dict.fromkeys(names, 0))] * 2, [outcome], reward="team")

    env = gr.vectorize(make, 2)
    step = env.rollout(1)
    bare = step.exclude(("next", "agents", "reward"), ("next", "agents", "done"))
    EnvSchema.of(env).groups[0].fill_signals(bare)
    for batch in (step, bare):
        present = batch["next", "agents"][batch["agents", "mask"]]
        assert present["reward"][:, 0].tolist() == [10, 10, 10, 20, 20]
        assert present["done"][:, 0].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("memory", [False, True])
def test_the_first_ratio_is_one(memory):
    env = gr.vectorize(Churn, 3)
    learner = learner_of(env, epochs=1, memory=memory)
    randomize(learner.policy)
    assert learner.learn(collected(env, learner, 9), 0)["agents/kl_approx"] == pytest.approx(
        0, abs=1e-5
    )
