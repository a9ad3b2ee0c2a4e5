import dataclasses
import errno
import gc
import itertools
import math
import multiprocessing
import os
import signal
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.data import Bounded

import graphrl as gr
from graphrl.cli.main import main
from graphrl.runs import resuming
from graphrl.runs.checkpoint import capture, weights_of
from graphrl.runs.names import load_algorithm
from graphrl.storage import files
from graphrl.training import tracker
from tests import puzzles
from tests.faulty import train
from tests.puzzles import Aim, OneShot, PickNode
from tests.support import Churn, as_lists


def signal_at(frames, number):
    return lambda done, metrics, policy: os.kill(os.getpid(), number) if done == frames else None


@pytest.mark.parametrize(
    "algorithm",
    [
        gr.PPO,
        *(
            partial(a, prioritized=True, buffer_size=40, warmup_frames=0, updates=2)
            for a in (gr.DQN, gr.QMIX, gr.SAC)
        ),
    ],
)
def test_a_resumed_learner_takes_the_very_same_next_step(algorithm, tmp_path, monkeypatch):
    env, outcomes = gr.vectorize(Churn, 2), []
    batch, start = (
        env.rollout(8, gr.GraphActor(env), break_when_any_done=False),
        tracker.RunTracker.start,
    )
    batch["agents", "state_value"] = torch.zeros(2, 8, 4, 1)
    learners = []
    monkeypatch.setattr(
        tracker.RunTracker, "start", lambda k: learners.append(k.learner) or start(k)
    )
    monkeypatch.setattr(tracker.RunTracker, "result", lambda k: None)
    for resume in (False, True):
        gr.train(
            Churn,
            algorithm(frames_per_batch=32),
            frames=96,
            num_envs=2,
            validations=0,
            out=tmp_path,
            resume=resume,
        )
        learner = learners[-1]
        learner.learn(batch.clone(), 0.5)
        stored = as_lists(learner.buffer[:]) if hasattr(learner, "buffer") else None
        state = {k: v for k, v in capture(learner)[1].items() if not k.startswith("extra")}
        outcomes.append((weights_of(learner) | state, stored))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-5, atol=1e-7)
    assert outcomes[0][1] == outcomes[1][1]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_the_run_goes_on_from_there(number, error, tmp_path):
    before = signal.getsignal(number)
    with pytest.raises(error):
        train(tmp_path, callback=signal_at(384, number))
    assert signal.getsignal(number) == before
    assert gr.load_run(tmp_path, checkpoint="last").frames == 384
    run = train(tmp_path, resume=True)
    assert [frames for frames, _ in run.metrics["seconds"]] == list(range(128, 1025, 128))
    assert run.metrics["train/return"][3][1] > 0.6
    assert gr.load_run(tmp_path).metrics.keys() == run.metrics.keys()


def test_continuous_sac_resumes(tmp_path):
    algorithm = gr.SAC(frames_per_batch=16, warmup_frames=0, updates=1)
    for frames in (16, 32):
        run = gr.train(Aim, algorithm, frames=frames, validations=0, out=tmp_path, resume=True)
    assert [frames for frames, _ in run.metrics["train/alpha"]] == [16, 32]


def test_the_best_weights_follow_the_validation_env(tmp_path):
    train(tmp_path, frames=128, validations=1, validation=PickNode)
    with pytest.raises(ValueError, match="validation_args=custom"):
        train(tmp_path, resume=True)
    assert train(tmp_path, frames=256, resume=True, validation=PickNode).frames == 256


def test_a_full_disk_stops_the_run_and_rows_after_the_checkpoint_are_dropped(tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        train(tmp_path, callback=lambda *_: patch.setattr(files, "save_file", full))
    stopped = gr.load_run(tmp_path, checkpoint="last")
    assert stopped.frames < stopped.metrics["seconds"][-1][0]
    train(tmp_path, resume=True)
    assert [frames for frames, _ in gr.load_run(tmp_path).metrics["seconds"]] == list(
        range(128, 1025, 128)
    )


def test_a_second_trainer_and_other_settings_are_refused(tmp_path):
    def intrude(*_):
        with pytest.raises(BlockingIOError, match="Another trainer"):
            train(tmp_path, overwrite=True)

    train(tmp_path, frames=128, callback=intrude)
    with pytest.raises(ValueError, match="seed=0"):
        train(tmp_path, resume=True, seed=1)
    assert gr.load_run(tmp_path).config["seed"] == 0


def train_until_killed(arguments, whole_files):
    """Save after each batch, and die halfway through the file that follows so many whole ones."""
    written, save_file = itertools.count(), files.save_file

    def save_or_die(tensors, path, metadata):
        if next(written) == whole_files:
            path.write_bytes(b"half")
            signal.raise_signal(signal.SIGKILL)
        save_file(tensors, path, metadata)

    files.save_file, tracker.RunTracker.save_is_due = save_or_die, True
    main(["train", *arguments])


def test_a_killed_run_resumes_with_each_row_once(tmp_path):
    settings = "max_cut frames=192 num_envs=2 validations=0 algorithm.frames_per_batch=32"
    settings += " algorithm.warmup_frames=0 algorithm.updates=1"
    start, resume = [*settings.split(), "--out", str(tmp_path)], ["--resume", str(tmp_path)]
    # It dies in its third last checkpoint, in the best one after that, and as it resumes.
    for arguments, whole_files, saved in [(start, 4, 64), (resume, 2, 96), (resume, 0, 96)]:
        trainer = multiprocessing.Process(target=train_until_killed, args=(arguments, whole_files))
        trainer.start()
        trainer.join()
        assert trainer.exitcode == -signal.SIGKILL
        assert any(tmp_path.glob(".*.tmp"))
        assert gr.load_run(tmp_path, checkpoint="last").frames == saved
    assert main(["train", *resume]) == 0
    assert not any(tmp_path.glob(".*.tmp"))
    run = gr.load_run(tmp_path)
    for name in ("seconds", "train/loss", "train/epsilon"):
        assert [frames for frames, _ in run.metrics[name]] == list(range(32, 193, 32))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extended(gr.PPO):
    bonus: float = 0.5
    schedule: object = math.sqrt


def briefly(env, out, algorithm=None, **options):
    algorithm = algorithm or gr.PPO(frames_per_batch=8)
    settings = {"frames": 8, "num_envs": 2, "validations": 0, "resume": True} | options
    return gr.train(env, algorithm, out=out, **settings)


def test_a_run_is_taken_to_have_had_the_default_of_a_newer_setting(tmp_path):
    briefly(PickNode, tmp_path)
    with pytest.raises(ValueError, match=r"algorithm.bonus=0.5, so it cannot go on with 2"):
        briefly(PickNode, tmp_path, Extended(frames_per_batch=8, bonus=2), frames=16)
    run = briefly(PickNode, tmp_path, Extended(frames_per_batch=8), frames=16)
    assert [frames for frames, _ in run.metrics["seconds"]] == [8, 16]


def test_a_run_resumes_after_its_env_gained_an_argument(tmp_path, monkeypatch):
    briefly(PickNode, tmp_path)
    monkeypatch.setattr(PickNode, "__init__", lambda self, size=3: OneShot.__init__(self))
    with pytest.raises(ValueError, match=r"env_args\.size=3"):
        briefly(partial(PickNode, size=4), tmp_path, frames=16)
    assert briefly(PickNode, tmp_path, frames=16).frames == 16


@pytest.mark.parametrize("name", ["ppo", "mine"])
def test_the_run_of_a_subclass_loads_but_does_not_resume_without_its_code(name, tmp_path):
    algorithm = type("Named", (Extended,), {"name": name})(frames_per_batch=8, memory=True)
    run, loaded = briefly(PickNode, tmp_path, algorithm), gr.load_run(tmp_path)
    torch.testing.assert_close(loaded.policy.state_dict(), run.policy.state_dict())
    assert loaded.config["algorithm"]["bonus"] == 0.5
    with pytest.raises(ValueError, match="subclass of ppo"):
        load_algorithm(loaded.config["algorithm"])


class WithData(PickNode):
    def __init__(self, data=None, size=3):
        super().__init__()


@pytest.mark.filterwarnings("error:.*cannot be compared")
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda row: [Path(str(row))]])
def test_resuming_with_other_data_is_refused(make, tmp_path):
    briefly(partial(WithData, data=make([1, 2])), tmp_path)
    with pytest.raises(ValueError, match=r"another env\.data"):
        briefly(partial(WithData, data=make([1, 3])), tmp_path)
    with pytest.raises(ValueError, match=r"another env\.size"):
        briefly(partial(WithData, data=make([1, 2]), size=4), tmp_path)
    assert briefly(partial(WithData, make([1, 2]), 3), tmp_path, frames=16).frames == 16


@pytest.mark.parametrize("env", [partial(WithData, data=object()), lambda: WithData()])
def test_resuming_warns_of_what_it_cannot_compare(env, tmp_path):
    briefly(env, tmp_path)
    with pytest.warns(UserWarning, match=r"^env(.data)? cannot be compared"):
        briefly(env, tmp_path, frames=16)


def test_resuming_with_other_bounds_is_refused(tmp_path, monkeypatch):
    briefly(Aim, tmp_path)
    monkeypatch.setattr(Aim, "action", Bounded(-2, 2, (1,)))
    with pytest.raises(ValueError, match=r"The run is for another env: .*high=\[1.0\]"):
        briefly(Aim, tmp_path)


def test_a_run_does_not_resume_as_another_subclass(tmp_path):
    first, second = (type(name, (gr.PPO,), {"name": name})(frames_per_batch=16) for name in "ab")
    options = {"frames": 16, "validations": 0, "out": tmp_path, "resume": True}
    gr.train(puzzles.PickNode, first, **options)
    with pytest.raises(ValueError, match=r"algorithm\.name=a"):
        gr.train(puzzles.PickNode, second, **options)


def test_settings_that_a_subclass_would_lose_are_refused():
    class Fast(gr.PPO):
        lr: float = 0.5

    with pytest.raises(TypeError, match=r"sets \['lr'\].*@dataclass"):
        Fast()


def train_briefly(out, frames, **options):
    options |= {"num_envs": 2, "validations": 0, "out": out, "resume": True}
    return gr.train(PickNode, gr.PPO(frames_per_batch=8), frames=frames, **options)


def test_resuming_reads_the_checkpoint_once_and_does_not_keep_it(tmp_path, monkeypatch):
    train_briefly(tmp_path, 8)
    read, checkpoints, kept = resuming.read_checkpoint, [], []

    def noted(path):
        checkpoints.append(weakref.ref(checkpoint := read(path)))
        return checkpoint

    def look(frames, metrics, policy):
        gc.collect()
        kept.extend(checkpoint() for checkpoint in checkpoints)

    monkeypatch.setattr(resuming, "read_checkpoint", noted)
    train_briefly(tmp_path, 16, callback=look)
    assert kept == [None]


def test_what_another_trainer_saved_before_the_lock_is_resumed(tmp_path):
    train_briefly(tmp_path, 8)
    last = resuming.LastCheckpoint(tmp_path)
    train_briefly(tmp_path, 16)
    assert last.take().header["frames"] == 16
