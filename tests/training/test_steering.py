"""The progress bar, ``best``, ``seconds`` and callbacks."""

import inspect
import io
import pydoc
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphrl as gr
from graphrl.errors import NotLearnedWarning
from graphrl.runs.train_config import KEYWORDS
from graphrl.training import tracker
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

    def advance(frames, metrics, policy):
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
    monkeypatch.setattr(tracker, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def tick(frames, metrics, policy):
        clock.now += 1

    algorithm = gr.DQN(frames_per_batch=8, warmup_frames=0, updates=1, eps_fraction=1, eps_end=0)
    timed = partial(train, puzzles.PickNode, algorithm, validations=2, callback=tick)
    run = timed(seconds=4, out=tmp_path)
    assert [own for _, own in run.metrics["train/epsilon"]] == [1, 1, 0.75, 0.5, 0.25]
    assert [frames for frames, _ in run.metrics["validation/return"]] == [24, 40]
    assert timed(seconds=6, out=tmp_path, resume=True).metrics["seconds"][-1] == (64, 6)
    assert timed(seconds=100, frames=16).metrics["seconds"][-1][0] == 16
    for limits in ({"seconds": 0}, {"seconds": float("nan")}):
        with pytest.raises(ValueError, match="seconds"):
            timed(**limits)


def test_a_callback_sees_the_policy_and_stops_the_run(tmp_path):
    seen = {}

    def stop(frames, metrics, policy):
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


def test_a_callback_that_returns_nothing_does_not_stop_the_run():
    assert train(Scored, PPO, frames=16, validations=0, callback=print).frames == 16


def never_made():
    raise AssertionError("The call should have been refused before this.")


def test_a_callback_of_two_parameters_is_refused_before_any_work():
    with pytest.raises(TypeError, match=r"\(frames, metrics, policy\): too many"):
        train(never_made, PPO, frames=8, callback=lambda frames, metrics: None)


def test_a_misspelt_setting_is_refused_with_the_right_name():
    with pytest.raises(ValueError, match=r"Unknown setting 'worker'\. Did you mean 'workers'"):
        train(never_made, PPO, frames=8, worker=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patience", "3"),
        ("seed", None),
        ("learners", "2"),
        ("best", 1),
        ("checks", "no"),
        ("normalize", "no"),
        ("overwrite", "no"),
        ("logger", "tb"),
        ("backend", "dask"),
    ],
)
def test_a_setting_of_another_type_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        train(never_made, PPO, frames=8, **{name: value})


def test_numpy_numbers_and_whole_floats_are_stored_as_plain_settings(tmp_path):
    train(Scored, PPO, frames=8.0, seed=np.int64(3), validations=0, out=tmp_path)
    config = gr.load_run(tmp_path).config
    assert repr([config["frames"], config["seed"]]) == "[8, 3]"


def test_help_shows_each_setting_with_its_type_default_and_description():
    shown = pydoc.render_doc(gr.train, renderer=pydoc.plaintext)
    assert "num_envs: 'int' = 16" in shown
    assert "    num_envs: how many envs collect, over all workers. Left out," in shown
    described = re.findall(r"^    (\w+): \S", gr.train.__doc__, re.M)
    assert described == list(inspect.signature(gr.train).parameters)
    assert described == ["env", "algorithm", *KEYWORDS]


@pytest.mark.parametrize(("validation", "count"), [(None, 3), (Scored, 4)])
def test_all_checks_share_one_sample_env(validation, count, monkeypatch):
    made, init = [], Scored.__init__
    monkeypatch.setattr(Scored, "__init__", lambda env: made.append(env) or init(env))
    monkeypatch.setattr(
        "graphrl.training.validation.play_episodes", lambda *_, **__: (gr.Evaluation([0]), [])
    )
    algorithm = gr.REINFORCE(frames_per_batch=2, samples=2)
    train(Scored, algorithm, frames=2, best="-delay", validation=validation)
    assert len(made) == count  # one is for the glance that chooses the sizes


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_a_terminal_gets_a_bar_with_return_speed_and_time_left(terminal, wanted, monkeypatch):
    screen, Scored.now = io.StringIO(), (7, 0)
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    train(Scored, PPO, frames=16, validations=1, progress=wanted)
    bar = r"100%.*\d\d:\d\d left, [\d,]+ frames/s, return 7, validation 7"
    assert re.search(bar, screen.getvalue()) if terminal and wanted else not screen.getvalue()


def test_the_warning_that_nothing_was_learned_points_at_the_call():
    with pytest.warns(NotLearnedWarning) as caught:
        train(Scored, PPO, frames=8)
    assert caught.pop(NotLearnedWarning).filename == __file__
