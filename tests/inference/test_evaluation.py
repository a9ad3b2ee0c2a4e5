"""Law 8: an evaluation's episodes are the same for every policy, and new to training."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCN
from torchrl.data import Binary, Bounded, Categorical, Composite
from torchrl.envs import StepCounter

import graphrl as gr
from graphrl.errors import InputError
from graphrl.tasks import JobShop, MaxCut, VertexCover
from tests import users_envs
from tests.support import PLAIN, Drift, cast, randomize, seen

PPO = gr.PPO(frames_per_batch=64, epochs=1)
TINY = {"num_envs": 16, "encoder": {"hidden": 4, "depth": 1}}


class Lottery(gr.GraphEnv):
    """An episode is known by its ticket. Action 1 ends it, so policies end at other times."""

    def __init__(self, drawn=None, max_steps=3, extras=None):
        self.more = extras or {}
        declared = {"ticket": 1} | {
            name: Bounded(0, 9, (), dtype=torch.int64) for name in self.more
        }
        super().__init__(PLAIN, action=Categorical(2), extras=declared, max_steps=max_steps)
        self.drawn = [] if drawn is None else drawn

    def new_episode(self):
        self.ticket = float(self.rng.integers(2**23))
        self.drawn.append(self.ticket)

    def observe(self):
        graph = {"x": self.rng.normal(size=2), "edge_index": []}
        return gr.Observation(graph, extras={"ticket": self.ticket} | self.more)

    def act(self, action):
        return gr.Outcome(1, terminated=bool(action))


class Lotteries(gr.BatchedGraphEnv):
    def __init__(self, num_envs, drawn=None, noisy=False):
        super().__init__(
            PLAIN, action=Categorical(2), num_envs=num_envs, extras={"ticket": 1}, max_steps=3
        )
        self.drawn, self.noisy = [] if drawn is None else drawn, noisy
        self.tickets = torch.zeros(num_envs)

    def new_episodes(self, which):
        self.tickets[which] = torch.tensor(self.rng.integers(2**23, size=int(which.sum()))).float()
        self.drawn += self.tickets[which].tolist()

    def observe(self):
        x = self.rng.normal(size=self.num_envs) if self.noisy else self.tickets.sin()
        graph = {"x": x, "edge_index": [], "batch": torch.arange(self.num_envs)}
        return gr.Observation(graph, extras={"ticket": self.tickets})

    def act(self, action):
        return gr.Outcome(1, terminated=action.bool())


class IndependentLotteries(Lotteries):
    independent_instances = True


def transformed(**options):
    return Lottery(**options).append_transform(StepCounter())


def always(action):
    return lambda step: step.set("action", torch.full(step.batch_size, action))


LOTTERIES = [Lottery, transformed, Lotteries, IndependentLotteries, partial(Lotteries, noisy=True)]


@pytest.mark.parametrize("env", LOTTERIES)
def test_episode_i_is_the_same_for_every_policy_num_envs_and_count(env):
    tickets = gr.evaluate(always(0), env, episodes=40).extras["ticket"]
    assert len(set(tickets)) == 40
    coin = gr.RandomPolicy(gr.vectorize(env, 1))
    for policy, num_envs, count in [(always(1), 32, 40), (coin, 7, 40), (coin, 1, 5)]:
        found = gr.evaluate(policy, env, episodes=count, num_envs=num_envs)
        assert found.extras["ticket"] == tickets[:count]
    assert not set(gr.evaluate(coin, env, seed=1).extras["ticket"]) & set(tickets)


@pytest.mark.parametrize("env", LOTTERIES)
def test_training_never_draws_an_evaluations_episode(env):
    trained = []
    run = gr.train(partial(env, drawn=trained), PPO, frames=128, validations=0, **TINY)
    assert len(trained) > 50
    assert not set(gr.evaluate(run.policy, env).extras["ticket"]) & set(trained)


@pytest.mark.parametrize(
    "env",
    [VertexCover, MaxCut, partial(JobShop, jobs=5, machines=4), Drift, users_envs.GraphTensors],
)
def test_a_greedy_policys_results_do_not_depend_on_num_envs(env):
    policy = randomize(gr.GraphActor(gr.vectorize(env, 1)))
    few, many = (gr.evaluate(policy, env, episodes=5, num_envs=count) for count in (2, 5))
    assert few.returns == pytest.approx(many.returns)
    assert few.lengths == many.lengths
    assert len(set(zip(few.returns, few.lengths, strict=True))) > 1


def test_evaluating_leaves_the_global_generator_as_it_was():
    before = torch.get_rng_state()
    gr.evaluate(gr.RandomPolicy(Lottery()), Lottery)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda graph: max(graph.nodes), AttributeError),
        (lambda steps: torch.zeros(steps.shape, dtype=torch.int64), InputError),
        (lambda steps: None, InputError),
    ],
)
def test_a_rule_of_another_form_is_told_what_a_policy_is(rule, error):
    with pytest.raises(error, match="takes a batch of steps as a TensorDict, sets the actions"):
        gr.evaluate(rule, Lottery)


def test_an_episode_that_does_not_end_is_an_error_unless_a_limit_is_set(monkeypatch):
    monkeypatch.setattr("graphrl.inference.evaluation.DEFAULT_MAX_STEPS", 5)
    with pytest.raises(ValueError, match="had not ended after 5 steps, so its return is not known"):
        gr.evaluate(always(0), partial(Lottery, max_steps=None), episodes=2)


def test_a_missing_extra_is_left_out_of_the_mean_and_its_error():
    result = gr.Evaluation([0] * 4, [1] * 4, extras={"cost": [2, math.nan, 4, math.nan]})
    result.extras["never"] = [math.nan] * 4
    assert result.means() == {"return": 0, "length": 1, "cost": 3}
    # Each of the two values counts for two episodes: the deviations are -2, 0, 2 and 0.
    assert result.standard_errors()["cost"] == pytest.approx(math.sqrt(8 / 3) / 2)


def test_an_episode_that_never_ends_is_cut_off_with_a_message():
    endless = partial(Lottery, max_steps=None)
    with pytest.warns(UserWarning, match="had not ended after 50 steps"):
        assert gr.evaluate(always(0), endless, episodes=2, max_steps=50).returns == [50, 50]

    class Stuck(Lottery):
        def act(self, action):
            return gr.Outcome(1)

    with pytest.warns(UserWarning, match="had not ended after 5 steps"):
        run = gr.train(partial(Stuck, max_steps=None), PPO, frames=64, validation_steps=5, **TINY)
    assert run.metrics["validation/length"] == [(64, 5)]


def test_extras_are_reported_beside_our_metrics_of_the_same_name():
    env = partial(Lottery, extras={"length": 7, "return": 8, "loss": 9, "moves": 6})
    means = gr.evaluate(always(1), env).means()
    del means["ticket"]
    assert means == {
        "return": 1,
        "length": 1,
        "extras/length": 7,
        "extras/return": 8,
        "loss": 9,
        "moves": 6,
    }
    algorithm = gr.DQN(frames_per_batch=64, warmup_frames=0, updates=1)
    metrics = gr.train(env, algorithm, frames=64, validations=0, **TINY).metrics
    assert metrics["train/extras/loss"] == [(64, 9)]
    assert metrics["train/loss"][0][1] < 3


def test_dropout_and_batch_norm_are_off_in_evaluation_and_in_a_loaded_policy(tmp_path):
    def encoder(spec):
        return GCN(1, 8, 2, dropout=0.5, norm="batch_norm")

    env = users_envs.GraphTensors
    gr.train(env, PPO, frames=64, encoder=encoder, out=tmp_path, validations=1)
    policy, state = gr.load_run(tmp_path, encoder=encoder).policy, env().reset()
    assert torch.equal(policy.get_dist(state).logits, policy.get_dist(state).logits)
    expected = gr.evaluate(policy, env)
    before = {name: value.clone() for name, value in policy.train().state_dict().items()}
    assert gr.evaluate(policy, env) == expected
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    assert policy.training


@pytest.mark.parametrize("greedy", [True, False])
def test_an_env_that_steps_with_the_global_generator_has_the_same_episodes(greedy):
    class Global(users_envs.GraphTensors):
        def _set_seed(self, seed):
            self.generator = torch.manual_seed(seed)

        def rewards(self, step):
            return {"reward": self.x.sum(0) + random.random() + np.random.rand()}

    policy = gr.GraphActor(Global())
    expected = gr.evaluate(policy, Global, episodes=4, num_envs=1).returns
    assert gr.evaluate(policy, Global, episodes=4, greedy=greedy).returns == expected


def test_an_empty_slot_that_a_transform_ends_is_no_agent():
    def env():
        script, paid = [seen({"a": 0, "b": 0})] * 4, [gr.Outcome({"a": 1, "b": 2})] * 3
        return cast(script, paid, capacity=10).append_transform(StepCounter(3))

    run = gr.train(env, gr.PPO(frames_per_batch=3), frames=3, num_envs=1, validations=0)
    assert run.metrics["train/agents/return"] == [(3, 4.5)]
    assert gr.evaluate(run.policy, env, episodes=1).agent_returns == {"agents": [3, 6]}


def test_a_dense_agent_whose_done_flag_stays_set_has_left():
    class Leaving(users_envs.DenseGroups):
        def __init__(self):
            super().__init__()
            flags = Composite(done=Binary(shape=(2, 1), dtype=torch.bool), shape=(2,))
            self.done_spec = Composite(done=Binary(1, dtype=torch.bool), clients=flags)

        def rewards(self, step):
            done = torch.tensor([[self.time >= 1], [False]])
            ends = {("clients", name): done.clone() for name in ("done", "terminated")}
            return super().rewards(step) | {("clients", "reward"): torch.ones(2, 1)} | ends

    def env():
        return Leaving().append_transform(gr.ProximityGraph(None))

    result = gr.evaluate(gr.RandomPolicy(env()), env, episodes=1)
    assert result.agent_returns["clients"] == [2, 4]


def test_a_policy_for_other_actions_is_refused():
    class Wider(users_envs.GraphTensors):
        def __init__(self):
            super().__init__()
            self.action_spec = Categorical(3)

    with pytest.raises(ValueError, match=r"the action of the agent is .*n=3.* there, and .*n=2"):
        gr.evaluate(gr.GraphActor(Wider()), users_envs.GraphTensors, episodes=1)


def test_a_policy_for_another_graph_says_so():
    with pytest.raises(ValueError, match="is missing") as caught:
        gr.GraphActor(JobShop())(VertexCover().reset())
    assert caught.value.__notes__ == ["The module was built for an env with another graph spec."]
