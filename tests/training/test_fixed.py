"""Groups that do not learn, and encoders that differ by group."""

import copy
import json
import shutil

import pytest
import torch
from torch_geometric.nn import GCN

import graphrl as gr
from graphrl.cli.main import main
from graphrl.policy.actor import members_of
from tests import puzzles
from tests.puzzles import Duel, blue_calls_the_coin
from tests.support import randomize, starting_workers_by

SMALL = {"encoder": {"hidden": 16, "depth": 1}, "num_envs": 16, "validations": 2}
TINY = {"encoder": {"hidden": 4, "depth": 1}, "num_envs": 2, "validations": 0}
PPO = gr.PPO(frames_per_batch=128, minibatch_size=32, lr=0.005)
QUICK = gr.PPO(frames_per_batch=8, epochs=1)
REPLAY = {"frames_per_batch": 128, "updates": 8, "warmup_frames": 128, "lr": 0.01}
SCRIPT = {"blue": blue_calls_the_coin}


def red_return(policy, **options):
    return gr.evaluate(policy, Duel, episodes=64, **options).means()["red/return"]


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    out = tmp_path_factory.mktemp("red")
    return gr.train(Duel, PPO, frames=512, fixed=SCRIPT, out=out, **SMALL)


def test_red_learns_to_beat_a_script_and_each_side_is_reported(red):
    assert red_return(red.policy) == 1
    assert red.metrics["validation/blue/return"][-1][1] == -1
    assert not [name for name in red.metrics if name.startswith("train/blue/loss")]
    assert abs(red_return(red.policy, fixed={"blue": "random"})) < 0.4


@pytest.mark.parametrize("algorithm", [gr.DQN, gr.SAC, gr.VDN])
def test_each_algorithm_learns_against_a_script(algorithm):
    run = gr.train(Duel, algorithm(**REPLAY), frames=512, fixed=SCRIPT, **SMALL)
    assert red_return(run.policy) == 1


def test_blue_learns_to_beat_a_run_which_stays_as_it_was_and_is_stored(red, tmp_path):
    opponent = shutil.copytree(red.path, tmp_path / "red")
    run = gr.train(Duel, PPO, frames=512, fixed={"red": opponent}, out=tmp_path / "blue", **SMALL)
    shutil.rmtree(opponent)
    for policy in (run.policy, gr.load_run(run.path).policy):
        assert red_return(policy) == -1
        assert same_weights(members_of(policy)[1].policy, members_of(red.policy)[0])


def test_a_loaded_run_asks_for_its_script_but_a_controller_needs_none(red):
    policy = gr.load_run(red.path).policy
    with pytest.raises(ValueError, match="Pass fixed="):
        red_return(policy)
    assert red_return(policy, fixed=SCRIPT) == 1
    assert red_return(gr.load_run(red.path, fixed=SCRIPT).policy) == 1
    seen = gr.Observation({"x": [1], "edge_index": []}, {"red": {"r": 0}, "blue": {"b": 0}})
    assert gr.Controller(policy)(seen) == gr.Controller(red.policy)(seen) == {"red": {"r": 1}}


def test_the_best_weights_are_those_of_the_learning_side():
    def forget(frames, metrics, policy):
        if frames == 512:  # from here on, red calls 0
            members_of(policy)[0].network.heads["action"].out.bias.data.copy_(
                torch.tensor([1e3, 0])
            )

    options = SMALL | {"validations": 5, "callback": forget}
    run = gr.train(Duel, PPO, frames=640, fixed=SCRIPT, **options)
    assert run.metrics["validation/red/return"][-1][1] < 1
    assert red_return(run.policy) == 1


def test_a_fixed_network_with_memory_goes_to_a_worker_and_is_not_changed():
    blue = randomize(gr.GraphActor(Duel(), group="blue", memory=True))
    before = copy.deepcopy(blue)
    with starting_workers_by("fork"):
        run = gr.train(Duel, QUICK, frames=16, workers=1, fixed={"blue": blue}, **TINY)
    assert same_weights(blue, before)
    assert same_weights(members_of(run.policy)[1].policy, before)
    assert blue.training
    assert all(weight.requires_grad for weight in blue.parameters())


def test_resuming_needs_the_same_opponent(tmp_path):
    blue, other = (gr.GraphActor(Duel(), group="blue") for _ in range(2))
    options = TINY | {"out": tmp_path, "resume": True}
    gr.train(Duel, QUICK, frames=8, fixed={"blue": blue}, **options)
    for fixed, message in [({"blue": other}, "another fixed.blue"), ({}, "had the fixed groups")]:
        with pytest.raises(ValueError, match=message):
            gr.train(Duel, QUICK, frames=16, fixed=fixed, **options)
    assert gr.train(Duel, QUICK, frames=16, fixed={"blue": blue}, **options).frames == 16


@pytest.mark.parametrize("as_folder", [False, True])
def test_one_side_of_a_run_goes_on_against_its_other_side(as_folder, tmp_path):
    both = gr.train(Duel, QUICK, frames=8, out=tmp_path, **TINY)
    start = tmp_path if as_folder else both
    frozen = gr.PPO(frames_per_batch=8, lr=0)
    run = gr.train(Duel, frozen, frames=8, init=start, fixed={"red": start}, **TINY)
    pairs = zip(
        members_of(run.policy)[0].parameters(), members_of(both.policy)[1].parameters(), strict=True
    )
    assert all(torch.equal(*pair) for pair in pairs)
    with pytest.raises(ValueError, match=r"learned nothing for \['red'\]"):
        gr.train(Duel, frozen, frames=8, init=run, **TINY)


@pytest.mark.parametrize(
    ("env", "fixed", "message"),
    [
        (Duel, {"bleu": "random"}, "'bleu'. The groups are .'red', 'blue'."),
        (Duel, "blue", "dict by group"),
        (Duel, {"red": "random", "blue": "random"}, "nothing to train"),
        (Duel, {"blue": "randon"}, "randon"),
        (Duel, {"blue": 1}, "must be 'random', a run"),
        (Duel, {"blue": lambda step: step}, "must set step"),
        (Duel, {"blue": gr.GraphActor(Duel(), group="red")}, "not for 'blue'"),
        (Duel, {"blue": gr.GraphActor(puzzles.Whisper())}, "for another env"),
        (puzzles.PickNode, {"agents": "random"}, "single agent"),
    ],
)
def test_a_fixed_that_cannot_work_is_refused(env, fixed, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        gr.train(env, QUICK, frames=8, fixed=fixed, **TINY)


def test_the_commands_take_fixed_groups(red, tmp_path, capsys):
    def evaluated(*more):
        capsys.readouterr()
        assert main(["eval", str(red.path), "--json", "--trust", *more]) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluated()["policy"]["red/return"] == 1
    assert evaluated("fixed.blue=random")["policy"]["red/return"] < 1
    config = tmp_path / "duel.yaml"
    config.write_text("env: tests.puzzles:Duel\nframes: 8\nalgorithm: {frames_per_batch: 8}")
    out, quick = str(tmp_path / "run"), ["num_envs=2", "validations=0", "encoder.blue.depth=1"]
    assert main(["train", str(config), f"fixed.red={red.path}", *quick, "--out", out]) == 0
    assert main(["train", "--resume", out, "frames=16", "--trust"]) == 0
    assert gr.load_run(out).frames == 16


def encoders(policy):
    return [actor.network.trunk.encoder for actor in members_of(policy)]


def test_a_groups_encoder_settings_go_on_top_of_the_common_ones(tmp_path):
    encoder = {"hidden": 4, "depth": 1, "blue": {"depth": 2}}
    run = gr.train(Duel, QUICK, frames=8, out=tmp_path / "a", **TINY | {"encoder": encoder})
    gr.save_run(tmp_path / "b", run.policy, Duel)
    again = gr.train(Duel, QUICK, frames=8, init=run.policy, num_envs=2, validations=0)
    for policy in (again.policy, *(gr.load_run(tmp_path / name).policy for name in "ab")):
        sizes = [(own.embedding.inputs[0].out_features, len(own.convs)) for own in encoders(policy)]
        assert sizes == [(4, 1), (4, 2)]


def test_a_group_may_have_a_users_encoder(tmp_path):
    encoder = {"hidden": 4, "red": lambda spec: GCN(1, 4, 1)}
    gr.train(Duel, QUICK, frames=8, out=tmp_path, **TINY | {"encoder": encoder})
    with pytest.raises(ValueError, match="custom encoder"):
        gr.load_run(tmp_path)
    policy = gr.load_run(tmp_path, encoder=encoder).policy
    assert list(map(type, encoders(policy))) == [GCN, gr.GraphEncoder]
    with pytest.raises(ValueError, match="Did you mean 'blue'"):
        gr.train(Duel, QUICK, frames=8, encoder={"bleu": {}})
