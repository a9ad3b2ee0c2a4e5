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
    for module in ("solving", "loop"):
        monkeypatch.setattr(f"graphrl.inference.search.{module}.time", clock)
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


def test_each_round_has_as_many_episodes_as_can_end_in_time(clock):
    sizes = []

    def slow(steps):
        clock.now += 1 + len(steps)
        sizes.append(len(steps))
        return steps.set("action", torch.full(steps.shape, int(len(steps) > 1)))

    assert gr.solve(slow, Guess, [1] * 100, seconds=1500).episode_return == 100
    # The greedy episode takes 200. Then 0.8 * 1300 allows 4 more beside one, at 200 each.
    # They took 100 each, so 0.8 * 700 allows 3 more.
    assert sizes[:300] == [1] * 100 + [5] * 100 + [4] * 100


class Bits(Guess, gr.Problem):
    """A part is one bit. The objective is the number of wrong guesses."""

    minimize, checked_sizes = True, []

    def new_episode(self, instance=None):
        self.bits, self.guesses = [bit for _, bit in instance], []

    def read_instance(self, path):
        raise NotImplementedError

    def current_solution(self, index):
        return self.guesses

    def check_solution(self, instance, solution):
        self.checked_sizes.append(len(instance))
        return sum(bit != guess for (_, bit), guess in zip(instance, solution, strict=True))

    def cut_part(self, instance, solution, rng):
        place = rng.integers(len(instance))
        return [instance[place]], [solution[place]]

    def paste_part(self, instance, solution, part, part_solution):
        solution[part[0][0]] = part_solution[0]
        return solution


def test_the_gains_of_all_parts_in_a_batch_add_up_and_most_parts_never_touch_the_whole(policy):
    Bits.checked_sizes.clear()
    found = gr.solve(policy, Bits, list(enumerate([1] * 100)), seconds=160)
    assert (found.objective, found.source) == (0, "rebuild")  # 100 gains in 60 steps
    assert Bits.checked_sizes.count(100) < Bits.checked_sizes.count(1) / 10


def test_a_worse_solution_is_accepted_to_leave_a_local_optimum(policy):
    class Trap(Mend):
        """From all zeros, each single change is worse: that of the first bit by little."""

        def check_solution(self, instance, solution):
            return {(0, 0): 10, (1, 0): 11, (1, 1): 0}.get(tuple(solution[:2]), 50) + 50 * sum(
                solution[2:]
            )

    found = gr.solve(policy, Trap, {"bits": [0] * 30}, seconds=90)
    assert (found.objective, found.solution[:3]) == (0, [1, 1, 0])


def test_the_time_goes_to_the_way_that_gains(policy, clock):
    class Improving(Mend):
        gains, calls = True, 0

        def improve_solution(self, instance, solution, rng):
            clock.now += 1
            Improving.calls += 1
            if self.gains and 0 in solution:
                solution[solution.index(0)] = 1
            return solution

    assert gr.solve(policy, Improving, {"bits": [1] * 30}, seconds=60).objective == 0
    assert Improving.calls == 30
    Improving.gains, Improving.calls, clock.now = False, 0, 0
    assert gr.solve(policy, Improving, {"bits": [1] * 30}, seconds=200).objective == 0
    assert Improving.calls < 20


def test_an_infeasible_improvement_is_dropped_with_a_warning(policy):
    broken = type("Broken", (Bits,), {"improve_solution": lambda *_: []})
    with pytest.warns(UserWarning, match="improve_solution gave an infeasible solution"):
        assert gr.solve(policy, broken, list(enumerate([1] * 4)), seconds=12).objective == 0


def test_ctrl_c_returns_the_best_so_far(policy, clock):
    def impatient(steps):
        if clock.now == 40:
            raise KeyboardInterrupt
        return policy(steps)

    found = gr.solve(impatient, Mend, {"bits": [1] * 30}, seconds=1000)
    assert found.interrupted
    assert 0 < found.objective == found.solution.count(0) < 30
    with pytest.raises(KeyboardInterrupt):  # there is nothing to return yet
        gr.solve(impatient, Mend, {"bits": [1] * 30}, seconds=1000)


def test_a_terminal_shows_the_best_so_far(policy, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ticks = iter(range(10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: next(ticks))
    gr.solve(policy, Mend, {"bits": [1] * 30}, seconds=130)
    assert "best 0" in capsys.readouterr().err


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
        ("episode_cost", gr.Problem.episode_cost, "attribute minimize"),
        ("episode_cost", lambda *_: None, "episode_cost returned None"),
        ("partial_instance", lambda *_: None, "partial_instance returned None"),
    ],
)
def test_a_faulty_hook_is_named(policy, hook, replacement, message):
    with pytest.raises(TypeError, match=message):
        gr.solve(
            policy, type("Faulty", (Mend,), {hook: replacement}), {"bits": [1] * 30}, seconds=50
        )


def test_parts_are_rebuilt_from_a_start_though_each_episode_ends_by_its_limit(policy):
    class Limited(Bits):
        def act(self, action):
            return gr.Outcome(truncated=super().act(action).terminated)

    start = [1] * 50 + [0] * 50
    assert (
        gr.solve(policy, Limited, list(enumerate([1] * 100)), seconds=160, start=start).objective
        == 0
    )


def sorting_check(self, instance, solution):
    objective = Bits.check_solution(self, instance, solution)
    solution.sort(reverse=True)
    return objective


def sorting_baseline(self, instance, samples, seed):
    instance.sort(key=lambda pair: -pair[1])
    return [bit for _, bit in instance]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"check_solution": sorting_check}, "checked again it has 2"),
        ({"baseline_solution": sorting_baseline}, "may change the instance"),
        ({"check_solution": lambda *_: (True, 3)}, r"It returned \(True, 3\)"),
        ({"cut_part": lambda *_: None}, "must return a part and its solution"),
        ({"cut_part": gr.Problem.cut_part}, "paste_part, but no cut_part"),
        ({"minimize": "max"}, "minimize must be True or False"),
    ],
)
def test_a_slip_in_a_hook_gives_no_wrong_result(policy, hooks, message):
    with pytest.raises(TypeError, match=message):
        gr.solve(
            policy,
            type("Slip", (Bits,), hooks),
            [(0, 0), (1, 1)],
            seconds=9,
            start=[0, 1] if "check_solution" in hooks else None,
        )


def test_a_solution_is_not_taken_for_the_baseline_flag(policy):
    with pytest.raises(TypeError, match="Pass a solution as start"):
        gr.solve(policy, Bits, [(0, 1)], baseline=[1])


def test_parts_that_never_fit_are_reported(policy):
    env = type("Misfit", (Bits,), {"paste_part": lambda *_: None})
    with pytest.warns(UserWarning, match="paste_part has given no feasible solution"):
        gr.solve(policy, env, list(enumerate([1] * 20)), seconds=60)


def test_ctrl_c_counts_while_something_is_deleted(policy, clock):
    class Doomed:
        def __del__(self):
            raise KeyboardInterrupt

    def dropping(steps):
        if clock.now == 6:
            Doomed()
        return policy(steps)

    assert gr.solve(dropping, Guess, [1] * 4, seconds=1000).interrupted
    assert clock.now == 7
