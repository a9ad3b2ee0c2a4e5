"""Stored runs of every algorithm act, and go on learning, as the release that wrote them did."""

import dataclasses
import json
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

import graphrl as gr
from graphrl import tasks
from graphrl.cli.main import main
from graphrl.integrations.sb3 import GraphExtractor
from graphrl.integrations.traffic import Traffic
from graphrl.runs.config import read_config
from graphrl.runs.names import import_path
from graphrl.tasks import Swarm, VertexCover
from tests.formats import every_algorithm
from tests.formats.cases import PLAIN, SMALL
from tests.formats.test_frozen_networks import assert_plays_as_recorded

V4 = Path(__file__).with_name("v4")
RUNS = every_algorithm.RUNS | every_algorithm.RUNS_OF_VERSION_7
DRAWN = {"ppo_fixed": [("hens", "action")]}  # by the random policy
DRAWN["actor_dependent"] = [("blue", "action", "from"), ("blue", "action", "to")]


def code_of(name):
    """The arguments that load_run needs, as a run holds no code."""
    _, algorithm, arguments = RUNS[name]
    if name in ("stock_loss", "own_actors"):
        return {"algorithm": type(algorithm)}
    if name in ("ppo_code", "ppo_encoder"):
        return {key: value for key, value in arguments.items() if key != "normalize"}
    return {}


@pytest.mark.parametrize("checkpoint", ["best", "last"])
@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_a_run_acts_as_it_did(name, checkpoint):
    folder, env = V4 / "algorithms" / name, every_algorithm.RUNS[name][0]
    policy = gr.load_run(folder, checkpoint=checkpoint, **code_of(name)).policy
    assert_plays_as_recorded(policy, env, folder / "greedy.safetensors", DRAWN.get(name, ()))


@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_a_resumed_run_has_the_losses_gradients_and_outputs_that_it_had(name, tmp_path):
    """The second update also shows the optimiser's state and the target networks."""
    frozen, env = V4 / "algorithms" / name, every_algorithm.RUNS[name][0]
    folder = shutil.copytree(frozen, tmp_path / name)
    frames = gr.load_run(folder, **code_of(name)).frames
    batch = gr.load_rollout(frozen / "batch.safetensors").steps
    run = every_algorithm.resume_on(batch, name, folder, frames)
    for metric, expected in json.loads((frozen / "metrics.json").read_text()).items():
        found = [value for _, value in run.metrics[metric]]
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-4), metric
    assert_plays_as_recorded(run.policy, env, frozen / "resumed.safetensors", DRAWN.get(name, ()))
    loaded = gr.load_run(folder, **code_of(name)).policy
    torch.testing.assert_close(loaded.state_dict(), run.policy.state_dict())


LATER = ["ppo_turns", "ppo_fixed", "ppo_code", "qmix", "sac_teams", "own_actors"]


@pytest.mark.parametrize(
    ("version", "name"),
    [*product(["v5", "v6", "v7"], LATER), *product(["v7"], every_algorithm.RUNS_OF_VERSION_7)],
)
def test_a_later_run_acts_as_it_did_and_resumes(version, name, tmp_path):
    folder = shutil.copytree(V4.parent / version / "algorithms" / name, tmp_path / name)
    env, algorithm, arguments = RUNS[name]
    policy = gr.load_run(folder, **code_of(name)).policy
    assert_plays_as_recorded(policy, env, folder / "greedy.safetensors", DRAWN.get(name, ()))
    run = gr.train(env, algorithm, frames=24, out=folder, resume=True, **arguments)
    assert [frames for frames, _ in run.metrics["seconds"]] == [8, 16, 24]


def test_a_run_that_imitated_a_baseline_that_has_moved_resumes(tmp_path):
    folder = shutil.copytree(V4 / "imitated_baseline", tmp_path / "run")
    assert main(["train", "--resume", str(folder), "--trust", "frames=16"]) == 0
    assert gr.load_run(folder, checkpoint="last").frames == 16


def test_a_run_that_followed_the_tsps_own_expert_goes_on_with_its_solutions(tmp_path):
    folder = shutil.copytree(V4.parent / "v6" / "imitated_tours", tmp_path / "run")
    assert main(["eval", str(folder), "--episodes=1"]) == 0
    with pytest.warns(UserWarning, match="cannot be compared"):
        assert main(["train", "--resume", str(folder), "frames=16"]) == 0
    run = gr.load_run(folder, checkpoint="last")
    assert (run.frames, run.config["algorithm"]["solutions"]) == (16, "graphrl.tasks:short_tour")


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_an_old_config_is_known_whatever_its_line_ends(line_end, tmp_path):
    old, file = V4.parent / "v1" / "runs" / "swarm" / "config.yaml", tmp_path / "config.yaml"
    file.write_text(old.read_text(), newline=line_end)
    assert read_config(str(file))["env_args"]["egocentric"] is False


# The import path under which version 4 stored each baseline.
BASELINES = {
    "tasks.flexible_job_shop.rule:most_work_ends_first": tasks.FlexibleJobShop,
    "tasks.job_shop.reference:most_work_step": tasks.JobShop,
    "tasks.max_cut.reference:largest_gain": tasks.MaxCut,
    "tasks.max_cut.reference:all_that_gain": tasks.ParallelMaxCut,
    "tasks.routing.reference:queue_aware": tasks.Routing,
    "tasks.swarm.reference:steer_with_repulsion": Swarm,
    "tasks.tsp.reference:nearest_city": tasks.TSP,
    "tasks.vertex_cover.reference:greedy_step": VertexCover,
    "tasks.vertex_cover.reference:lowest_degree_step": VertexCover(scored=True),
    "integrations.traffic.reference:max_pressure": Traffic,
}


@pytest.mark.parametrize("path", BASELINES)
def test_an_old_config_still_names_each_baseline(path, tmp_path):
    first_line = (V4 / "imitated_baseline" / "config.yaml").read_text().splitlines()[0]
    file = tmp_path / "config.yaml"
    file.write_text(f"{first_line}\nfixed: {{agents: 'graphrl.{path}'}}\n")
    assert read_config(str(file))["fixed"] == {"agents": import_path(BASELINES[path].baseline)}


@pytest.mark.parametrize("name", every_algorithm.SAVED)
def test_a_policy_from_save_run_acts_as_it_did(name):
    folder, env = V4 / "saved" / name, every_algorithm.SAVED[name][0]
    assert_plays_as_recorded(gr.load_run(folder).policy, env, folder / "greedy.safetensors")


@pytest.mark.parametrize("name", every_algorithm.MODULES)
def test_a_bare_state_dict_gives_the_outputs_that_it_gave(name):
    env, make = every_algorithm.MODULES[name]
    first, second = make(env()), make(env())
    upgraded = gr.upgrade_state_dict(first, torch.load(V4 / "modules" / f"{name}.pt"))
    gr.upgrade_state_dict(second, upgraded)  # today's names pass through
    for module in (first, second):
        assert_plays_as_recorded(
            module, env, V4 / "modules" / f"{name}.safetensors", DRAWN.get(name, ())
        )


@pytest.mark.parametrize("name", ["ppo_teams", "dqn", "dqn_teams", "ppo_fixed"])
def test_the_state_dict_of_a_runs_policy_brings_its_scaling(name):
    folder, env = V4 / "algorithms" / name, every_algorithm.RUNS[name][0]
    policy = gr.load_run(folder).policy
    for tensor in policy.state_dict().values():
        tensor.zero_()
    gr.upgrade_state_dict(policy, torch.load(V4 / "modules" / f"policy_{name}.pt"))
    assert_plays_as_recorded(policy, env, folder / "greedy.safetensors", DRAWN.get(name, ()))


def test_the_state_dict_of_a_feature_extractor_gives_the_same_features():
    saved = torch.load(V4 / "modules" / "extractor.pt")
    view = gr.to_gymnasium(VertexCover(8), max_nodes=8, max_edges=64)
    extractor = GraphExtractor(view.observation_space, VertexCover, PLAIN | SMALL)
    gr.upgrade_state_dict(extractor, saved["state_dict"])
    torch.testing.assert_close(extractor(saved["input"]), saved["output"], rtol=1e-3, atol=1e-4)


def test_a_state_dict_of_another_network_is_refused_with_the_arguments_to_check():
    env, make = every_algorithm.MODULES["actor_dependent"]
    actor = make(env(), memory=True)
    before = {name: tensor.clone() for name, tensor in actor.state_dict().items()}
    with pytest.raises(ValueError, match=r"network\.memory.* same encoder, memory"):
        gr.upgrade_state_dict(actor, torch.load(V4 / "modules" / "actor_dependent.pt"))
    torch.testing.assert_close(actor.state_dict(), before)


@pytest.mark.parametrize("name", ["ppo_teams", "sac_teams", "qmix", "dqn_teams"])
def test_an_old_run_is_an_init_with_its_critics(name, tmp_path):
    folder, (env, algorithm, arguments) = V4 / "algorithms" / name, every_algorithm.RUNS[name]
    still = dataclasses.replace(algorithm, lr=0)
    settings = {"frames": 8, "num_envs": 2, "validations": 0}
    resumed = gr.train(env, algorithm, out=shutil.copytree(folder, tmp_path / "run"), resume=True)
    started = gr.train(env, still, init=folder, **settings | arguments)
    layers = [name for name in resumed.learner_weights if name.endswith("trunk.mix.weight")]
    assert len(layers) > 1
    for layer in layers:
        if "target" not in layer:  # those move on towards their networks
            assert torch.equal(started.learner_weights[layer], resumed.learner_weights[layer])


FORMS = {"job_shop": "bounds", "swarm": "egocentric", "routing": "link_state"}
FORMS["simple_spread"] = "landmarks"


@pytest.mark.parametrize("runs", ["v1/runs", "v4/algorithms"])
@pytest.mark.parametrize("name", FORMS)
def test_the_commands_give_an_old_run_the_form_of_the_task_that_it_had(runs, name, tmp_path):
    folder = shutil.copytree(V4.parent / runs / name, tmp_path / name)
    assert read_config(str(folder / "config.yaml"))["env_args"][FORMS[name]] is False
    assert main(["eval", str(folder), "--episodes=1"]) == 0
    assert main(["train", "--resume", str(folder), "frames=24"]) == 0
    run = gr.load_run(folder)
    assert (run.frames, run.config["env_args"][FORMS[name]]) == (24, False)


@pytest.mark.parametrize("runs", ["v1/runs", "v4/algorithms"])
def test_a_program_that_left_the_form_to_its_default_resumes_with_the_old_one(runs, tmp_path):
    folder = shutil.copytree(V4.parent / runs / "swarm", tmp_path / "swarm")
    run = gr.train(partial(Swarm, robots=3), gr.PPO(), frames=24, out=folder, resume=True)
    assert (run.frames, run.config["env_args"]["egocentric"]) == (24, False)
    with pytest.raises(ValueError, match="The policy is for another env"):
        gr.evaluate(run.policy, Swarm)
