"""The progress bar, ``best``, ``seconds`` and callbacks."""

import io
import re
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import graphrl as gr
from graphrl.training import keeper
from tests import puzzles
from tests.support import PLAIN

PPO = gr.PPO(frames_per_batch=8, epochs=1)
train = partial(gr.train, num_envs=2, encoder={"hidden": 8, "depth": 1}, validation_episodes=1)


class Scored(gr.GraphEnv):
    """Shows the return and the delay that a test has set."""

    now = (0, 0)

    def __init__(self):
        super().__init__(PLAIN, action=gr.SelectNode(), extras={"delay": 1})

    def new_episode(self):
        pass

    def observe(self):
        return gr.Observation({"x": [1, 2], "edge_index": []}, extras={"delay": Scored.now[1]})

    def act(self, action):
        return gr.Outcome(float(Scored.now[0]), terminated=True)


def scripted_run(**options):
    scores = iter([(1, 5), (4, 6), (2, 9), (3, 2), (0, 4), (0, 4)])
    Scored.now = next(scores)

    def advance(frames, metrics):
        Scored.now = next(scores)

    return train(Scored, PPO, frames=40, validations=5, callback=advance, **options)


@pytest.mark.parametrize(
    ("best", "frames"),
    [("return", 16), ("delay", 24), ("-delay", 32), ("-validation/return", 40)],
)
def test_best_picks_the_checkpoint_in_either_direction(best, frames, tmp_path):
    assert scripted_run(best=best, out=tmp_path).frames == gr.load_run(tmp_path).frames == frames


def test_best_can_be_a_groups_return_and_must_exist(tmp_path):
    assert train(puzzles.Doors, PPO, frames=8, best="scouts/return").frames == 8
    with pytest.raises(ValueError, match="Did you mean 'delay'"):
        train(Scored, PPO, frames=8, best="-dely", out=tmp_path / "run")
    with pytest.raises(ValueError, match="metric of validation"):
        train(Scored, PPO, frames=8, best="-delay", validations=0)
    assert not (tmp_path / "run").exists()


def test_a_run_that_goes_on_with_another_best_scores_its_best_weights_again(tmp_path):
    scripted_run(out=tmp_path)
    Scored.now = (0, 7)  # -7 would lose against the stored return of 4
    assert train(Scored, PPO, frames=48, out=tmp_path, resume=True, best="-delay").frames == 48


def test_seconds_end_a_run_and_set_its_schedules(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(keeper, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def tick(frames, metrics):
        clock.now += 1

    algorithm = gr.DQN(frames_per_batch=8, warmup_frames=0, updates=1, eps_fraction=1, eps_end=0)
    timed = partial(train, puzzles.PickNode, algorithm, validations=2, callback=tick)
    run = timed(seconds=4, out=tmp_path)
    assert [own for _, own in run.metrics["train/epsilon"]] == [1, 1, 0.75, 0.5, 0.25]
    assert [frames for frames, _ in run.metrics["validation/return"]] == [24, 40]
    assert timed(seconds=6, out=tmp_path, resume=True).metrics["seconds"][-1] == (64, 6)
    assert timed(seconds=100, frames=16).metrics["seconds"][-1][0] == 16
    for limits in ({}, {"seconds": 0}, {"seconds": float("nan")}):
        with pytest.raises(ValueError, match="seconds"):
            timed(**limits)


def test_a_callback_sees_the_policy_and_stops_the_run(tmp_path):
    seen = {}

    def stop(frames, metrics, policy=None):
        seen.update({name: own.clone() for name, own in policy.state_dict().items()})
        return frames == 16

    run = train(puzzles.PickNode, PPO, frames=800, validations=1, callback=stop, out=tmp_path)
    assert [frames for frames, _ in run.metrics["validation/return"]] == [16]
    for policy in (run.policy, gr.load_run(tmp_path, checkpoint="last").policy):
        torch.testing.assert_close(policy.state_dict(), seen)
    assert (
        train(puzzles.PickNode, PPO, frames=24, out=tmp_path, resume=True).metrics["seconds"][-1][0]
        == 24
    )


def test_a_callback_of_two_arguments_is_called_so_and_never_stops():
    calls = []
    for callback in (lambda frames, metrics, log=calls: log.append(frames) or True, print):
        assert train(Scored, PPO, frames=16, validations=0, callback=callback).frames == 16
    assert calls == [8, 16]
    with pytest.raises(TypeError, match="callback must take"):
        train(Scored, PPO, frames=8, callback=lambda frames: None)


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_a_terminal_gets_a_bar_with_return_speed_and_time_left(terminal, wanted, monkeypatch):
    screen, Scored.now = io.StringIO(), (7, 0)
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    train(Scored, PPO, frames=16, validations=1, progress=wanted)
    bar = r"100%.*\d\d:\d\d left, [\d,]+ frames/s, return 7, validation 7"
    assert re.search(bar, screen.getvalue()) if terminal and wanted else not screen.getvalue()
