"""``gr.solve(seconds=...)``, on a clock that ticks once for each step."""

from types import SimpleNamespace

import pytest
import torch
from torchrl.data import Categorical
from torchrl.envs import ExplorationType, exploration_type

import graphrl as gr
from tests.support import PLAIN


class Guess(gr.GraphEnv):
    """An instance is some bits. Each right guess earns 1."""

    def __init__(self):
        super().__init__(PLAIN, action=Categorical(2))

    def new_episode(self, instance=None):
        self.bits, self.guesses = instance, []

    def observe(self):
        return gr.Observation({"x": [0], "edge_index": []})

    def act(self, action):
        self.guesses.append(action)
        right = action == self.bits[len(self.guesses) - 1]
        return gr.Outcome(float(right), terminated=len(self.guesses) == len(self.bits))


class Mend(Guess, gr.Problem):
    """A partial instance keeps all guesses but one."""

    def new_episode(self, instance=None):
        self.bits, self.guesses = instance["bits"], instance.get("kept", [None] * 30)

    def act(self, action):
        self.guesses[self.guesses.index(None)] = action
        return gr.Outcome(terminated=None not in self.guesses)

    def read_instance(self, path):
        raise NotImplementedError

    def current_solution(self, index):
        return list(self.guesses)

    def check_solution(self, instance, solution):
        return sum(a != b for a, b in zip(instance["bits"], solution, strict=True))

    def episode_cost(self, index, episode_return):
        return self.check_solution({"bits": self.bits}, self.guesses)

    def partial_instance(self, instance, solution, rng):
        solution[rng.integers(len(solution))] = None  # it may change what it is given
        return instance | {"kept": solution}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("graphrl.inference.solving.time", clock)
    return clock


@pytest.fixture
def policy(clock):
    def guess(steps):
        clock.now += 1
        is_greedy = exploration_type() == ExplorationType.DETERMINISTIC
        return steps.set("action", torch.randint(1 if is_greedy else 2, steps.shape))

    return guess


def test_the_greedy_episode_is_finished_however_short_the_time(policy, clock):
    found = gr.solve(policy, Guess, [0, 1, 0, 1], seconds=1)
    assert (found.actions, found.episode_return, clock.now) == ([0, 0, 0, 0], 2, 4)


def test_samples_improve_on_it_while_another_can_end_in_time(policy, clock):
    found = gr.solve(policy, Guess, [1, 1, 0, 1, 1], seconds=62)
    assert (found.actions, found.episode_return, clock.now) == ([1, 1, 0, 1, 1], 5, 60)


def test_no_sample_replaces_a_better_greedy_episode(policy):
    assert gr.solve(policy, Guess, [0] * 20, seconds=70).actions == [0] * 20


def test_rebuilding_finds_what_sampling_could_not(policy, clock):
    found = gr.solve(policy, Mend, {"bits": [1] * 30}, seconds=130)
    assert (found.solution, found.objective, clock.now) == ([1] * 30, 0, 130)
    assert found.actions == [1]
    assert found.instance["kept"].count(None) == 1


def test_a_batch_that_would_not_end_in_time_gives_way_to_a_smaller_one(clock):
    sizes = []

    def slow(steps):
        clock.now += 1 + len(steps)
        sizes.append(len(steps))
        return steps.set("action", torch.full(steps.shape, int(len(steps) > 1)))

    assert gr.solve(slow, Guess, [1] * 100, seconds=1500).episode_return == 100
    # The greedy episode takes 200, and the trial 330. Then 0.8 * 970 allows 7 a step.
    assert sizes[:210] == [1] * 100 + [32] * 10 + [6] * 100


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"seconds": 1, "samples": 2}, "not both"),
        *(
            ({"seconds": bad}, "positive number")
            for bad in (0, -1, float("nan"), float("inf"), "3")
        ),
    ],
)
def test_a_wrong_budget_is_refused(budget, message):
    with pytest.raises(ValueError, match=message):
        gr.solve(gr.RandomPolicy(Guess()), Guess, [1], **budget)


@pytest.mark.parametrize(
    ("hook", "replacement", "message"),
    [
        ("episode_cost", gr.Problem.episode_cost, "also needs an episode_cost"),
        ("episode_cost", lambda *_: None, "episode_cost returned None"),
        ("partial_instance", lambda *_: None, "partial_instance returned None"),
    ],
)
def test_a_faulty_hook_is_named(policy, hook, replacement, message):
    with pytest.raises(TypeError, match=message):
        gr.solve(
            policy, type("Faulty", (Mend,), {hook: replacement}), {"bits": [1] * 30}, seconds=50
        )
