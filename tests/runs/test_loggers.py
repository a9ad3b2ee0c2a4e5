import json

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import graphrl as gr
from tests.puzzles import PickNode


def train(out, logger, frames, **options):
    algorithm = gr.PPO(frames_per_batch=16, epochs=1)
    settings = {"num_envs": 2, "validations": 0, "out": out, "logger": logger} | options
    return gr.train(PickNode, algorithm, frames=frames, **settings)


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    import wandb

    wandb.teardown()  # it keeps the settings of its first run
    yield wandb
    wandb.teardown()


def test_wandb_gets_the_metrics(wandb, tmp_path):
    train(tmp_path / "run", "wandb", 16, validations=1)
    (file,) = tmp_path.rglob("*.wandb")
    assert b"validation/return" in file.read_bytes()


def test_wandb_keeps_the_config_and_goes_on_with_its_run_until_it_is_replaced(wandb, tmp_path):
    ids, configs = [], []

    def note(frames, metrics, policy):
        ids.append(wandb.run.id)
        configs.append(json.loads(json.dumps(wandb.run.config.as_dict())))

    run = train(tmp_path / "run", "wandb", 16, callback=note)
    assert configs[0]["env"] == "tests.puzzles:PickNode"
    assert configs[0] == run.config
    train(tmp_path / "run", "wandb", 32, callback=note, resume=True)
    train(tmp_path / "run", "wandb", 16, callback=note, overwrite=True)
    assert ids[0] == ids[1] != ids[2]


def test_tensorboard_gets_the_metrics(tmp_path):
    run = train(tmp_path, "tensorboard", 32)
    (file,) = tmp_path.rglob("events.out.*")
    events = event_accumulator.EventAccumulator(str(file)).Reload().Scalars("train/return")
    assert [(event.step, event.value) for event in events] == run.metrics["train/return"]


def test_tensorboard_has_each_row_once_after_a_crash_and_a_new_name(tmp_path, monkeypatch):
    monkeypatch.setattr("graphrl.training.tracker.SECONDS_BETWEEN_SAVES", float("inf"))

    def crash(frames, metrics, policy):
        (file,) = tmp_path.rglob("events.out.*")
        written = event_accumulator.EventAccumulator(str(file)).Reload().Scalars("seconds")
        assert written[-1].step == frames  # so a kill would lose none
        if frames == 48:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "old", "tensorboard", 64, callback=crash)
    out = (tmp_path / "old").rename(tmp_path / "new")
    assert gr.load_run(out, checkpoint="last").frames == 16
    train(out, "tensorboard", 32, resume=True)
    (folder,) = {file.parent for file in out.rglob("events.out.*")}
    rows = plugin_event_accumulator.EventAccumulator(str(folder)).Reload().Tensors("seconds")
    assert [row.step for row in rows] == [16, 32]
