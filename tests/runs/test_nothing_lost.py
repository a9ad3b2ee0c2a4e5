"""A run survives a failed replacement, stays in its folder, and opens only with its own code."""

from functools import partial

import pytest
import torch
from torch import nn
from torch_geometric.nn import GraphSAGE

import graphrl as gr
from graphrl.tasks import VertexCover
from tests.puzzles import PickNode, Whisper
from tests.support import PLAIN

PPO = gr.PPO(frames_per_batch=4, epochs=1)
TINY = {"frames": 4, "num_envs": 2, "encoder": {"hidden": 4, "depth": 0}, "validations": 0}


def train(env=PickNode, **options):
    return gr.train(env, PPO, **TINY | options)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Broken(PickNode):
    def act(self, action):
        raise ZeroDivisionError


def full_disk(*_):
    raise OSError("No space left")


def test_an_overwrite_changes_nothing_until_it_has_a_checkpoint(tmp_path, monkeypatch):
    train(out=tmp_path, frames=8)
    (tmp_path / "policy.onnx").write_text("of the first run")
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(Broken, out=tmp_path, init=tmp_path, overwrite=True)
    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path, overwrite=True, frames=8, validations=1, validation=Broken)
    dqn = gr.DQN(frames_per_batch=4)
    with pytest.raises(ValueError, match="Nothing is learned"):
        gr.train(
            PickNode, dqn, **TINY | {"frames": None}, seconds=1e-9, out=tmp_path, overwrite=True
        )
    with monkeypatch.context() as patches:
        patches.setattr("graphrl.storage.files.save_file", full_disk)
        with pytest.raises(OSError, match="No space"):
            train(out=tmp_path, overwrite=True, seed=1)
        with pytest.raises(OSError, match="No space"):
            gr.save_run(tmp_path, gr.GraphActor(PickNode()), PickNode, overwrite=True)
    assert contents(tmp_path) == before

    run = train(out=tmp_path, init=tmp_path, overwrite=True, validations=1, validation_episodes=1)
    assert gr.load_run(tmp_path).metrics == run.metrics
    assert [frames for frames, _ in run.metrics["validation/return"]] == [0, 4]
    assert not (tmp_path / "policy.onnx").exists()


NAMES = ["../../../up", "../seconds", "a//b", "/root", "end/", "c:\\d", "e\nf", "50%41", "g/h", "."]
NAMES += ["g/h.csv/i"]


class Named(gr.GraphEnv):
    def __init__(self):
        super().__init__(PLAIN, action=gr.SelectNode(), extras=dict.fromkeys(NAMES, 1))

    def new_episode(self):
        pass

    def observe(self):
        extras = {name: number for number, name in enumerate(NAMES)}
        return gr.Observation({"x": [0.0], "edge_index": []}, extras=extras)

    def act(self, node):
        return gr.Outcome(terminated=True)


def test_a_metric_of_any_name_stays_in_the_run_and_comes_back(tmp_path):
    out = tmp_path / "run"
    train(Named, out=out)
    train(Named, out=out, frames=8, resume=True)
    metrics = gr.load_run(out).metrics
    assert [metrics[f"train/{name}"] for name in NAMES] == [[(4, n), (8, n)] for n in range(11)]
    assert list(tmp_path.iterdir()) == [out]
    assert len(metrics["seconds"]) == 2


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(out="~/trained")
    assert train(out="~/trained", frames=8, resume=True).metrics["seconds"][0][0] == 4
    gr.save_run("~/saved", gr.load_run("~/trained").policy, PickNode)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "trained"]


def sage(**options):
    return lambda spec: GraphSAGE(spec["x"].shape[-1], 8, 2, **options)


@pytest.mark.filterwarnings("ignore:.*cannot be compared")
@pytest.mark.parametrize("env", [VertexCover, Whisper])
def test_code_that_fits_the_weights_and_computes_something_else_is_refused(env, tmp_path):
    run = train(env, out=tmp_path, encoder=sage(aggr="sum", act=torch.relu))
    for use in (
        partial(gr.load_run, tmp_path),
        partial(train, env, init=tmp_path),
        partial(train, env, out=tmp_path, resume=True),
    ):
        for other in (sage(act=torch.relu), sage(aggr="sum", act=torch.tanh)):
            with pytest.raises(ValueError, match="encoder= or readout=, the weights of"):
                use(encoder=other)
        use(encoder=sage(aggr="sum", act=torch.relu))
    with pytest.raises(ValueError, match="the weights of init give other outputs"):
        train(env, init=run, encoder=sage(aggr="sum", act=torch.tanh))


def test_another_head_is_refused(tmp_path):
    def head(activation):
        return {"action": lambda spec, width: nn.Sequential(activation(), nn.Linear(width, 1))}

    train(out=tmp_path, heads=head(nn.Tanh))
    gr.load_run(tmp_path, heads=head(nn.Tanh))
    with pytest.raises(ValueError, match="With this heads="):
        gr.load_run(tmp_path, heads=head(nn.Sigmoid))


class Ordered(gr.GraphEnv):
    def __init__(self, order="ab"):
        super().__init__(gr.GraphSpec(dict.fromkeys(order, 1)), action=gr.SelectNode())

    def new_episode(self):
        self.a, self.b = self.rng.normal(size=(2, 9))

    def observe(self):
        return gr.Observation({"a": self.a, "b": self.b, "edge_index": []})

    def act(self, node):
        return gr.Outcome(float(node), terminated=True)


@pytest.mark.filterwarnings("ignore:.*cannot be compared")
def test_fields_in_another_order_play_alike_and_do_not_resume(tmp_path):
    run = train(lambda: Ordered("ab"), out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="the order is the node field 'a' first"):
        train(lambda: Ordered("ba"), out=tmp_path, frames=8, resume=True)
    assert contents(tmp_path) == before
    returns = gr.evaluate(run.policy, Ordered).returns
    assert len(set(returns)) > 1
    assert gr.evaluate(run.policy, partial(Ordered, "ba")).returns == returns


@pytest.mark.parametrize(("name", "value"), [("num_envs", 0), ("seed", 10**20), ("held_out", 1)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        train(**{name: value})
