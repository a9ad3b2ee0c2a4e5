import json
from pathlib import Path

import psutil
import pytest
import torch

import graphrl as gr
from graphrl.cli.main import main
from graphrl.data.layout import Layout
from graphrl.integrations.flower.client import (
    ArrayRecord,
    ConfigRecord,
    MetricRecord,
    RecordDict,
    train_round,
)
from graphrl.integrations.flower.server import average
from graphrl.tasks import Swarm
from graphrl.training.state import weights_of
from tests import puzzles


def answer(frames, **weights):
    arrays = ArrayRecord({name: torch.tensor(value) for name, value in weights.items()})
    return RecordDict({"arrays": arrays, "metrics": MetricRecord({"frames": frames})})


def test_weights_are_averaged_by_frames_and_keep_their_form():
    mean = average([answer(100, w=[1.0], n=3), answer(300, w=[3.0], n=7)])
    torch.testing.assert_close(mean, {"w": torch.tensor([2.5]), "n": torch.tensor(6)})
    with pytest.raises(ValueError, match="'v' is missing"):
        average([answer(1, w=[1.0]), answer(1, v=[1.0])])
    with pytest.raises(ValueError, match=r"'w' is \[1\] on one side and \[2\]"):
        average([answer(1, w=[1.0]), answer(1, w=[1.0, 2.0])])


def test_what_leaves_a_client_has_one_form_for_any_graphs_and_agent_counts():
    layout = Layout.of(Swarm())
    weights = weights_of(
        gr.SAC()._learner(layout, lambda: gr.GraphEncoder(layout.spec), torch.device("cpu"))
    )
    algorithm = {
        "name": "sac",
        "frames_per_batch": 8,
        "warmup_frames": 0,
        "updates": 1,
        "minibatch_size": 4,
    }
    order = {"algorithm": algorithm, "encoder": {}, "seed": 0, "frames": 8, "progress": [0, 1]}
    request = RecordDict(
        {"arrays": ArrayRecord(weights), "config": ConfigRecord({"order": json.dumps(order)})}
    )
    for robots in (2, 7):
        own, state = (
            {"env": "graphrl.tasks:Swarm", "env_args": {"robots": robots}, "num_envs": 2},
            RecordDict(),
        )
        sent = [train_round(own, request, state) for _ in range(2)][-1]
        assert set(sent) == {"arrays", "metrics"}
        assert set(sent["metrics"]) <= {"frames", "return", "length"}
        assert {n: a.shape for n, a in sent["arrays"].items()} == {
            n: w.shape for n, w in weights.items()
        }
        assert json.loads(state["header"]["json"])["storage"]["columns"]["count"] == 16


def test_one_command_runs_a_server_and_two_clients_that_learn(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    (tmp_path / "c.yaml").write_text(
        "env: tests.faulty:Located\nframes: 2048\nvalidations: 1\nencoder: {hidden: 16, depth: 1}\n"
        "algorithm: {frames_per_batch: 128, minibatch_size: 64, lr: 0.01}\n"
    )
    clients = [f"--client=env_args.notes={tmp_path / name}" for name in "ab"]
    before = set(psutil.Process().children(recursive=True))
    assert (
        main(
            [
                "federate",
                str(tmp_path / "c.yaml"),
                *clients,
                "--rounds=2",
                f"--out={tmp_path / 'run'}",
            ]
        )
        == 0
    )
    assert set(psutil.Process().children(recursive=True)) <= before
    assert (tmp_path / "a").read_text() != (tmp_path / "b").read_text()
    run = gr.load_run(tmp_path / "run")
    assert [frames for frames, _ in run.metrics["seconds"]] == [1024, 2048]
    assert gr.evaluate(run.policy, puzzles.PickNode).mean_return > 0.9
