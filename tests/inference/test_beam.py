"""``gr.solve(beam=...)``, against all sequences of actions."""

import threading
from functools import partial
from itertools import permutations

import networkx as nx
import pytest
import torch
from torchrl.data import Bounded, Categorical
from torchrl.envs import InitTracker

import graphrl as gr
from graphrl.tasks import VertexCover
from tests.inference.test_solving import VALUES, Take, Teams, replay, wrapped
from tests.support import PLAIN, randomize


class Noted(Take):
    ended = []

    def act(self, action):
        outcome = super().act(action)
        if outcome.terminated:
            self.ended.append(tuple(self.taken))
        return outcome


POLICIES = [
    gr.RandomPolicy,
    gr.GraphActor,
    partial(gr.GraphActor, memory=True),
    lambda env: gr.GraphQ(env).policy(),
]


@pytest.mark.parametrize("make_policy", POLICIES)
def test_a_wide_beam_plays_every_sequence(make_policy):
    Noted.ended.clear()
    found = gr.solve(make_policy(Take()), partial(Noted, 3), VALUES, beam=24)
    assert set(Noted.ended) == set(permutations(VALUES, 3))
    assert sum(replay(Take(3), VALUES, found.actions)) == found.episode_return == 19


@pytest.mark.parametrize("memory", [False, True])
def test_a_narrow_beam_keeps_the_likeliest_sequences(memory):
    torch.manual_seed(0)
    actor = randomize(gr.GraphActor(Take(), memory=memory))

    def log_probs(rows):
        """Those of one sequence's steps, from a loss's view of its rollout."""
        env = gr.vectorize(Take, 1, instances=[VALUES])
        env, chosen = env.append_transform(InitTracker()), iter(rows)
        steps = env.rollout(2, lambda td: actor(td).set("action", torch.tensor([next(chosen)])))
        return actor.get_dist(steps).log_prob(steps["action"])[0].tolist()

    scores = {(a, b): log_probs([a, b]) for a in range(4) for b in range(3)}
    firsts = sorted(range(4), key=lambda a: -scores[a, 0][0])[:2]
    kept = sorted((s for s in scores if s[0] in firsts), key=lambda s: -sum(scores[s]))[:2]
    Noted.ended.clear()
    gr.solve(actor, Noted, VALUES, beam=2)
    assert set(Noted.ended[1:]) == {tuple(replay(Take(), VALUES, rows)) for rows in kept}


class Parts(gr.GraphEnv):
    def __init__(self, action):
        super().__init__(PLAIN, action=action)

    def new_episode(self, instance=None):
        self.time = 0

    def observe(self):
        return gr.Observation({"x": [0.0, 1.0], "edge_index": []})

    def act(self, action):
        self.time += 1
        values = action.values() if isinstance(action, dict) else action
        return gr.Outcome(sum(map(float, values)), terminated=self.time == 2)


@pytest.mark.parametrize(
    ("action", "least"),
    [
        ({"node": gr.SelectNode(), "flag": Categorical(2)}, 4),
        (gr.PerNode(Categorical(2)), 4),
        (Bounded(0, 1, (1,)), 1.2),
    ],
)
def test_other_actions_are_drawn(action, least):
    env = partial(Parts, action)
    found = gr.solve(gr.GraphActor(env()), env, "any", beam=16)
    assert sum(replay(env(), "any", found.actions)) == pytest.approx(found.episode_return)
    assert found.episode_return >= least


def test_groups_keep_their_returns_through_the_copies():
    found = gr.solve(gr.RandomPolicy(Teams()), Teams, VALUES, beam=8)
    rewards = replay(Teams(), VALUES, found.actions)
    assert found.episode_return == sum(sum(own["red"].values()) + own["blue"] for own in rewards)


class Locked(Take):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("env", "instance", "message"),
    [
        (VertexCover, nx.path_graph(3), "needs a GraphEnv"),
        (wrapped, VALUES, "without transforms"),
        (Locked, VALUES, "deepcopy failed.*lock"),
    ],
)
def test_an_env_that_cannot_be_copied_is_refused(env, instance, message):
    with pytest.raises(TypeError, match=message):
        gr.solve(gr.RandomPolicy(env()), env, instance, beam=2)


def test_a_beam_ends_though_it_could_always_go_on():
    class Dawdling(Parts, gr.Problem):
        read_instance, current_solution = None, lambda self, index: self.time
        check_solution, minimize = lambda self, instance, time: time, True

        def act(self, stops):
            self.time += 1
            return gr.Outcome(terminated=bool(stops))

    env = partial(Dawdling, Categorical(2))
    assert gr.solve(gr.RandomPolicy(env()), env, ["any"], beam=2).objective == 1
