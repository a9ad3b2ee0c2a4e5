"""Slips that would else pass in silence, or get advice that points elsewhere."""

import pytest

import graphrl as gr
from graphrl.runs.config import read_config
from tests.support import PLAIN


class OneStep(gr.GraphEnv, gr.Problem):
    def __init__(self):
        super().__init__(PLAIN, action=gr.SelectNode())
        self.x = 1.0

    def new_episode(self, instance=None):
        pass

    def observe(self):
        return gr.Observation({"x": [self.x], "edge_index": []})

    def act(self, action):
        return gr.Outcome(terminated=True)

    def read_instance(self, path):
        return []

    def current_solution(self, index):
        return []

    def check_solution(self, instance, solution):
        return 0


def test_check_env_refuses_a_reset_that_depends_on_the_episode_before():
    class Remembering(OneStep):
        moved = True

        def new_episode(self):
            self.x, self.moved = float(self.moved), False

        def act(self, action):
            self.moved = True
            return super().act(action)

    with pytest.raises(ValueError, match="depends on the episode before"):
        gr.check_env(Remembering)


def test_check_env_says_early_that_an_episode_is_long(monkeypatch):
    monkeypatch.setattr("graphrl.envs.check._LONG_EPISODE", 3)
    monkeypatch.setattr("graphrl.envs.check._MAX_STEPS", 5)
    monkeypatch.setattr(OneStep, "act", lambda *_: gr.Outcome())
    with pytest.warns(UserWarning, match="Does it end"), pytest.raises(ValueError, match="not end"):
        gr.check_env(OneStep, max_steps=5)


@pytest.mark.parametrize("answer", [True, None])
def test_a_check_that_gives_no_objective_is_refused(answer, monkeypatch):
    monkeypatch.setattr(OneStep, "check_solution", lambda *_: answer)
    with pytest.raises(TypeError, match="must return the solution's objective"):
        gr.solve(gr.RandomPolicy(OneStep()), OneStep, [])


def test_a_fault_of_the_baseline_is_not_taken_for_the_policys(monkeypatch):
    monkeypatch.setattr(OneStep, "baseline_solution", lambda self, instance: [])
    with pytest.raises(TypeError, match=r"baseline_solution\(instance, samples, seed\)"):
        _ = gr.solve(gr.RandomPolicy(OneStep()), OneStep, []).baseline


def test_a_class_in_the_wrong_place_is_named():
    with pytest.raises(TypeError, match="Call it to make one"):
        gr.RandomPolicy(OneStep)
    with pytest.raises(TypeError, match="got the class OneStep"):
        gr.solve(OneStep, gr.RandomPolicy(OneStep()), [])
    with pytest.raises(ValueError, match="YAML file with 'env: place:Place'"):
        read_config("place:Place")


def test_a_count_that_is_no_int_is_named():
    policy = gr.RandomPolicy(OneStep())
    with pytest.raises(ValueError, match=r"episodes must be an int, got 100\.0"):
        gr.evaluate(policy, OneStep, episodes=1e2)
    with pytest.raises(ValueError, match=r"max_steps must be an int, got 100\.0"):
        gr.solve(policy, OneStep, [], beam=2, max_steps=1e2)
