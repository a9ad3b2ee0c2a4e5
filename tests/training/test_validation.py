"""Validation plays what training has not seen, and luck does not choose the best weights."""

from dataclasses import dataclass
from functools import cached_property, partial

import networkx as nx
import numpy as np
import pytest
from torchrl.data import Categorical

import graphrl as gr
from graphrl.envs.instances import InstanceFunction, InstanceList, Split
from graphrl.errors import EndlessEpisodeError
from graphrl.policy.policy import policies_in
from tests.support import PLAIN

PPO = gr.PPO(frames_per_batch=8, epochs=1)
train = partial(gr.train, encoder={"hidden": 4, "depth": 0}, num_envs=2)


class Noted(gr.GraphEnv):
    """An instance is a number, and the episode's return."""

    played = []

    def __init__(self):
        super().__init__(PLAIN, action=gr.SelectNode())

    def new_episode(self, instance=0):
        self.number = instance

    def observe(self):
        return gr.Observation({"x": [0.0], "edge_index": []})

    def act(self, node):
        self.played.append(self.number)
        return gr.Outcome(float(self.number), terminated=True)


def scripted(monkeypatch, *returns):
    """Each validation gives the next list of returns. None is an episode that does not end."""
    results = iter(returns)
    for_now = []

    def evaluate(policy, *_, **__):
        samples = [network.samples for network in policies_in(policy)]
        if not samples:  # random play
            return gr.Evaluation([-99] * len(returns[0] or [0]), [1] * len(returns[0] or [0]))
        if not any(samples):  # sampled play comes second, and does the same
            for_now[:] = [next(results)]
        if (result := for_now[0]) is None:
            raise EndlessEpisodeError
        return gr.Evaluation(list(result), [1] * len(result))

    monkeypatch.setattr(
        "graphrl.training.validation.play_episodes", lambda *a, **k: (evaluate(*a, **k), [])
    )


def in_order():
    yield from range(10)


@pytest.mark.parametrize(
    "instances", [range(10), [*range(10)] * 3, in_order, lambda rng: int(rng.integers(10))]
)
def test_a_fifth_of_the_instances_is_validated_on_and_never_trained_on(instances):
    Noted.played.clear()
    run = train(Noted, PPO, frames=64, instances=instances, validations=1)
    trained, validated = Noted.played[:-6], Noted.played[-2:]  # greedy, sampled and random play
    assert len(set(validated)) == 2
    assert set(trained) == set(range(10)) - set(validated)
    assert run.metrics["validation/return"] == [(64, sum(validated) / 2)]


@dataclass
class Order:
    items: set
    road: nx.Graph
    weights: np.ndarray
    links: dict
    itself: object = None

    @cached_property
    def total(self):
        return self.weights.sum()


def test_instances_are_told_apart_by_their_content():
    def make(rng):
        size = int(rng.integers(2, 7))
        order = Order({1, size}, nx.path_graph(size), np.ones(size), {(0, 1): lambda: size})
        order.itself = order
        if rng.random() < 0.5:
            assert order.total == size
        return order

    split = Split.of(InstanceFunction(make), 0.2, 16)
    (held_out,) = split.held_out
    sizes = {len(order.weights) for order in split.sample(60, seed=5).items}
    assert sizes == {2, 3, 4, 5, 6} - {len(held_out.weights)}


@pytest.mark.parametrize(("count", "held_out"), [(2, 1), (9, 1), (40, 8), (1000, 16)])
def test_at_least_one_and_at_most_a_validations_episodes_are_held_out(count, held_out):
    assert len(Split.of(InstanceList(None, range(count), {}), 0.2, 16).held_out) == held_out


def test_instances_may_differ_in_a_closure_alone():
    functions = list(map(lambda number: lambda: number, range(10)))
    assert len(Split.of(InstanceList(None, functions, {}), 0.2, 16).held_out) == 2


def test_the_only_instance_is_validated_on_only_if_the_user_says_so():
    assert "validation/return" not in train(Noted, PPO, frames=8, instances=[3, 3]).metrics
    with pytest.raises(ValueError, match="training needs the only instance"):
        train(Noted, PPO, frames=8, instances=[3], best="length")
    run = train(Noted, PPO, frames=8, instances=[3], held_out=0)
    assert run.metrics["validation/return"] == [(8, 3)]


@pytest.mark.parametrize("validations", [0, 1])
def test_a_resumed_run_cannot_begin_or_cease_to_hold_instances_out(validations, tmp_path):
    again = partial(train, Noted, PPO, instances=range(5), out=tmp_path, resume=True)
    again(frames=8, validations=validations)
    with pytest.raises(ValueError, match="decides whether instances are held out"):
        again(frames=16, validations=1 - validations)


# With four episodes, Student's t allows 3.18 standard errors.
@pytest.mark.parametrize(
    ("returns", "best"),
    [
        ([[5, 1, 9, 3], [4, 2, 6, 4]], 16),  # a lead of 0.5 ± 0.96
        ([[13, 22, 31, 42], [10, 20, 30, 40]], 8),  # 2 ± 0.41, which only pairing shows
        ([[14, 21, 30, 43], [10, 20, 30, 40]], 16),  # 2 ± 0.91
        ([[4, 4, 4, 4], [4, 2, 4, 2], [2, 2, 2, 2]], 8),  # a slow decline, in steps within noise
        ([[9, 9, 9, 9], [1, 1, 1, 1], [9, 9, 9, 8]], 24),  # a recovery
        ([[0.9375000018], [0.9375000009]], 16),  # a tie in float32
        ([[3], [2]], 8),
    ],
)
def test_earlier_weights_are_the_best_only_by_more_than_noise(returns, best, monkeypatch, tmp_path):
    scripted(monkeypatch, *returns)
    run = train(Noted, PPO, frames=8 * len(returns), validations=len(returns), out=tmp_path)
    assert run.frames == gr.load_run(tmp_path).frames == best


def test_one_held_out_episode_does_not_choose(monkeypatch):
    scripted(monkeypatch, [3], [2])
    assert train(Noted, PPO, frames=16, validations=2, instances=[1, 2]).frames == 16


@pytest.mark.parametrize(("rescored", "best"), [(1, 16), (9, 8)])
def test_a_resumed_run_scores_its_best_weights_again(rescored, best, monkeypatch, tmp_path):
    scripted(monkeypatch, [5], [rescored], [2])
    train(Noted, PPO, frames=8, validations=1, out=tmp_path)
    assert train(Noted, PPO, frames=16, out=tmp_path, resume=True).frames == best


def test_init_is_returned_if_training_makes_it_worse(monkeypatch, tmp_path):
    start = train(Noted, PPO, frames=8, validations=0)
    scripted(monkeypatch, [7, 8], [1, 2])
    run = train(Noted, PPO, frames=8, validations=1, init=start, out=tmp_path)
    assert run.frames == 0
    assert gr.load_run(tmp_path).metrics["validation/return"] == [(0, 7.5), (8, 1.5)]
    for name, weight in gr.load_run(tmp_path).policy.state_dict().items():
        assert weight.equal(start.policy.state_dict()[name])


@pytest.mark.parametrize(("returns", "best"), [([[-5], None], 8), ([None, [-5]], 16)])
def test_weights_whose_episodes_do_not_end_lose_and_get_no_figure(returns, best, monkeypatch):
    scripted(monkeypatch, *returns)
    with pytest.warns(UserWarning, match="A validation has no result"):
        run = train(Noted, PPO, frames=16, validations=2)
    assert run.metrics["validation/return"] == [(best, -5)]
    assert run.frames == best


class Match(gr.GraphEnv):
    """Each of two reds earns 3, or their team does. Blue loses 10."""

    def __init__(self, red, blue):
        red, blue = (gr.Agents(Categorical(2), 2, reward=kind) for kind in (red, blue))
        super().__init__(PLAIN, agents={"red": red, "blue": blue})
        self.rewards = {
            "red": 3.0 if red.reward == "team" else {0: 3.0, 1: 3.0},
            "blue": -10.0 if blue.reward == "team" else {0: -10.0},
        }

    def new_episode(self):
        pass

    def observe(self):
        return gr.Observation({"x": [0.0], "edge_index": []}, {"red": {0: 0, 1: 0}, "blue": {0: 0}})

    def act(self, action):
        return gr.Outcome(self.rewards, terminated=True)


@pytest.mark.parametrize("blue", ["team", "individual"])
@pytest.mark.parametrize(("red", "earned"), [("team", 3), ("individual", 6)])
def test_a_return_leaves_out_the_fixed_groups(red, blue, earned):
    env = partial(Match, red, blue)
    run = train(env, PPO, frames=8, validations=1, validation_episodes=1, fixed={"blue": "random"})
    assert run.metrics["train/return"] == run.metrics["validation/return"] == [(8, earned)]


@pytest.mark.parametrize(("greedy", "ways"), [(0, [False]), (-1, [False, True])])
def test_sampling_is_tried_unless_greedy_play_matches_the_best_batch(monkeypatch, greedy, ways):
    tried = []

    def evaluate(policy, *_, **__):
        tried.extend(bool(network.samples) for network in policies_in(policy))
        return gr.Evaluation([greedy] * 2, [1, 1])

    monkeypatch.setattr(
        "graphrl.training.validation.play_episodes", lambda *a, **k: (evaluate(*a, **k), [])
    )
    train(Noted, PPO, frames=8 * 11, validations=1)  # each batch has the return 0
    assert tried == ways


def test_sampling_needs_a_clear_lead_to_start_and_any_lead_to_go_on(monkeypatch):
    slight, clear, behind = [3, -1], [2, 2], [-1, -1]
    sampled = iter([slight, clear, slight, behind, slight])

    def play(policy, *_, **__):
        samples = any(network.samples for network in policies_in(policy))
        return gr.Evaluation(next(sampled) if samples else [0, 0], [1, 1]), []

    monkeypatch.setattr("graphrl.training.validation.play_episodes", play)
    run = train(Noted, PPO, frames=8 * 5, validations=5)
    assert [mean for _, mean in run.metrics["validation/return"]] == [0, 2, 1, 0, 0]
