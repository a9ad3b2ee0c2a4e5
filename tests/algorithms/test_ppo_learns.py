from functools import partial
from itertools import accumulate

import pytest

import graphrl as gr
from tests import puzzles
from tests.puzzles import score


def ppo(**changes):
    return gr.PPO(**{"frames_per_batch": 256, "minibatch_size": 128, "lr": 0.01} | changes)


@pytest.mark.parametrize(
    ("env", "frames"),
    [
        (puzzles.PickEdge, 1000),
        (puzzles.PickOrPass, 3000),
        (puzzles.Pair, 2000),
        (puzzles.Echo, 2000),
        (puzzles.Vote, 4000),
        (puzzles.Paint, 1500),
        (puzzles.Mixed, 5000),
        (puzzles.Patience, 2500),
        (partial(puzzles.Visitors, "team"), 2000),
    ],
)
def test_each_kind_of_action_is_learned(env, frames):
    assert score(env, ppo(), frames) > 0.85


def test_a_value_with_one_bound_is_learned():
    # At this rate, about one seed in ten gets stuck. So two of three must do.
    learned = (score(puzzles.Supply, ppo(), 5000, seed=seed) > 0.85 for seed in range(3))
    assert 2 in accumulate(learned)


def test_a_continuous_value_for_each_edge_is_learned():
    assert score(puzzles.Toll, ppo(lr=0.005), 5000) > 0.85


def test_independent_parts_cannot_choose_a_pair_of_nodes_that_look_alike():
    assert score(partial(puzzles.Pair, after=False), ppo(), 2000) < 0.3


def test_a_max_grad_norm_of_0_turns_clipping_off():
    assert score(puzzles.PickNode, ppo(max_grad_norm=0), 1000) > 0.85


def test_independent_critics_learn_through_births_and_deaths():
    algorithm = ppo(centralized=False, shared_critic=False)
    assert score(puzzles.Visitors, algorithm, 2000) > 0.95


def test_unlike_groups_learn_with_an_encoder_each():
    assert score(puzzles.Doors, ppo(shared_groups=False), 3000) > 0.85


def test_a_neighbours_signal_is_learned_only_with_edges():
    assert score(puzzles.Whisper, ppo(), 1500) > 0.95
    local = {"hidden": 16, "depth": 1, "whole": None, "derived": []}  # a mean would give a hint
    assert score(partial(puzzles.Whisper, edges=False), ppo(), 1500, encoder=local) < 0.15


def test_a_cue_is_recalled_only_with_memory():
    assert score(puzzles.Recall, ppo(memory=True, frames_per_batch=384), 5000) > 0.95
    assert score(puzzles.Recall, ppo(), 2000) < 0.2
