"""On resuming, a setting that the caller leaves out comes from the run."""

from dataclasses import dataclass
from functools import partial

import networkx as nx
import pytest
import torch
from torch_geometric.nn import GATConv

import graphrl as gr
from graphrl.policy.gnn.encoder import encoder_defaults
from graphrl.policy.networks import NetworkOptions
from graphrl.runs.migrations.weights import PLAIN_ENCODER
from graphrl.runs.record import describe_networks
from graphrl.tasks import VertexCover
from tests.formats.every_algorithm import Teams
from tests.puzzles import Duel, PickNode

SMALL = {"num_envs": 2, "encoder": {"hidden": 4, "depth": 1}, "validations": 0}


def test_the_run_gives_the_settings_of_train_the_algorithm_the_env_and_the_encoder(tmp_path):
    env, ppo = partial(VertexCover, nodes=(8, 9)), gr.PPO(frames_per_batch=8, lr=0.02, epochs=1)
    settings = SMALL | {"seed": 3, "validations": 1, "validation_episodes": 2, "best": "-cover"}
    validation = partial(VertexCover, nodes=11)
    first = gr.train(env, ppo, frames=8, out=tmp_path, validation=validation, **settings)
    resumed = gr.train(
        VertexCover, gr.PPO(epochs=1), frames=16, out=tmp_path, resume=True, encoder={"depth": 1}
    )
    assert resumed.config == first.config | {"frames": 16}
    assert [frames for frames, _ in resumed.metrics["validation/cover"]] == [8, 16]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": gr.PPO(lr=1e-3)}, r"algorithm\.lr=0\.02"),
        ({"env": partial(VertexCover, nodes=(30, 50))}, r"env_args\.nodes=8"),
        ({"encoder": {"hidden": 64}}, r"encoder\.hidden=4"),
        ({"seed": 0}, "seed=3"),
    ],
)
def test_a_default_that_is_passed_is_not_taken_for_one_left_out(arguments, message, tmp_path):
    ppo = gr.PPO(frames_per_batch=8, lr=0.02)
    gr.train(partial(VertexCover, 8), ppo, frames=8, seed=3, out=tmp_path, **SMALL)
    with pytest.raises(ValueError, match=message):
        gr.train(
            **{"env": VertexCover, "algorithm": gr.PPO()} | arguments, out=tmp_path, resume=True
        )


def test_a_new_budget_replaces_both_limits_and_none_keeps_them(tmp_path):
    train = partial(gr.train, VertexCover, gr.PPO(frames_per_batch=8), out=tmp_path, resume=True)
    assert train(seconds=1e-6, **SMALL).frames == 8
    assert train(frames=32, callback=lambda frames, metrics, policy: frames == 16).frames == 16
    assert train().frames == 32


def test_files_come_from_the_run_and_objects_do_not(tmp_path):
    nx.write_edgelist(nx.path_graph(5), tmp_path / "path.edgelist", data=False)
    train = partial(gr.train, VertexCover, gr.PPO(frames_per_batch=8), resume=True, **SMALL)
    train(frames=8, out=tmp_path / "files", instances=tmp_path / "path.edgelist")
    assert train(frames=16, out=tmp_path / "files").config["instances"].endswith("path.edgelist")
    train(frames=8, out=tmp_path / "objects", instances=[nx.path_graph(5)])
    with pytest.raises(ValueError, match="must go on with them"):
        train(frames=16, out=tmp_path / "objects")


def test_a_fixed_network_comes_from_the_run(tmp_path):
    ppo = gr.PPO(frames_per_batch=8)
    hens = gr.train(Teams, ppo, frames=8, out=tmp_path / "hens", **SMALL)
    first = gr.train(Teams, ppo, frames=8, fixed={"hens": hens}, out=tmp_path / "run", **SMALL)
    resumed = gr.train(Teams, ppo, frames=16, out=tmp_path / "run", resume=True)
    assert resumed.config["fixed"] == first.config["fixed"]
    opponents = (run.policy.members["for/hens"].state_dict() for run in (first, resumed))
    torch.testing.assert_close(*opponents)


def test_a_run_opens_without_its_algorithm(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Forgetful(gr.PPO):
        def make_actor(self, networks, group):
            return networks.actor(group, share=None, memory=group.name == "hens")

    run = gr.train(Teams, Forgetful(frames_per_batch=8), frames=8, out=tmp_path, **SMALL)
    torch.testing.assert_close(gr.load_run(tmp_path).policy.state_dict(), run.policy.state_dict())


def test_imitation_needs_a_source_unless_the_run_has_one(tmp_path):
    settings = {"num_envs": 2, "validations": 0, "out": tmp_path, "resume": True}
    with pytest.raises(ValueError, match=r"needs one of .* got none"):
        gr.train(PickNode, gr.Imitation(), frames=8, **settings)
    gr.train(PickNode, gr.Imitation(samples=2, frames_per_batch=8), frames=8, **settings)
    run = gr.train(PickNode, gr.Imitation(), frames=16, **settings)
    assert (run.frames, run.config["algorithm"]["samples"]) == (16, 2)


def test_a_group_may_repeat_a_common_setting_of_the_encoder(tmp_path):
    algorithm = gr.PPO(frames_per_batch=8)
    train = partial(gr.train, Duel, algorithm, num_envs=2, validations=0, out=tmp_path, resume=True)
    train(frames=8, encoder={"hidden": 8, "red": {"depth": 1}})
    with pytest.raises(ValueError, match=r"encoder.red.hidden=8, so it cannot go on with 4"):
        train(frames=16, encoder={"red": {"hidden": 4}})
    assert train(frames=16, encoder={"red": {"hidden": 8}}).frames == 16


def test_an_env_without_a_name_does_not_go_on_with_a_named_run(tmp_path):
    settings = {"frames": 8, "num_envs": 2, "validations": 0, "out": tmp_path, "resume": True}
    gr.train(PickNode, gr.PPO(frames_per_batch=8), **settings)
    with pytest.raises(ValueError, match=r"tests.puzzles:PickNode.* A lambda has no name"):
        gr.train(lambda: PickNode(), gr.PPO(), **settings)


def test_code_is_compared_by_the_defaults_that_its_run_had():
    options = NetworkOptions({"conv": GATConv, "hidden": 64, "depth": 2})
    with encoder_defaults(PLAIN_ENCODER):  # in which hidden was 64, and depth 3
        _, fingerprints = describe_networks(options)
    assert fingerprints.keys() == {"encoder", "encoder.conv", "encoder.depth"}
