"""Policies from a user's own loop, and runs whose networks have a user's parts."""

import json
import pickle
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch_geometric.nn import GraphConv
from torch_geometric.nn.aggr import MaxAggregation, SumAggregation
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from graphrl.cli.main import main
from graphrl.inference.evaluation import with_init
from graphrl.tasks import VertexCover
from tests.puzzles import Aim, Doors, PickNode, Recall, Whisper
from tests.support import randomize


def encoder_for(env, **settings):
    return gr.GraphEncoder(env.observation_spec["graph"], **{"hidden": 8, "depth": 1} | settings)


def assert_acts_alike(first, second, make_env):
    played = []
    for policy in (first, second):
        env = with_init(gr.vectorize(make_env, 8), policy.in_keys)
        env.set_seed(0)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = env.rollout(4, policy, break_when_any_done=False)
        played.append({key: steps[key] for key in policy.out_keys})
    torch.testing.assert_close(*played, rtol=0, atol=0)


def head(spec, width):
    return nn.Linear(width, 1)


def largest(width):
    return MaxAggregation()


def total(width):
    return SumAggregation()


def test_a_saved_actor_loads_and_is_evaluated_by_the_command(tmp_path, capsys):
    make_env = partial(VertexCover, nodes=9)
    env = make_env()
    actor = randomize(gr.GraphActor(env, encoder=encoder_for(env, conv="gcn", reverse=True)))
    gr.save_run(tmp_path, actor, make_env, frames=12)
    for checkpoint in ("best", "last"):
        run = gr.load_run(tmp_path, checkpoint=checkpoint)
        assert_acts_alike(run.policy, actor, make_env)
    assert (run.frames, run.metrics) == (12, {})
    assert main(["eval", str(tmp_path), "--json", "--seed=5", "--episodes=4"]) == 0
    expected = gr.evaluate(actor, make_env, episodes=4, seed=5).means()
    assert json.loads(capsys.readouterr().out)["policy"] == expected
    assert main(["train", "--resume", str(tmp_path)]) == 1
    assert "only a policy" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only a policy"):
        gr.train(make_env, gr.PPO(), frames=1, out=tmp_path, resume=True)


def test_memory_is_saved(tmp_path):
    actor = randomize(gr.GraphActor(Recall(), memory=True))
    gr.save_run(tmp_path, actor, Recall)
    assert_acts_alike(gr.load_run(tmp_path).policy, actor, Recall)


@pytest.mark.parametrize("shared", [False, True])
def test_each_group_has_its_own_kind_of_network_in_any_order(shared, tmp_path):
    env = Doors()
    encoder = encoder_for(env, reverse=True)
    q = gr.GraphQ(env, group="scouts", encoder=encoder)
    other = encoder if shared else encoder_for(env, reverse=True)
    pilots = gr.GraphActor(env, group="pilots", encoder=other)
    policy = randomize(TensorDictSequential(pilots, q.policy(epsilon=0.5)))
    for given in (policy, [pilots, q]):
        gr.save_run(tmp_path, given, Doors, overwrite=True)
        loaded = gr.load_run(tmp_path).policy
        assert_acts_alike(loaded, policy, Doors)
        assert loaded.members["for/scouts"].epsilon == 0


def test_code_is_passed_to_both_calls(tmp_path):
    env, parts = PickNode(), {"heads": {"action": head}, "readout": largest}
    encoder = {"hidden": 8, "depth": 1, "conv": lambda inputs, outputs: GraphConv(inputs, outputs)}
    actor = randomize(gr.GraphActor(env, encoder=encoder_for(env, **encoder), **parts))
    pickle.dumps(actor.network.trunk.encoder)  # it does not hold on to the lambda
    with pytest.raises(ValueError, match="Pass encoder="):
        gr.save_run(tmp_path, actor, PickNode, **parts)
    with pytest.raises(ValueError, match=r"is MaxAggregation.*and SumAggregation"):
        gr.save_run(tmp_path, actor, PickNode, encoder=encoder, **parts | {"readout": total})
    gr.save_run(tmp_path, actor, PickNode, encoder=encoder, **parts)
    assert_acts_alike(gr.load_run(tmp_path, encoder=encoder, **parts).policy, actor, PickNode)


def test_a_policy_is_saved_with_only_the_specs_of_its_env(tmp_path):
    specs = gr.EnvSpecs(PickNode().observation_spec["graph"], action=gr.SelectNode())
    actor = randomize(gr.GraphActor(specs))
    gr.save_run(tmp_path, actor, specs)
    assert_acts_alike(gr.load_run(tmp_path).policy, actor, PickNode)


def test_what_would_not_load_is_refused_and_nothing_is_written(tmp_path):
    env = Doors()
    scouts = gr.GraphActor(env, group="scouts", encoder=encoder_for(env, reverse=True))
    for policy, make_env, message in [
        (scouts, Doors, "'pilots' needs one network"),
        (scouts, PickNode, "The policy is for another env"),
        (gr.GraphCritic(PickNode()), PickNode, "got a GraphCritic"),
        (gr.GraphActor(PickNode(), readout=largest), PickNode, "readout="),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            gr.save_run(tmp_path / "run", policy, make_env)
    assert not (tmp_path / "run").exists()


def train(env=PickNode, algorithm=None, **options):
    settings = {"frames": 8, "num_envs": 2, "validations": 0, "encoder": {"hidden": 8}} | options
    return gr.train(env, algorithm or gr.PPO(frames_per_batch=8), **settings)


def test_a_run_is_replaced_only_with_consent_and_then_whole(tmp_path):
    train(out=tmp_path)
    q = gr.GraphQ(PickNode())
    with pytest.raises(FileExistsError):
        gr.save_run(tmp_path, q, PickNode)
    gr.save_run(tmp_path, q, PickNode, overwrite=True)
    assert gr.load_run(tmp_path).metrics == {}


@pytest.mark.filterwarnings("error:.*cannot be compared")
@pytest.mark.parametrize("kind", [gr.PPO, partial(gr.DQN, warmup_frames=0, updates=1)])
def test_a_run_with_heads_and_a_readout_needs_the_same_again(kind, tmp_path, capsys):
    parts = {"heads": {"action": head}, "readout": largest}
    again = partial(train, algorithm=kind(frames_per_batch=8), out=tmp_path, resume=True)
    again(**parts)
    run = again(**parts, frames=16)
    assert any(isinstance(module, MaxAggregation) for module in run.policy.modules())
    assert_acts_alike(gr.load_run(tmp_path, **parts).policy, run.policy, PickNode)
    for name, code in parts.items():
        with pytest.raises(ValueError, match="Pass the same"):
            gr.load_run(tmp_path, **{name: code})
        with pytest.raises(ValueError, match="=custom"):
            again(**{name: code})
    with pytest.raises(ValueError, match="another readout"):
        again(**parts | {"readout": total})
    with pytest.raises(ValueError, match="give other outputs"):
        gr.load_run(tmp_path, **parts | {"readout": total})
    assert main(["train", "--resume", str(tmp_path), "--trust"]) == 1
    assert "Resume it in Python" in capsys.readouterr().err


def test_a_readout_that_the_run_lacked_is_refused(tmp_path):
    train(out=tmp_path)
    with pytest.raises(ValueError, match="without readout="):
        gr.load_run(tmp_path, readout=largest)


@pytest.mark.parametrize(
    ("kind", "env", "pooling_networks"),
    [(gr.PPO, Whisper, 1), (gr.QMIX, Whisper, 1), (gr.SAC, Aim, 3)],
)
def test_the_readout_reaches_critics_and_mixers(kind, env, pooling_networks):
    made = []
    warmup = {} if kind is gr.PPO else {"warmup_frames": 0, "updates": 1}
    train(env, kind(frames_per_batch=8, **warmup), readout=lambda w: made.append(w) or largest(w))
    assert len(made) == pooling_networks
