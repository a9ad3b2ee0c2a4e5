"""A private agent learns of other nodes only along the edges that lead to it."""

from functools import partial

import pytest
from mpe2 import simple_spread_v4
from torchrl.data import Categorical

import graphrl as gr
from tests.support import PLAIN


class Cards(gr.GraphEnv):
    """The only edge leads from player 0 to player 1."""

    def __init__(self, private=True):
        players = gr.Agents(Categorical(2), 2, private=private)
        super().__init__(PLAIN, agents=players, max_steps=2)

    def new_episode(self):
        pass

    def act(self, action):
        return gr.Outcome(dict.fromkeys(action, 1.0))

    def observe(self):
        return gr.Observation({"x": self.rng.random(2), "edge_index": [[0], [1]]}, {0: 0, 1: 1})


@pytest.mark.parametrize("private", [True, False])
def test_a_private_agent_learns_nothing_against_an_edge(private, tmp_path):
    env = partial(Cards, private)
    options = {"num_envs": 2, "validations": 0, "out": tmp_path, "resume": True}
    for frames in (8, 16):
        gr.train(env, gr.PPO(frames_per_batch=8), frames=frames, **options)
    for policy in (gr.load_run(tmp_path).policy, gr.GraphActor(env())):
        step = env().reset()
        before = policy.get_dist(step).logits
        step["graph", "x"][1] += 0.5
        after = policy.get_dist(step).logits
        assert before[0].equal(after[0]) == private


def test_pettingzoo_observations_go_only_along_the_edges():
    env = gr.from_pettingzoo(simple_spread_v4.parallel_env(), edges=[("agent_0", "agent_1")])
    policy, step = gr.GraphActor(env), env.reset()
    before = policy.get_dist(step).logits
    step["graph", "x"][1] += 1
    assert (before != policy.get_dist(step).logits).any(1).tolist() == [False, True, False]
