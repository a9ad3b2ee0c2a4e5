"""Entries of ``info`` as extras."""

import numpy as np
import pytest
from gymnasium import spaces

import graphrl as gr
from tests.integrations.scripted import Still, Team, path_of


class Reporting(Still):
    """Gives one of ``infos`` a step, and then ends."""

    def __init__(self, infos):
        seen, space, _ = path_of("none", 1)
        super().__init__(seen, spaces.Discrete(2), space)
        self.infos = infos

    def reset(self, **options):
        self.left = list(self.infos)
        return super().reset(**options)

    def step(self, action):
        info = self.left.pop(0)
        return self.seen, 0.0, not self.left, False, info


class ReportingTeam(Team):
    def step(self, actions):
        infos = {"a": {"queue": 1}, "b": {"queue": 4}, "c": {}, "load": 7}
        return self.see(), self.each(0.0), self.each(True), self.each(False), infos


def extras(make_env):
    return gr.evaluate(gr.RandomPolicy(make_env()), make_env, episodes=2, num_envs=1).extras


def test_the_last_value_of_an_episode_counts_and_is_logged():
    def make_env():
        infos = [{"cost": 3, "won": False}, {"cost": [5.0]}, {"won": True, "other": "text"}]
        return gr.from_gymnasium(Reporting(infos), extras=["cost", "won"])

    assert extras(make_env) == {"cost": [5, 5], "won": [1, 1]}
    run = gr.train(make_env, gr.PPO(frames_per_batch=6), frames=6, num_envs=2, best="-cost")
    assert run.metrics["train/cost"] == run.metrics["validation/cost"] == [(6, 5)]


@pytest.mark.filterwarnings("ignore:No info of the first episode")
def test_an_entry_is_nan_until_the_env_reports_it():
    env = gr.from_gymnasium(Reporting([{}, {"cost": 3}, {"cost": np.nan}]), extras=["cost", "won"])
    steps = env.rollout(3)["next"]
    np.testing.assert_array_equal(steps["cost"].ravel(), [np.nan, 3, 3])
    assert steps["won"].isnan().all()
    gr.check_env(env, episodes=1)


def test_agents_entries_are_averaged():
    found = extras(lambda: gr.from_pettingzoo(ReportingTeam(), [], extras=["queue", "load"]))
    assert found == {"queue": [2.5, 2.5], "load": [7, 7]}


def test_an_entry_that_never_comes_or_is_no_number_is_named():
    with pytest.warns(UserWarning, match=r"had \['cots'\]"):
        extras(lambda: gr.from_gymnasium(Reporting([{"cost": 1}]), extras=["cots"]))
    with pytest.raises(ValueError, match=r"info\['cost'\] must be one number"):
        extras(lambda: gr.from_gymnasium(Reporting([{"cost": "3"}]), extras=["cost"]))
    with pytest.raises(TypeError, match="a list of keys"):
        gr.from_gymnasium(Reporting([]), extras="cost")
