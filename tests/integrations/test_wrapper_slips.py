"""Slips in a hand-written PettingZoo wrapper."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import graphrl as gr
from tests.integrations.scripted import Team
from tests.support import PLAIN


def stepping(place, value):
    """A team whose step() has ``value`` at that place of its result."""

    class Slipping(Team):
        def step(self, actions):
            result = list(super().step(actions))
            result[place] = value
            return tuple(result)

    return gr.from_pettingzoo(Slipping(), edges=[])


@pytest.mark.parametrize(
    ("place", "value", "what"),
    [
        (1, {0: 1.0}, "a reward"),
        (3, {0: True}, "a truncation"),
        (4, {0: {"action_mask": [1, 0, 0]}}, "an action mask"),
    ],
)
def test_what_comes_under_an_unknown_name_is_refused(place, value, what):
    with pytest.raises(ValueError, match=f"gave {what} for 0"):
        stepping(place, value).rollout(1)


@pytest.mark.parametrize(("place", "name"), [(1, "rewards"), (2, "terminations")])
def test_a_list_in_place_of_a_dict_is_named(place, name):
    with pytest.raises(ValueError, match=f"its {name} as a dict by agent"):
        stepping(place, [0, 0, 0]).rollout(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": "full"}, "permutations"),
        ({"spec": PLAIN, "graph": dict}, "needs spec= and node="),
        ({"spec": PLAIN, "graph": dict, "node": max, "state": True}, "does not go with .* state="),
        ({"edges": [], "mask": lambda seen, info: None}, r"mask=.*\(agent, observation, info\)"),
        ({"edges": lambda: []}, r"edges=.*\(observations\)"),
        ({"spec": PLAIN, "graph": dict, "node": lambda agent: 0}, r"node=.*\(agent, observation\)"),
        ({"spec": PLAIN, "graph": {}, "node": max}, "graph=.* not a callable"),
    ],
)
def test_the_wrong_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gr.from_pettingzoo(Team(), **options)


class Pair(gym.Env):
    """Each of two agents earns its action, once."""

    observation_space = spaces.Tuple([spaces.Box(0, 1, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)
    seen = (np.zeros(1, np.float32),) * 2

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, [float(own) for own in action], True, False, {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": lambda seen: None}, r"mask=.*\(observation, info\)"),
        ({"mask": [1, 0, 1]}, "mask=.* not a callable"),
        ({"edges": "all", "mask": lambda seen, info: None}, r"\(agent, observation, info\)"),
        ({"spec": PLAIN, "graph": lambda seen, info: {}}, r"graph=.*\(observation\)"),
        ({"action": gr.SelectNode(), "env_action": lambda node: 0}, r"\(action, observation\)"),
    ],
)
def test_a_function_with_the_wrong_parameters_is_told_the_right_ones(options, message):
    with pytest.raises(TypeError, match=message):
        gr.from_gymnasium(Pair(), **options)


def test_a_gymnasium_env_with_two_agents_is_told_to_give_edges():
    with pytest.raises(ValueError, match="Pass edges='all'"):
        gr.check_env(gr.from_gymnasium(Pair()))
    steps = gr.from_gymnasium(Pair(), edges="all").rollout(5)
    assert (
        steps["next", "agents", "reward"].view(1, 2).tolist() == steps["agents", "action"].tolist()
    )
