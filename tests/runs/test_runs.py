import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch_geometric.nn import GraphConv

import graphrl as gr
from tests.puzzles import Doors, PickNode, Whisper
from tests.support import Churn, cast, randomize, seen
from tests.training.test_validation import scripted

TINY = {"frames": 64, "num_envs": 4, "encoder": {"hidden": 8, "depth": 1}, "validations": 2}
ALGORITHM = gr.PPO(frames_per_batch=32, epochs=1)


def train(env=PickNode, **options):
    return gr.train(env, ALGORITHM, **TINY | options)


def same_weights(a, b):
    return all(map(torch.equal, a.policy.state_dict().values(), b.policy.state_dict().values()))


@pytest.mark.parametrize("env", [PickNode, Doors])
def test_a_loaded_run_equals_the_trained_one(env, tmp_path):
    run = train(env, out=tmp_path)
    loaded = gr.load_run(tmp_path)
    assert same_weights(run, loaded)
    assert (loaded.config, loaded.metrics, loaded.frames) == (run.config, run.metrics, run.frames)
    assert gr.evaluate(loaded.policy, env) == gr.evaluate(run.policy, env)
    assert gr.load_run(tmp_path, checkpoint="last").frames == 64


def test_the_best_checkpoint_is_the_one_that_validated_best(monkeypatch, tmp_path):
    scripted(monkeypatch, [1], [3], [2])
    run = train(out=tmp_path, frames=96, validations=3)
    assert run.frames == 64
    assert not same_weights(run, gr.load_run(tmp_path, checkpoint="last"))


def test_a_policy_fits_a_larger_capacity():
    policy, observations = randomize(train(Churn).policy), [seen({"a": 1, "b": -2}, ["ab"])]
    small, large = (policy.get_dist(cast(observations, capacity=n).reset()).logits for n in (4, 6))
    assert large.shape == (6, 2)
    torch.testing.assert_close(large[:4], small)


def test_nothing_is_overwritten_without_consent(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a run"):
        train(out=tmp_path, overwrite=True)
    first = train(out=tmp_path / "run")
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(out=tmp_path / "run")
    with pytest.raises(ValueError, match="Did you mean 'hidden'"):
        train(out=tmp_path / "run", overwrite=True, encoder={"hiden": 3})
    assert same_weights(first, gr.load_run(tmp_path / "run"))
    train(out=tmp_path / "run", overwrite=True, seed=1)
    assert len(gr.load_run(tmp_path / "run").metrics["seconds"]) == 2


def newer(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": "99"}
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"), "corrupt"),
        (lambda path: torch.save({}, path), "no checkpoint"),
        (newer, "version 99.*Upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, tmp_path):
    train(out=tmp_path)
    damage(tmp_path / "best.safetensors")
    with pytest.raises(ValueError, match=message):
        gr.load_run(tmp_path)


def test_a_custom_layer_must_be_passed_again(tmp_path):
    encoder = {"conv": GraphConv, "hidden": 8}
    run = train(Whisper, out=tmp_path, encoder=encoder)
    with pytest.raises(ValueError, match="same encoder="):
        gr.load_run(tmp_path)
    assert same_weights(run, gr.load_run(tmp_path, encoder=encoder))


def test_loading_with_another_layer_that_fits_the_weights_is_refused(tmp_path):
    train(out=tmp_path, encoder={"conv": partial(GraphConv, aggr="max")})
    with pytest.raises(ValueError, match="give other outputs"):
        gr.load_run(tmp_path, encoder={"conv": partial(GraphConv, aggr="add")})


def test_a_seed_gives_the_same_run_whatever_the_hash_seed(tmp_path):
    code = "import sys; from tests.runs.test_runs import *; train(Churn, out=sys.argv[1])"
    another = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    environment = os.environ | another | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, check=True)
    there = gr.load_run(tmp_path)
    assert same_weights(there, train(Churn))
    assert not same_weights(there, train(Churn, seed=1))
