from functools import partial

import pytest
from torchrl.data import Bounded

import graphrl as gr
from tests import puzzles
from tests.puzzles import score

SMALL = {"frames_per_batch": 128, "updates": 8, "warmup_frames": 128, "lr": 0.01, "tau": 0.2}
TEAM = partial(puzzles.Visitors, "team")
STEER = partial(puzzles.Visitors, action=Bounded(-1, 1, (1,)))


@pytest.mark.parametrize(
    ("algorithm", "env", "frames"),
    [
        (gr.DQN, puzzles.PickEdge, 600),
        (gr.DQN, puzzles.PickOrPass, 1200),
        (gr.SAC, puzzles.PickOrPass, 1500),
        (gr.VDN, puzzles.Abstain, 1200),
        (partial(gr.DQN, prioritized=True), puzzles.Patience, 2000),
        (gr.DQN, puzzles.Visitors, 1200),
        (gr.QMIX, TEAM, 1500),
        (partial(gr.QMIX, prioritized=True), puzzles.Whisper, 1500),
        (gr.SAC, puzzles.Visitors, 1500),
        (gr.SAC, puzzles.Levers, 4000),
        (partial(gr.SAC, prioritized=True), STEER, 1500),
    ],
)
def test_each_algorithm_learns(algorithm, env, frames):
    assert score(env, algorithm(**SMALL), frames, num_envs=16) > 0.8
