"""What ``train`` chooses when it is told nothing, and what it says at the end."""

import copy
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from torchrl.data import Categorical

import graphrl as gr
from graphrl.algorithms.base import EnvTraits
from graphrl.errors import NotLearnedWarning
from graphrl.runs.train_config import TrainConfig
from graphrl.training.diagnosis import likeliest_cause
from graphrl.training.sizing import with_chosen_sizes
from tests import puzzles
from tests.support import PLAIN
from tests.training.test_validation import Noted

SMALL = {"encoder": {"hidden": 16, "depth": 1}}


class Walk(gr.GraphEnv):
    def __init__(self, nodes=4, steps=4, pays="always", agents=0, limit=None):
        who = {"agents": gr.Agents(Categorical(2), agents)} if agents else {}
        super().__init__(PLAIN, max_steps=limit, **who or {"action": gr.SelectNode()})
        self.nodes, self.steps, self.pays, self.count = nodes, steps, pays, agents

    def new_episode(self):
        self.left = self.steps

    def observe(self):
        graph = {"x": np.zeros(self.nodes), "edge_index": []}
        return gr.Observation(graph, dict(enumerate(range(self.count))) or None)

    def act(self, action):
        self.left -= 1
        reward = {"always": 1 + self.left, "alike": 1, "last": not self.left, "never": 0}[self.pays]
        reward = dict.fromkeys(action, reward) if self.count else reward
        return gr.Outcome(reward, terminated=not self.left)


def chosen(algorithm=None, passed=None, **env):
    config = TrainConfig(partial(Walk, **env), algorithm or gr.PPO(), **passed or {})
    return with_chosen_sizes(config, passed or {})


@pytest.mark.parametrize(
    ("env", "envs", "batch", "minibatch"),
    [
        ({}, 64, 1024, 128),
        ({"steps": 50}, 32, 1024, 128),
        ({"pays": "alike"}, 32, 1024, 128),
        ({"steps": 1000}, 16, 1024, 128),
        ({"nodes": 256}, 32, 256, 32),
        ({"nodes": 100_000}, 1, 8, 1),
    ],
)
def test_sizes_follow_the_graph_and_the_episode(env, envs, batch, minibatch):
    config = chosen(**env)
    sizes = config.num_envs, config.algorithm.frames_per_batch, config.algorithm.minibatch_size
    assert sizes == (envs, batch, minibatch)


@pytest.mark.parametrize(
    ("env", "gamma", "lmbda"),
    [
        ({}, 0.99, 0.8),
        ({"pays": "last"}, 0.99, 0.9),
        ({"pays": "alike"}, 0.99, 0.95),
        ({"pays": "alike", "steps": 99, "limit": 16}, 0.938, 0.8),
        ({"steps": 999, "limit": 128}, 0.99, 0.95),
        ({"agents": 2}, 0.9, 0.6),
        ({"agents": 2, "pays": "last"}, 0.99, 0.9),
        ({"agents": 2, "pays": "last", "steps": 999}, 0.99, 0.8),
    ],
)
def test_the_horizon_follows_the_rewards_and_the_agents(env, gamma, lmbda):
    algorithm = chosen(**env).algorithm
    assert (algorithm.gamma, algorithm.lmbda) == (gamma, lmbda)


@pytest.mark.filterwarnings("ignore::graphrl.errors.NotLearnedWarning")
@pytest.mark.parametrize(
    ("passed", "batches"),
    [({}, [1, 4, 7, 10]), ({"validations": 5}, [2, 4, 6, 8, 10])],
)
def test_by_default_validation_plays_few_of_the_frames(passed, batches):
    """Each plays twice 4 steps, which is 4% of 200 frames, or of just over three batches."""
    algorithm = gr.PPO(frames_per_batch=64, epochs=1)
    run = gr.train(Walk, algorithm, frames=640, validation_episodes=1, **SMALL, **passed)
    assert [frames / 64 for frames, _ in run.metrics["validation/return"]] == batches


class Slow(Walk):
    def act(self, action):
        Slow.now += 1
        return super().act(action)


def test_the_shares_of_time_are_those_of_a_clock_that_each_part_moves(monkeypatch):
    def tick(seconds, *arguments):
        Slow.now += seconds

    class Ticking(gr.PPO):
        def make_learner(self, networks, actors):
            learner = super().make_learner(networks, actors)
            learner.explorer.register_forward_hook(partial(tick, 3))
            learner.update = partial(tick, 28)
            return learner

    Slow.now = 0
    monkeypatch.setattr("graphrl.training.clock.time", SimpleNamespace(monotonic=lambda: Slow.now))
    sizes = {"num_envs": 2, "validations": 1, "validation_episodes": 4, "normalize": False}
    run = gr.train(Slow, Ticking(frames_per_batch=16), frames=16, **sizes)
    found = {name: rows[-1][1] for name, rows in run.metrics.items() if name.startswith("time/")}
    # 16 steps, 8 calls of the policy, one update, and twice 4 episodes of 4 steps.
    seconds = {"time/env": 16, "time/acting": 24, "time/learning": 28, "time/validation": 32}
    assert found == pytest.approx({name: part / 100 for name, part in seconds.items()})


def test_a_setting_that_was_passed_stays_even_if_it_is_the_default():
    algorithm = copy.deepcopy(gr.PPO(gamma=0.99, minibatch_size=128))
    config = chosen(algorithm, {"num_envs": 16}, agents=2, nodes=999)
    assert (config.algorithm.gamma, config.algorithm.minibatch_size) == (0.99, 128)
    assert config.num_envs == 16


def test_a_larger_minibatch_does_not_shrink_the_batch():
    assert chosen(gr.PPO(minibatch_size=256), nodes=256).algorithm.frames_per_batch == 256


def test_memory_keeps_its_long_sequences():
    assert chosen(gr.PPO(memory=True)).num_envs == 16


def test_a_resumed_run_on_large_graphs_holds_the_same_instances_out(tmp_path, monkeypatch):
    monkeypatch.setattr(EnvTraits, "most_graphs", 3)
    again = partial(gr.train, Noted, instances=range(80), validations=1, out=tmp_path, resume=True)
    for frames in (24, 48):
        run = again(frames=frames)
    first, second = (value for _, value in run.metrics["validation/return"])
    assert run.config["validation_episodes"] == 3
    assert first == second


@pytest.fixture
def clock(monkeypatch):
    """As a callback, it lets each batch take six seconds."""

    def tick(frames, metrics, policy):
        tick.now += 6

    tick.now = 0
    time = SimpleNamespace(monotonic=lambda: tick.now)
    for module in ("tracker", "clock"):
        monkeypatch.setattr(f"graphrl.training.{module}.time", time)
    return tick


def test_a_run_without_settings_ends_once_it_has_settled_and_stores_its_choices(
    clock, tmp_path, capsys
):
    with warnings.catch_warnings(action="error", category=NotLearnedWarning):
        run = gr.train(puzzles.PickNode, callback=clock, out=tmp_path)
    assert gr.evaluate(run.policy, puzzles.PickNode).mean_return > 0.9
    assert "as validation had stopped improving" in capsys.readouterr().err
    stored = gr.load_run(tmp_path)
    assert run.ended_by == stored.ended_by == "patience"
    assert stored.metrics["seconds"][-1][1] < 60
    settings = [stored.config[name] for name in ("seconds", "patience", "num_envs")]
    assert settings == [60, 3, 64]
    assert stored.config["algorithm"]["name"] == "ppo"
    assert gr.train(puzzles.PickNode, out=tmp_path, resume=True).metrics == stored.metrics
    assert "Nothing was trained" in capsys.readouterr().err
    assert gr.train(puzzles.PickNode, out=tmp_path, resume=True, frames=8).frames == stored.frames
    assert "pass a higher total of seconds or frames" in capsys.readouterr().err


def test_a_run_that_learns_nothing_uses_its_time_and_says_why(clock, capsys):
    with pytest.warns(NotLearnedWarning, match="0, against 0. The mean return was 0 in every"):
        run = gr.train(partial(Walk, pays="never"), gr.PPO(frames_per_batch=64), callback=clock)
    assert run.ended_by == "seconds"
    assert "after 60 s and 704 frames, as it reached its limit of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        ({"return": [0, 1, 0]}, "too soon"),
        ({"return": np.arange(12)}, "did rise, from 1 to 10"),
        ({"return": [0, 1] * 6, "kl_approx": [0.2] * 12}, "too large: train/kl_approx was 0.2"),
        ({"return": [0, 1] * 6, "entropy": [1] + [0.01] * 11}, "stopped exploring"),
        ({"entropy": [1] * 12}, "No episode ended"),
        ({"return": [0, 1] * 6, "entropy": [1] * 12}, "stayed near 0.5"),
    ],
)
def test_the_cause_is_read_from_the_metrics(series, cause):
    metrics = {f"train/{name}": list(enumerate(values)) for name, values in series.items()}
    metrics["seconds"] = next(iter(metrics.values()))
    assert cause in likeliest_cause(metrics)


class Differ(gr.GraphEnv):
    """Two agents see the same, and are paid if they choose differently. Only chance does that."""

    def __init__(self):
        super().__init__(PLAIN, agents=gr.Agents(Categorical(2), 2), max_steps=8)

    def new_episode(self):
        pass

    def observe(self):
        return gr.Observation({"x": [0.0, 0.0], "edge_index": []}, {0: 0, 1: 1})

    def act(self, action):
        return gr.Outcome(dict.fromkeys(action, float(action[0] != action[1])))


def test_a_policy_that_validates_better_by_sampling_goes_on_sampling(tmp_path):
    run = gr.train(Differ, gr.PPO(frames_per_batch=64), frames=64, validations=1, out=tmp_path)
    env = Differ()
    env.reset()
    for policy in (run.policy, gr.load_run(tmp_path).policy):
        assert gr.evaluate(policy, Differ).mean_return > 5  # a fair coin earns 8
        assert gr.evaluate(policy, Differ, greedy=True).mean_return == 0
        controller = gr.Controller(policy)
        assert {controller(env.observe())[0] for _ in range(20)} == {0, 1}


def test_a_policy_that_validates_no_better_by_sampling_is_greedy():
    algorithm = gr.PPO(frames_per_batch=128, lr=0.01)
    policy = gr.train(puzzles.PickNode, algorithm, frames=512, validations=1, **SMALL).policy
    default, greedy, sampled = (
        gr.evaluate(policy, puzzles.PickNode, episodes=64, greedy=way).returns
        for way in (None, True, False)
    )
    assert default == greedy != sampled
