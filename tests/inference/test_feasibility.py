"""A search returns nothing infeasible, and nothing worse than what it was given."""

import math
from functools import partial

import networkx as nx
import pytest

import graphrl as gr
from graphrl.tasks import VertexCover
from tests.support import PLAIN


class Plans(gr.GraphEnv, gr.Problem):
    """An instance lists the costs of some plans. One below 0 is not feasible."""

    def __init__(self):
        super().__init__(PLAIN, action=gr.SelectNode())

    def new_episode(self, instance=(1, 2)):
        self.costs, self.plan = instance, [None]

    def observe(self):
        return gr.Observation({"x": [0.0] * len(self.costs), "edge_index": []})

    def act(self, row):
        self.plan[0] = row
        return gr.Outcome(self.reward(self.costs[row]), terminated=True)

    def reward(self, cost):
        return -cost

    def read_instance(self, path):
        raise NotImplementedError

    def current_solution(self, index):
        return self.plan

    def check_solution(self, instance, solution):
        if instance[solution[0]] < 0:
            raise ValueError("Too many trucks.")
        return instance[solution[0]]


class WithRule(Plans):
    def baseline_solution(self, instance, samples, seed):
        return [len(instance) - 1]


def first(steps):
    return steps.set("action", steps["done"][..., 0].long() * 0)


RANDOM = gr.RandomPolicy(Plans())
BUDGETS = [{"samples": 40}, {"seconds": 0.2}, {"beam": 3}]


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_baseline_goes_in_unless_it_is_left_out(budget):
    found = gr.solve(first, WithRule, [5, 3, 4], **budget)
    assert (found.objective, found.source, found.used_baseline) == (4, "baseline", True)
    assert (found.actions, found.episode_return) == ([], None)
    alone = gr.solve(first, WithRule, [5, 3, 4], baseline=False, **budget)
    assert (alone.objective, alone.source, alone.used_baseline, alone.baseline) == (
        5,
        "greedy",
        False,
        4,
    )


def test_without_a_budget_the_figure_is_the_policys_own():
    found = gr.solve(first, WithRule, [5, 3, 4])
    assert (found.objective, found.used_baseline) == (5, False)


@pytest.mark.parametrize(
    ("reward", "best"),
    [(lambda c: -c, 3), (lambda c: c, 9), (lambda c: 10 - c, 3), (lambda c: c - 10, 9)],
)
@pytest.mark.parametrize("start", [[1], [2]])
def test_the_episodes_show_which_way_the_objective_goes(reward, best, start):
    """With 10 - cost, the greedy episode's return equals its objective, and misleads."""
    env = type("Shaped", (Plans,), {"reward": staticmethod(reward)})
    found = gr.solve(first, env, [5, 3, 9], start=start)
    assert found.objective == (best if best == [5, 3, 9][start[0]] else 5)


def test_a_declared_direction_counts_for_more_than_the_rewards():
    env = type("Most", (Plans,), {"minimize": False})
    assert gr.solve(RANDOM, env, [5, 3, 9], samples=40).objective == 9


def test_a_start_that_cannot_be_used_is_refused():
    with pytest.raises(ValueError, match=r"(?s)Too many trucks.*passed as start"):
        gr.solve(first, Plans, [1, -1], start=[1])
    with pytest.raises(TypeError, match="checks none"):
        gr.solve(first, Visit, "any", start=[1])


@pytest.mark.filterwarnings("ignore:The baseline's solution is not feasible")
@pytest.mark.parametrize("budget", BUDGETS)
def test_an_infeasible_episode_or_baseline_neither_wins_nor_hides_the_others(budget):
    found = gr.solve(
        RANDOM, WithRule, [-1, 3, 2, -5], **budget | {"beam": 4} if "beam" in budget else budget
    )
    assert (found.objective, found.used_baseline, found.baseline) == (2, False, None)
    with pytest.raises(ValueError, match=r"None of .* was feasible.* Too many trucks"):
        gr.solve(RANDOM, Plans, [-1, -2], **budget)


@pytest.mark.parametrize("hook", ["episode_cost", "check_solution"])
@pytest.mark.parametrize("seed", range(3))
def test_nan_never_wins(hook, seed):
    env = type("Unsure", (Plans,), {hook: lambda self, *_: [math.nan, 1.0][self.plan[0]]})
    if hook == "check_solution":
        env.check_solution = lambda self, instance, solution: [math.nan, 1.0][solution[0]]
    assert gr.solve(RANDOM, env, [1, 2], samples=16, seed=seed).actions == [1]


class Visit(gr.GraphEnv):
    """Two stops cost 5 each, and waiting in row 0 costs 1."""

    def __init__(self, max_steps=4):
        super().__init__(PLAIN, action=gr.SelectNode(), max_steps=max_steps)

    def new_episode(self, instance=None):
        self.left = 2

    def observe(self):
        return gr.Observation({"x": [0.0] * (1 + self.left), "edge_index": []})

    def act(self, row):
        self.left -= bool(row)
        return gr.Outcome(-5 if row else -1, terminated=not self.left)


@pytest.mark.parametrize(("env", "limit"), [(Visit, None), (partial(Visit, None), 4)])
def test_an_episode_that_was_cut_off_never_wins(env, limit):
    assert gr.solve(RANDOM, env, "any", samples=200, max_steps=limit).episode_return == -10
    with pytest.raises(ValueError, match=r"None of 3 tries.*step limit"):
        gr.solve(first, env, "any", samples=2, max_steps=limit)


def test_a_local_search_that_ends_by_its_step_limit_counts_if_its_solution_is_checked():
    class Endless(Plans):
        def act(self, row):
            return gr.Outcome(super().act(row).reward, truncated=True)

    assert gr.solve(RANDOM, Endless, [5, -1, 3], samples=40).objective == 3


def test_a_later_episode_cannot_write_into_the_best_solution():
    class Reusing(Plans):
        def new_episode(self, instance):
            self.costs, self.plan = instance, getattr(self, "plan", [None])

    assert gr.solve(RANDOM, Reusing, range(1, 30), samples=400).solution == [0]


def test_isolated_nodes_count_in_the_size_of_an_episode():
    graph = nx.empty_graph(1000)
    graph.add_edge(0, 1)
    assert VertexCover().instance_size(graph) == 1000


def test_evaluate_reports_the_objective_of_the_feasible_solutions():
    result = gr.evaluate(first, Plans, instances=[[3, 1], [-1, 1], [5, 1]], num_envs=2)
    assert result.extras["feasible"] == [1, 0, 1]
    assert result.means()["objective"] == 4
    with pytest.raises(ValueError, match=r"None of 1 episodes.*Too many trucks"):
        gr.evaluate(first, Plans, instances=[[-1]])


def test_validation_can_go_by_the_objective_and_survives_infeasible_episodes():
    settings = {"frames": 8, "validations": 1, "best": "-objective", "instances": [[1, 1]]}
    train = partial(gr.train, Plans, gr.PPO(frames_per_batch=8), **settings)
    assert train(validation_instances=[[7], [9]]).metrics["validation/objective"] == [(16, 8)]
    assert train(validation_instances=[[-1]]).metrics["validation/feasible"] == [(16, 0)]


def test_check_env_checks_solutions_and_the_baseline():
    env = WithRule()
    gr.check_env(env, instances=[[1, 2]])
    assert len(env.reset()["graph", "x"]) == 2
    gr.check_env(VertexCover, instances=[nx.petersen_graph()], episodes=1)
    with pytest.raises(ValueError, match=r"None of 3 random episodes.*Too many trucks"):
        gr.check_env(Plans, instances=[[-1, -2]])
    with pytest.raises(ValueError, match="baseline_solution is not feasible"):
        gr.check_env(WithRule, instances=[[1] * 20 + [-1]])


def test_hooks_that_fail_on_an_unfinished_episode_make_it_infeasible():
    class Unfinished(Plans):
        def act(self, row):
            return super().act(row) if self.costs[0] else gr.Outcome(truncated=True)

    assert gr.evaluate(first, Unfinished, instances=[[0], [4]]).extras["feasible"] == [0, 1]
